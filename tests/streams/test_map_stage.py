"""Maps ahead of a stream's pack, mix, concat, zip or select run in the workers."""

import itertools
import os
import random
import threading
import time

import numpy as np
import psutil
import pytest
import tokenizers
from support import eventually, flat, lists, numbers, on_each_executor, through_json

import feedline as fl

PROCESSES = {"executor": "process", "workers": 2}


def records(count=600):
    return fl.stream(lambda: range(count))


JOINS = {
    "pack": lambda data: data.map(lambda x: [x]).pack(1).map(lambda row: row["tokens"][0]),
    "mix": lambda data: fl.mix({"a": data, "b": data}),
    "concat": lambda data: fl.concat(data, data),
    "zip": lambda data: fl.zip(data, data).map(max),
    "select": lambda data: data.select(slice(500)),
    "two deep": lambda data: fl.concat(fl.mix({"a": data.filter(bool)}), data),
}


@pytest.mark.parametrize("join", JOINS)
def test_they_run_in_the_workers(join):
    with fl.Loader(JOINS[join](records().map(lambda _: os.getpid())), 50, **PROCESSES) as loader:
        processes = set(flat(loader))
    assert processes and os.getpid() not in processes


def test_so_do_those_of_a_dataset_in_a_streams_mix():
    data = fl.mix({"a": numbers(99).map(lambda _: os.getpid()), "b": records()})
    with fl.Loader(data, 50, **PROCESSES) as loader:
        assert os.getpid() not in flat(loader)


@pytest.mark.parametrize("join", ["pack", "mix", "two deep"])
@pytest.mark.parametrize(
    "noisy",
    [
        lambda data: data.random_map(lambda x, rng: int(rng.integers(1, 10**6))),
        lambda data: data.map(lambda x: random.randrange(10**6)),
    ],
    ids=["keyed", "global"],
)
def test_draws_and_states_are_those_of_inline(join, noisy):
    data = JOINS[join](noisy(records()))
    inline = fl.Loader(data, 40, workers=0)
    whole = lists(inline.steps(36))
    with fl.Loader(data, 40, **PROCESSES) as loader:
        early = lists(loader.steps(20))
        inline.load_state_dict(through_json(loader.state_dict()))
    assert early + lists(inline.steps(16)) == whole


def test_a_map_that_begins_to_draw_late_gives_the_draws_of_inline():
    data = fl.concat(records().map(lambda x: x + (x > 300 and random.randrange(10**6))))
    inline = fl.Loader(data, 10, workers=0)
    whole = lists(inline)
    with fl.Loader(data, 10, **PROCESSES) as loader:
        early = lists(loader.steps(45))
        inline.load_state_dict(through_json(loader.state_dict()))
    assert early + lists(inline) == whole


@pytest.mark.parametrize("join", ["pack", "concat"])
def test_a_map_that_cannot_be_pickled_stays_here_and_says_so(join):
    lock = threading.Lock()
    data = JOINS[join](records().map(lambda x: x + lock.locked()))
    with fl.Loader(data, 50, workers=2) as loader, pytest.warns(match="stays in this process"):
        assert flat(loader)[:600] == list(range(600))
    with fl.Loader(data, 50, **PROCESSES) as loader, pytest.raises(TypeError, match="lock"):
        flat(loader)


@on_each_executor
def test_an_error_comes_after_all_the_batches_before_it(how):
    data, seen = fl.concat(records().map(lambda x: x + 0 // (x - 333))), []
    with fl.Loader(data, 10, **how) as loader, pytest.raises(ZeroDivisionError):
        for batch in loader:
            seen += batch.tolist()
    assert seen == list(range(330))


def test_one_that_hangs_meets_the_timeout():
    data = fl.concat(records().map(lambda x: time.sleep(60) if x == 333 else x))
    with fl.Loader(data, 10, timeout=2, **PROCESSES) as loader, pytest.raises(TimeoutError):
        list(loader)


def test_refresh_reaches_them():
    offset = np.zeros((), int)
    data = fl.concat(records(10**5).map(lambda _: int(offset)))
    with fl.Loader(data, 100, **PROCESSES) as loader:
        assert set(flat(loader.steps(2))) == {0}
        offset[()] = 7
        loader.refresh()
        assert flat(loader.steps(900))[-1] == 7


def test_closing_ends_the_work_ahead_of_a_pack_and_the_loader_goes_on_later():
    gap = [10**9]

    def tokenise(n):
        return [n] * 4 * (n < 64 or n >= gap[0])

    rows = fl.stream(itertools.count).map(tokenise).pack(4)
    others = set(threading.enumerate())
    with fl.Loader(rows, 8, executor="thread", workers=1, prefetch=1) as loader:
        list(loader.steps(2))
        loader.close()
        eventually(lambda: set(threading.enumerate()) <= others)
        gap[0] = 200
        assert list(loader.steps(7))[-1]["tokens"][:, 0].tolist() == list(range(200, 208))


def test_a_tokenizer_starts_no_threads_in_a_worker_unless_asked(monkeypatch):
    def threads_started(_):
        before = psutil.Process().num_threads()
        tokenizers.Tokenizer(tokenizers.models.BPE()).encode_batch(["some", "words"])
        return psutil.Process().num_threads() - before

    def in_a_worker():
        data = fl.stream(lambda: [0]).map(threads_started)
        with fl.Loader(data, 1, executor="process", workers=1) as loader:
            return next(iter(loader)).item()

    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    assert in_a_worker() == 0
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    assert in_a_worker() > 0


@pytest.mark.parametrize("strategy", ["concat", "fit"])
@pytest.mark.parametrize("how", [{"workers": 0}, {"executor": "thread", "workers": 2}])
def test_long_runs_of_documents_may_differ_in_dtype_or_be_empty(strategy, how):
    def document(n):
        return [np.array([n + 1], np.int64), np.array([n + 1], np.int32), []][n // 64 % 3]

    data = fl.stream(lambda: range(3000)).map(document).pack(4, strategy=strategy)
    tokens = np.concatenate([batch["tokens"] for batch in fl.Loader(data, 16, **how)])
    assert tokens.dtype == np.int64
    assert sorted(tokens[tokens > 0]) == [n + 1 for n in range(3000) if n // 64 % 3 < 2]


@pytest.mark.parametrize("how", [{"workers": 0}, {"executor": "thread", "workers": 2}])
def test_the_rows_before_a_long_run_of_documents_without_labels_come_before_the_error(how):
    def document(n):
        return {"tokens": [n] * 4} | ({"labels": [n] * 4} if n < 640 else {})

    given = []
    with pytest.raises(ValueError, match=r"sample 640.*labels"):
        given.extend(fl.Loader(fl.stream(lambda: range(999)).map(document).pack(4), 16, **how))
    assert [n for batch in given for n in batch["tokens"][:, 0]] == list(range(640))
