"""How many workers "auto" takes. Each test gives this rank a made-up share of the machine."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support import assert_same, eventually, is_running

import feedline as fl
from feedline.execute import machine

MB = 2**20


@pytest.fixture(autouse=True)
def limits(tmp_path, monkeypatch):
    """A control group of two cores, for two ranks."""
    monkeypatch.setattr(machine, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(machine, "_OWN_CGROUPS", str(tmp_path / "own"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    (tmp_path / "own").write_text("0::/")
    (tmp_path / "cpu.max").write_text("200000 100000")
    return tmp_path


def worker_counts(loader, steps):
    return {loader.stats().workers for _ in loader.steps(steps)}


def waiting(seconds):
    return fl.source(range(10**4)).map(lambda index: time.sleep(seconds) or index)


@pytest.mark.parametrize("executor", ["auto", "thread"])
def test_work_that_waits_gets_more_workers_than_cores(executor):
    rows = []
    with fl.Loader(waiting(0.03), 1, executor=executor) as loader:
        for batch in loader:
            rows += batch.tolist()
            if loader.stats().workers >= 4:
                break
    assert rows == list(range(len(rows))) and len(rows) < 10**4


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_the_batches_are_the_same_while_workers_are_added_and_retired(executor):
    def sample(index, rng):
        info = fl.worker_info()
        if info.executor != "inline":  # Two workers help, and four get in each other's way.
            time.sleep(0.01 if info.num_workers < 4 else 0.05)
        return np.full(9000, index + rng.random()), os.getpid()

    data = fl.source(range(50)).random_map(sample)
    batches, counts, pids = [], [1], set()
    with fl.Loader(data, 1, shuffle=True, executor=executor) as loader:
        for values, pid in loader.steps(2000):
            batches.append(values)
            pids.add(int(pid[0]))
            counts.append(loader.stats().workers)
            if counts[-1] < max(counts):
                break
        batches += [values for values, _ in loader.steps(60)]
        assert 1 <= loader.stats().workers == counts[-1] == max(counts) // 2
        assert loader.stats().restarts == 0
        if executor == "process":
            eventually(lambda: sum(map(is_running, pids)) == counts[-1])
    inline = fl.Loader(data, 1, shuffle=True, workers=0)
    assert_same(batches, [values for values, _ in inline.steps(len(batches))])


@pytest.fixture
def crowded_core():
    """Confines the test and its workers to one core, which two other processes keep busy."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    others = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in range(2)]
    yield
    os.sched_setaffinity(0, cores)
    for other in others:
        other.kill()
        other.wait()


@pytest.mark.parametrize("executor", ["auto", "process"])
def test_cpu_work_gets_no_more_workers_than_cores_even_if_it_waits_for_one(executor, crowded_core):
    def compute(index):
        until = time.thread_time() + 0.006
        while time.thread_time() < until:
            pass
        return index

    with fl.Loader(fl.source(range(10**4)).map(compute), 1, executor=executor) as loader:
        next(True for _ in loader.steps(5000) if loader.stats().workers)
        assert loader.stats().workers == 1 and worker_counts(loader, 70) <= {0, 1}


@pytest.mark.parametrize("executor", ["auto", "process"])
def test_the_first_workers_fit_this_ranks_share_of_memory(executor, limits, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    (limits / "cpu.max").write_text("max 100000")
    (limits / "memory.max").write_text(str(600 * MB))
    with fl.Loader(waiting(0.01), 1, executor=executor) as loader:
        assert next(filter(None, (loader.stats().workers for _ in loader.steps(5000)))) == 2


def test_no_worker_is_added_if_the_first_turns_out_large(limits):
    def allocate(worker):
        sys.modules["__main__"].table = np.ones(150 * MB, np.uint8)

    (limits / "memory.max").write_text(str(600 * MB))
    with fl.Loader(waiting(0.02), 1, executor="process", worker_init=allocate) as loader:
        assert worker_counts(loader, 100) == {1}


def test_data_too_large_to_share_stays_inline_unless_processes_were_asked_for(limits):
    (limits / "memory.max").write_text(str(4 * MB))
    data = fl.arrays(np.arange(10**6)).map(lambda x: time.sleep(0.005) or x)
    with fl.Loader(data, 1) as loader, pytest.warns(UserWarning, match="memmap"):
        assert worker_counts(loader, 80) == {0}
    for how, count in ({"executor": "process"}, 1), ({"workers": 2}, 2):
        with fl.Loader(data, 1, **how) as loader:
            assert worker_counts(loader, 3) == {count}
