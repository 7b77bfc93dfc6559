"""Helpers that several test files share."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

ROOT = Path(__file__).parent.parent
HANG_SECONDS = 400  # Below pytest's own timeout, so that the error names the command.
EXECUTORS = [
    pytest.param({"workers": 0}, id="inline"),
    pytest.param({"executor": "thread", "workers": 3}, id="thread"),
    pytest.param({"executor": "process", "workers": 2}, id="process"),
]
on_each_executor = pytest.mark.parametrize("how", EXECUTORS)


def numbers(n):
    return fl.arrays(np.arange(n))


def lists(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def through_json(state):
    return json.loads(json.dumps(state))


def assert_same(actual, expected):
    """Equal in structure, type, dtype, shape and value."""
    assert type(actual) is type(expected)
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected):
            assert_same(one, other)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected))
    elif hasattr(expected, "dtype"):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if actual.tolist() != expected.tolist():  # The slow way takes NaN for equal.
            np.testing.assert_equal(actual.tolist(), expected.tolist())
    else:
        assert actual == expected


def run_script(folder, source, *arguments, check=True, env=None):
    """Runs a program as a user would: from a file, with no __main__ guard."""
    script = folder / "program.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, str(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        cwd=folder,
        env={**os.environ, **(env or {})},
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def free_port():
    """A port for a server that sets SO_REUSEADDR. It stays bound, so no other test is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        holder.detach()
    return str(port)


def launch(launcher, script, *arguments, ranks=2, cwd=None, env=None):
    """Runs a job of tests/jobs on loopback, with "torchrun", "accelerate" or plain "python"."""
    port = free_port()
    start = {
        "python": "",
        "torchrun": f"-m torch.distributed.run --nproc-per-node={ranks} "
        f"--master-addr=127.0.0.1 --master-port={port}",
        "accelerate": f"-m accelerate.commands.launch --multi_gpu --num_processes={ranks} "
        f"--main_process_ip=127.0.0.1 --main_process_port={port}",
    }[launcher]
    loopback = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(
        [sys.executable, *start.split(), ROOT / "tests/jobs" / script, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        cwd=cwd,
        env={**os.environ, **loopback, **(env or {})},
    )
    assert done.returncode == 0, done.stderr
    return done


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


class Function:
    """A map-style dataset whose sample i is function(i)."""

    def __init__(self, length, function):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)
