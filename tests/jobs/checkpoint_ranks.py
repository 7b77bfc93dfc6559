"""Saves loaders with torch.distributed.checkpoint on two ranks, and loads them on one to three."""

import sys

import numpy as np
import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import feedline as fl

dist.init_process_group("gloo")
RANK, FOLDER = dist.get_rank(), sys.argv[1]
GROUPS = {size: dist.new_group(list(range(size))) for size in (1, 2, 3)}


def loaders(size):
    def make(data, **options):
        return fl.Loader(data, 6 // size, shard=(RANK, size), with_info=True, workers=0, **options)

    parts = fl.stream(lambda part: range(100 * part, 100 * part + 50 + part), 6, epoch_size=300)
    failing = fl.arrays(np.arange(99)).map(lambda n: 1 // (n not in (0, 2, 4, 5)))
    dirty = parts.filter(lambda n: 1 / (n % 9))
    return {
        "mix": make(fl.mix({"a": np.arange(50), "b": -np.arange(70)}), shuffle=True),
        "shared": make(fl.stream(lambda: range(999), window=16).filter(bool), shuffle=True),
        "parts": make(fl.mix({"a": parts, "b": parts.map(abs)}, epoch_size=300), shuffle=True),
        "lanes": make(dirty, shuffle=True, lanes=6, on_error=fl.Skip(99)),
        "skips": make(failing, on_error=fl.Skip(9)),
    }


def load(name, size, **options):
    loader = loaders(size)[name]
    dcp.load({name: loader}, checkpoint_id=FOLDER, process_group=GROUPS[size], **options)
    return loader


if RANK < 2:
    running = loaders(2)
    for each in running.values():
        list(each.steps(7))
    dcp.save(running, checkpoint_id=FOLDER, process_group=GROUPS[2])
    for name, each in running.items():
        resumed = load(name, 2)
        assert resumed.state_dict() == each.state_dict(), name
        assert resumed.peek()[0].tolist() == each.peek()[0].tolist(), name
    assert running["skips"].state_dict()["skipped"] == (3, 1)[RANK]
dist.barrier()

for size in (1, 3)[RANK > 0 :]:
    for name in "mix", "shared", "lanes":
        assert load(name, size).peek()[0].tolist() == loaders(size)[name].peek(7)[0].tolist(), name
    assert load("lanes", size).state_dict()["skipped"] > 0
    partial = {"planner": dcp.DefaultLoadPlanner(allow_partial_load=True)} if size == 3 else {}
    state = load("skips", size, **partial).state_dict()
    assert (state["step"], state["skipped"]) == (7, (3, 1, 0)[RANK])
    with pytest.raises(ValueError, match="pass lanes=2"):
        load("parts", size, **partial)
with pytest.raises(dcp.CheckpointException, match=r"parts\.lane 2"):
    load("parts", 3)
dist.destroy_process_group()
