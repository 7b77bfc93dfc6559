"""How many workers "auto" takes. Each test gives this rank a made-up share of the machine."""

import itertools
import os
import random
import sys
import threading
import types

import numpy as np
import pytest
from clocks import Clock, script_waits
from support import assert_same, eventually, flat, is_running

import feedline as fl
from feedline.execute import machine, protocol, timing, tuning
from feedline.execute.options import Cost, ExecutorOptions
from feedline.execute.tasks import Each
from feedline.execute.threads import Threads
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


def simulate(wait, busy=1.0, step=0.0, executor="auto", tasks=3000):
    """The threads and the seconds of each task, if one means a wait of `wait(threads)` seconds.

    busy: the share of its time that a task needs a core for.
    step: the loop's own seconds for a task. Both may be functions of the threads.
    """
    clock, log = Clock(), []
    tuner = tuning.Tuner(None, ExecutorOptions(executor), False, Cost.CPU, clock)
    tuner.start()
    for _ in range(tasks):
        workers, waited = tuner.workers, wait(tuner.workers)
        log.append((workers, waited + (step(workers) if callable(step) else step)))
        clock.now += log[-1][1]
        if tuner.is_measuring:
            tuner.observe(
                protocol.Outcome([None], busy=busy(workers) if callable(busy) else busy), waited
            )
    tuner.close()
    return log


def workers_tried(*arguments, **options):
    return [n for n, _ in itertools.groupby(n for n, _ in simulate(*arguments, **options))]


def seconds(log):
    return sum(taken for _, taken in log)


@pytest.fixture
def sixteen_cores(limits, monkeypatch):
    monkeypatch.setattr(timing, "usable_cpus", lambda: 16)
    monkeypatch.setattr(tuning, "usable_cpus", lambda: 16)


CURVES = {
    "peak at 2": {0: 1, 1: 1, 2: 1.8, 4: 1.4, 8: 1.2, 16: 1.1},
    "peak at 4": {0: 1.8, 1: 1.8, 2: 3.2, 4: 5, 8: 4.2, 16: 3.5},
    "peak behind a shoulder": {0: 1.6, 1: 1.6, 2: 3, 4: 2, 8: 2, 16: 2},
    "plateau": {0: 1, 1: 1, 2: 2, 4: 3.6, 8: 3.7, 16: 3.7},
    "linear": {0: 1, 1: 1, 2: 2, 4: 4, 8: 7.8, 16: 15},
    "inline is best": {0: 1, 1: 0.8, 2: 0.7, 4: 0.6, 8: 0.5, 16: 0.5},
}
"""The tasks in 20 ms, by the number of threads."""


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("is_cold", [False, True])
@pytest.mark.parametrize("name", CURVES)
def test_the_default_is_near_the_best_fixed_number(sixteen_cores, name, is_cold, noise):
    rates = CURVES[name]
    for seed in range(3):
        rng, calls = random.Random(seed), itertools.count()

        def disturbance(rng=rng, calls=calls):
            """Cold, the first tasks are thrice as slow, so that more workers seem to help."""
            cold = 1 + 2 * is_cold * max(0, 1 - next(calls) / 300)
            return cold * rng.uniform(1 - noise, 1 + noise)

        def rate(workers):
            return rates[max(count for count in rates if count <= workers)]

        def busy(workers):
            """Cold caches hide what inline work costs, but threads are seen to wait for locks."""
            return min(1, rate(workers) / rate(0) / max(workers, 1)) if is_cold else 1

        log = simulate(lambda workers: 0.02 / rate(workers) * disturbance(), busy, tasks=6000)
        assert seconds(log[1000:]) < 1.12 * 5000 * 0.02 / max(rates.values())


def test_workers_are_not_added_if_the_loop_loses_what_the_wait_gains(sixteen_cores):
    waits, steps = {0: 0.03, 4: 0.01, 8: 0.004, 16: 0.001}, {0: 0.01, 4: 0.01, 8: 0.01, 16: 0.02}
    assert simulate(waits.get, step=steps.get, tasks=1000)[-1][0] == 8


def test_workers_are_stopped_if_they_only_move_the_wait_into_the_loop():
    log = simulate(lambda workers: 0.01 * (not workers), step=lambda workers: 0.01 + 0.02 * workers)
    assert seconds(log) < 1.1 * 0.02 * len(log)


def test_pauses_between_short_epochs_do_not_mislead(sixteen_cores):
    rates = CURVES["linear"]
    for length in 5, 23, 90, 150, 400:
        calls = itertools.count(1)
        log = simulate(
            lambda workers: 0.02 / rates[workers],
            step=lambda _, calls=calls, length=length: 0.002 * length * (next(calls) % length == 0),
        )
        assert sum(workers == 16 for workers, _ in log) > 0.8 * len(log), length


@pytest.mark.parametrize(("step", "threads"), [(0.0, 16), (0.4, 12), (1.0, 8)])
def test_slow_batches_get_their_threads_without_a_search(sixteen_cores, step, threads):
    assert workers_tried(lambda n: 2.25 / max(n, 1), step=step, tasks=5) == [0, threads]


def test_the_threads_follow_work_that_changes(sixteen_cores):
    calls = itertools.count()

    def wait(workers):
        return 0.02 / CURVES["peak at 2" if next(calls) < 1000 else "linear"][workers]

    log = simulate(wait, tasks=12_000)
    assert (log[999][0], log[-1][0]) == (2, 16)


def test_no_thread_outlives_a_pool_that_shrank_and_grew():
    before = set(threading.enumerate())
    pool = Threads(None, 4, None)
    pool.resize(1)
    pool.resize(4)
    started = set(threading.enumerate()) - before
    pool.close()
    eventually(lambda: not any(thread.is_alive() for thread in started))


def test_a_loop_that_hardly_waits_stays_inline():
    assert workers_tried(lambda workers: 0.001, step=0.1) == [0]


def test_cpu_work_gets_a_worker_for_each_core_and_no_more():
    assert workers_tried(lambda workers: 0.01 / (1 + workers)) == [0, 1]


@pytest.mark.parametrize(
    ("executor", "counts"), [("auto", [0, 8, 16]), ("thread", [1, 2, 4, 8, 16])]
)
def test_work_that_waits_gets_up_to_16_workers_for_each_core(executor, counts):
    assert workers_tried(lambda workers: 0.03 / max(workers, 1), 0.0, executor=executor) == counts


def test_threads_that_wait_are_not_halved_before_more_are_tried(sixteen_cores):
    assert workers_tried(lambda n: 0.03 / n, 0.0, executor="thread", tasks=400) == [8, 16, 32]


def test_a_doubling_that_does_not_help_is_taken_back():
    waits = {1: 0.04, 2: 0.02, 4: 0.019}
    assert workers_tried(waits.get, 0.0, executor="thread", tasks=400) == [1, 2, 4, 2]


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
