"""How many workers "auto" takes. Each test gives this rank a made-up share of the machine."""

import itertools
import os
import sys
import types

import numpy as np
import pytest
from clocks import Clock, script_waits
from support import assert_same, eventually, flat, is_running

import feedline as fl
from feedline.execute import machine, protocol, tuning
from feedline.execute.options import Cost, ExecutorOptions
from feedline.execute.tasks import Each
from feedline.execute.watch import blank_marker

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


def counting():
    return fl.source(range(10**9)).map(int)


def workers_tried(wait, busy=1.0, step=0.0, executor="auto", tasks=3000):
    """The numbers of threads that a tuner goes through, if a task means `wait(threads)` seconds."""
    clock, counts = Clock(), []
    tuner = tuning.Tuner(None, ExecutorOptions(executor), False, Cost.CPU, clock)
    tuner.start()
    for _ in range(tasks):
        if tuner.is_measuring:
            clock.now += step + (waited := wait(tuner.workers))
            tuner.observe(protocol.Outcome([None], busy=busy), waited)
        counts.append(tuner.workers)
    tuner.close()
    return [count for count, _ in itertools.groupby(counts)]


def test_a_loop_that_hardly_waits_stays_inline():
    assert workers_tried(lambda workers: 0.001, step=0.1) == [0]


def test_cpu_work_gets_a_worker_for_each_core_and_no_more():
    assert workers_tried(lambda workers: 0.01 / (1 + workers)) == [0, 1]


@pytest.mark.parametrize(
    ("executor", "counts"), [("auto", [0, 8, 16]), ("thread", [1, 2, 4, 8, 16])]
)
def test_work_that_waits_gets_up_to_16_workers_for_each_core(executor, counts):
    assert workers_tried(lambda workers: 0.03 / max(workers, 1), 0.0, executor=executor) == counts


def test_a_doubling_that_does_not_help_is_taken_back():
    waits = {1: 0.04, 2: 0.02, 4: 0.019}
    assert workers_tried(waits.get, 0.0, executor="thread") == [1, 2, 4, 2]


def test_workers_that_lose_are_stopped_and_tried_again_ever_more_rarely():
    tried = workers_tried(lambda workers: 0.01 * (1 + workers), tasks=1000)
    assert tried == [0, 1] * 5 + [0]


def test_workers_that_are_slow_only_at_first_are_kept():
    calls = itertools.count()
    assert workers_tried(lambda workers: 0.07 * (next(calls) < 20) if workers else 0.01) == [0, 1]


@pytest.mark.parametrize(("queued", "busy"), [(0.0, 0.2), (0.7, 0.9)])
def test_the_wait_for_a_free_core_counts_as_work(monkeypatch, queued, busy):
    wall, cpu = iter([0.0, 1.0]), iter([0.0, 0.2])
    times = types.SimpleNamespace(perf_counter=wall.__next__, process_time=cpu.__next__)
    monkeypatch.setattr(protocol, "time", times)
    monkeypatch.setattr(protocol, "run_queue_seconds", lambda: queued)
    context = protocol.WorkerContext(None, "process", 0, 1, None, blank_marker())
    assert protocol.run_timed(Each(max, []), context).busy == pytest.approx(busy)


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_the_batches_are_the_same_while_workers_are_added_and_retired(executor, monkeypatch):
    script_waits(monkeypatch, {1: 0.04, 2: 0.02, 4: 0.05}.get, busy=0.0)

    def sample(index, rng):
        return np.full(9000, index + rng.random()), os.getpid()

    data = fl.source(range(50)).random_map(sample)
    batches, counts, pids = [], [1], set()
    with fl.Loader(data, 1, shuffle=True, executor=executor) as loader:
        for values, pid in loader.steps():
            batches.append(values)
            pids.add(int(pid[0]))
            counts.append(loader.stats().workers)
            if counts[-1] < max(counts):
                break
        batches += [values for values, _ in loader.steps(600)]
        assert (max(counts), loader.stats().workers, loader.stats().restarts) == (4, 2, 0)
        if executor == "process":
            eventually(lambda: sum(map(is_running, pids)) == 2)
    inline = fl.Loader(data, 1, shuffle=True, workers=0)
    assert_same(batches, [values for values, _ in inline.steps(len(batches))])


@pytest.mark.parametrize("executor", ["auto", "process"])
def test_the_first_workers_fit_this_ranks_share_of_memory(executor, limits, monkeypatch):
    script_waits(monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    (limits / "cpu.max").write_text("max 100000")
    (limits / "memory.max").write_text(str(600 * MB))
    with fl.Loader(counting(), 1, executor=executor) as loader:
        assert next(filter(None, (loader.stats().workers for _ in loader.steps()))) == 2


def test_no_worker_is_added_if_the_first_turns_out_large(limits, monkeypatch):
    def allocate(worker):
        sys.modules["__main__"].table = np.ones(150 * MB, np.uint8)

    script_waits(monkeypatch, busy=0.0)
    (limits / "memory.max").write_text(str(600 * MB))
    with fl.Loader(counting(), 1, executor="process", worker_init=allocate, prefetch=2) as loader:
        assert worker_counts(loader, 100) == {1}


def test_data_too_large_to_share_stays_inline_unless_processes_were_asked_for(limits, monkeypatch):
    script_waits(monkeypatch)
    (limits / "memory.max").write_text(str(4 * MB))
    data = fl.arrays(np.arange(10**6)).map(int)
    with fl.Loader(data, 1) as loader, pytest.warns(UserWarning, match="memmap"):
        assert worker_counts(loader, 300) == {0}
    for how, count in ({"executor": "process"}, 1), ({"workers": 2}, 2):
        with fl.Loader(data, 1, **how) as loader:
            assert worker_counts(loader, 3) == {count}


@pytest.mark.parametrize("workers", ["auto", 2])
def test_without_worker_processes_all_runs_inline_and_no_record_is_lost(workers, monkeypatch):
    script_waits(monkeypatch)
    monkeypatch.setattr(tuning, "os", types.SimpleNamespace(name="nt", getpid=os.getpid))

    def here(number):
        info = fl.worker_info()
        assert os.getpid() == process and (info is None or (info.id, info.num_workers) == (0, 1))
        return number

    process, every = os.getpid(), list(range(600))
    dataset, stream = fl.source(every).map(here), fl.stream(lambda: every).map(here)
    scanned = dataset.filter(lambda number: here(number) >= 0, workers=workers)
    for data in (
        dataset,
        scanned,
        stream.filter(lambda number: here(number) >= 0),
        fl.concat(stream),
    ):
        with fl.Loader(data, 4, workers=workers) as loader:
            assert flat(loader) == every
            assert loader.stats().executor != "process"
    with fl.Loader(dataset, 4, workers=workers) as loader:
        loader.peek()
        assert "no worker processes" in loader.stats().reason
