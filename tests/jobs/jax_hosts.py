"""One of two JAX processes, with two devices each."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl

jax.distributed.initialize(
    f"127.0.0.1:{sys.argv[2]}",
    2,
    int(sys.argv[1]),
    coordinator_bind_address=f"127.0.0.1:{sys.argv[2]}",
)
data = fl.arrays(x=np.arange(24, dtype=np.int32).repeat(2).reshape(24, 2))
devices = np.array(jax.devices()).reshape(2, 2)
expected = [
    sorted(batch["x"][:, 0].tolist()) for batch in fl.Loader(data, 8, shuffle=True, shard=(0, 1))
]
assert len(fl.Loader(data, 4, shard="auto")) == 3

for spec, rows_per_host in (("hosts", "local"), 4), ("hosts", 4), ("local", 8):
    mesh = Mesh(devices, ("hosts", "local"))
    sharding = NamedSharding(mesh, PartitionSpec(spec))
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    loader = fl.Loader(data, rows_per_host, shuffle=True, seed=0, framework="jax", device=sharding)
    batches = [batch["x"] for batch in loader]
    assert all(batch.shape == (8, 2) and not batch.is_fully_addressable for batch in batches)
    assert [sorted(np.asarray(gather(batch))[:, 0].tolist()) for batch in batches] == expected

with pytest.raises(ValueError, match="Leave shard out"):
    fl.Loader(data, 4, shard=(0, 2), framework="jax", device=sharding)
with pytest.raises(ValueError, match="splits each row between hosts"):
    fl.Loader(data, 4, framework="jax", device=NamedSharding(mesh, PartitionSpec("local", "hosts")))
