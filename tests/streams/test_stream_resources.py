"""A stream holds few records, ends its threads and generators, and survives a fork or a stall."""

import gc
import itertools
import json
import os
import threading
import weakref

import numpy as np
import pytest
from support import eventually, flat, run_script

import feedline as fl

THREADS = {"executor": "thread", "workers": 2, "prefetch": 4}


def always(row):
    return True


def only_tokens(row):
    return {"t": row["tokens"]}


def rarely(data):
    return fl.mix({"a": data, "b": data}, {"a": 500, "b": 1}, 50)


TAILS = {
    "nothing": lambda data: data,
    "filter": lambda data: data.filter(always),
    "mix": rarely,
    "filtered mix": lambda data: rarely(data.filter(always)).filter(always),
    "zip": lambda data: fl.zip(data, data).map(lambda pair: pair[0]),
    "concat": lambda data: data.pack(5, "t").map(only_tokens),
    "fit": lambda data: data.pack(2, "t", "fit").map(only_tokens),
    "packed mix": lambda data: rarely(data).pack(5, "t").map(only_tokens),
    "Budget": lambda data: data,
}
on_each_tail = pytest.mark.parametrize("tail", TAILS)


def new_loader(records, tail, **options):
    data = TAILS[tail](fl.stream(records, epoch_size=10 if tail == "Budget" else 320, window=16))
    size = fl.Budget(64, "t", window=100) if tail == "Budget" else 32
    return fl.Loader(data, size, shuffle=True, **options)


@on_each_tail
def test_an_endless_stream_lets_go_of_its_records_and_positions(tail):
    alive = weakref.WeakValueDictionary()
    keys = itertools.count()

    def noted(values):
        alive[next(keys)] = values
        return values

    def records():
        while True:
            yield {"t": noted(np.ones(2, int)), "name": "not stacked"}

    def ours():
        gc.collect()
        return sum(
            type(each).__name__ in ("partial", "Records", "Block") for each in gc.get_objects()
        )

    with new_loader(records, tail, **THREADS) as loader:
        counts = []
        for _ in range(2):
            for _ in loader.steps(700):  # A loader keeps the starts of 64 epochs.
                pass
            counts.append(ours())
        assert len(alive) < 8000 < next(keys) / 4
        assert counts[1] < 1.25 * counts[0] + 1000  # What is read ahead varies.


@on_each_tail
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_threads_and_generators_end_with_the_loader(tail, ending):
    running, before = [], set(threading.enumerate())

    def records():
        running.append(threading.current_thread())
        try:
            while True:
                yield {"t": [1, 2]}
        finally:
            running.remove(threading.current_thread())

    gc.disable()
    try:
        loader = new_loader(records, tail, **THREADS)
        list(loader.steps(12))
        assert running
        if ending == "close":
            loader.close()
        else:
            del loader
        eventually(lambda: not running and set(threading.enumerate()) <= before, 20)
    finally:
        gc.enable()


def test_a_for_loop_that_is_left_closes_its_files_and_threads(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text(f"{json.dumps({'t': [number]})}\n" * 50_000)
    before, data = set(threading.enumerate()), fl.read(tmp_path, stream=True).filter(always)
    assert list(next(iter(data))["t"]) == [0]
    eventually(lambda: set(threading.enumerate()) <= before, 20)
    descriptors = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
    assert not [path for path in descriptors if path.endswith(".jsonl")]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_and_its_parent_both_go_on(tmp_path):
    run_script(
        tmp_path,
        """
        import os, pathlib
        import feedline as fl

        pathlib.Path("a.txt").write_text("".join(f"{n}\\n" for n in range(5000)))
        lines = fl.read("a.txt", stream=True).map(lambda row: int(row["text"]))
        data = fl.mix({"a": lines.filter(bool), "b": fl.stream(lambda: range(5000))})
        loader, whole = (fl.Loader(data, 8, executor="thread", workers=2) for _ in range(2))
        expected = [batch.tolist() for batch in whole.steps(900)]
        steps = loader.steps(900)
        next(steps)
        child = os.fork()
        assert [batch.tolist() for batch in steps] == expected[1:]
        assert not child or os.waitpid(child, 0)[1] == 0
        """,
    )


@pytest.mark.parametrize("tail", ["nothing", "filtered mix", "concat"])
def test_a_stalled_iterable_times_out_and_the_next_try_loses_nothing(tail):
    stalls, released = [True], threading.Event()

    def records():
        for number in itertools.count():
            if number == 200 and stalls and stalls.pop():
                released.wait()
            yield {"t": [number, number]}

    loader, given = new_loader(records, tail, timeout=0.5, **THREADS), []
    with pytest.raises(TimeoutError, match="the stream"):
        given.extend(batch["t"].tolist() for batch in loader.steps(20))
    released.set()
    state, loader = loader.state_dict(), new_loader(records, tail)
    loader.load_state_dict(state)
    given += [batch["t"].tolist() for batch in loader.steps(20 - len(given))]
    assert given == [batch["t"].tolist() for batch in new_loader(records, tail).steps(20)]


@pytest.mark.parametrize("how", [{"workers": 0}, THREADS], ids=["inline", "thread"])
def test_a_batched_filter_gets_columns_of_files_and_of_samples(tmp_path, how):
    (tmp_path / "a.csv").write_text("x,y\n" + "".join(f"{n},{n % 3}\n" for n in range(2500)))
    samples = fl.stream(lambda: ({"x": n, "y": n % 3} for n in range(2500)))
    expected = [n for n in range(2500) if n % 3 and not 1000 < n < 2100]
    for data in fl.read(tmp_path / "a.csv", stream=True), samples:
        kept = data.filter(lambda c: (c["y"] > 0) & ~((c["x"] > 1000) & (c["x"] < 2100)), True)
        assert flat(batch["x"] for batch in fl.Loader(kept, 50, **how)) == expected
        assert [row["x"] for row in kept] == [row["x"] for row in kept.cache()] == expected


def test_a_batched_filter_must_give_a_mask():
    data = fl.stream(lambda: range(9)).filter(lambda numbers: [True], batched=True)
    with pytest.raises((TypeError, ValueError), match="9"):
        list(data)
