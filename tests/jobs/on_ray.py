"""Uses a Ray cluster that it starts itself, in an environment that keeps it on loopback.

It uses the cluster directly, and from a second process through Ray Client.
"""

import dataclasses
import inspect
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from clocks import script_hangs
from ray.util.client.server.server import serve
from support import assert_same

import feedline as fl


@dataclasses.dataclass
class Sample:
    pixels: np.ndarray
    noise: float


def sample(row, rng):
    return Sample(row, rng.random() + np.random.rand())


arrays = fl.arrays(np.arange(60 * 3000.0).reshape(60, -1)).random_map(sample)
stream = fl.stream(lambda: range(90)).filter(lambda x: x % 3).map(np.array).random_map(sample)


def check_batches(data):
    with fl.Loader(data, 8, shuffle=True, executor="ray") as loader:
        batches = list(loader.steps(20))
        assert loader.stats().workers == 2
    assert_same(batches, list(fl.Loader(data, 8, shuffle=True, workers=0).steps(20)))
    assert batches[0].pixels.flags.writeable


def check_faults():
    folder = Path.cwd()

    def troubled(index):
        (folder / f"read-{index}").touch()
        if index == 20 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {}[index] if index == 41 else index

    with fl.Loader(
        fl.source(range(99)).map(troubled), 2, executor="ray", workers=2, prefetch=4
    ) as loader:
        batches = iter(loader)
        first = next(batches).tolist()
        assert len(list(folder.glob("read-*"))) <= 10
        with pytest.warns(UserWarning, match="was lost"):
            rest = [index for batch in itertools.islice(batches, 19) for index in batch]
        assert first + rest == list(range(40))
        with pytest.raises(KeyError, match="sample 41"):
            next(batches)


def check_changes_and_generators():
    settings = {"scale": 1}
    scaled = fl.source(range(8)).map(lambda n: (n * settings["scale"], os.getpid()))
    with fl.Loader(scaled, 8, executor="ray", workers=1) as loader:
        ((_, before),) = loader
        settings["scale"] = 3
        ((values, after),) = loader
    assert values.tolist() == list(range(0, 24, 3)) and before[0] == after[0]
    rng = np.random.default_rng(0)
    with pytest.raises(RuntimeError, match="generator <lambda> -> rng"):
        fl.Loader(scaled.map(lambda _: rng.random()), 2, executor="ray").peek()


def check_a_hang(hang=lambda: time.sleep(999), message="(?s)sample 5.*lambda"):
    hangs = Path.cwd() / f"hangs-{os.urandom(4).hex()}"
    data = fl.source(range(9)).map(lambda i: hangs.touch() or hang() if i == 5 else i)
    loader = fl.Loader(data, 2, executor="ray", workers=1, prefetch=0, timeout=0.2)
    with loader, pytest.MonkeyPatch.context() as patch:
        # An actor that holds the GIL cannot say where it is. Any other is given the time to.
        may_be_silent = "sample" not in message
        script_hangs(patch, lambda marker: hangs.exists() and (may_be_silent or marker.sample == 5))
        with pytest.raises(TimeoutError, match=message):
            list(loader)
        assert loader.state_dict()["position"] == 4


def as_client(port):
    os.environ["RAY_ADDRESS"] = f"ray://127.0.0.1:{port}"
    check_batches(arrays)
    check_a_hang()
    assert ray.util.client.ray.is_connected()
    Path("client-passed").touch()
    sys.stdin.read()  # The server stops the cluster when its last client leaves.


def as_driver(port):
    with pytest.raises(ConnectionError, match="never starts one"):
        fl.Loader(np.arange(4), 2, executor="ray").peek()
    assert not ray.is_initialized()
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=10**8,
    )
    takes_port = "port" in inspect.signature(serve).parameters  # Older versions take one address.
    server = serve("127.0.0.1", int(port)) if takes_port else serve(f"127.0.0.1:{port}")
    command = [sys.executable, __file__, port, "client"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as client:
        # The client goes first, as a real server has run no loader of its own.
        while not Path("client-passed").exists():
            assert client.poll() is None
            time.sleep(0.05)
        check_batches(arrays)
        check_batches(stream)
        check_faults()
        check_changes_and_generators()
        check_a_hang()
        check_a_hang(lambda: re.match("(a*)*b", "a" * 99), "Ray actor 0 made no batch")
    assert client.returncode == 0
    server.stop(0)
    ray.shutdown()


assert Path("~/ray_bootstrap_config.yaml").expanduser().read_text() == "{}"
(as_client if "client" in sys.argv else as_driver)(sys.argv[1])
