"""`fl.Skip` on streams, errors that pass, and Ctrl-C."""

import collections
import itertools
import json
import re

import numpy as np
import pytest
from interrupts import interrupted
from support import flat, numbers

import feedline as fl

COUNT, BAD = 120, (0, 31, 32, 33, 77, 119)
GOOD = [n for n in range(COUNT) if n not in BAD]
THREADS = {"executor": "thread", "workers": 2}


@pytest.fixture
def dirty(tmp_path):
    lines = ('{"t": [\n' if n in BAD else json.dumps({"t": [n + 1]}) + "\n" for n in range(COUNT))
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text("".join(itertools.islice(lines, COUNT // 3)))
    return sorted(tmp_path.glob("*.jsonl"))


def packed(data, strategy):
    return data.pack(3, "t", strategy).map(lambda row: {"t": row["tokens"]})


TAILS = {
    "nothing": lambda data: data,
    "filter": lambda data: data.filter(lambda row: True),
    "batched filter": lambda data: data.filter(lambda c: [True] * len(c["t"]), batched=True),
    "mix": lambda data: fl.mix({"a": data}),
    "concat": lambda data: packed(data, "concat"),
    "fit": lambda data: packed(data, "fit"),
    "packed mix": lambda data: packed(fl.mix({"a": data.filter(lambda row: True)}), "concat"),
    "Budget": lambda data: data,
}


def skipping(data, size=4, limit=99, **options):
    options = {"collate": fl.Collate(pad_value=0), "workers": 0} | options
    return fl.Loader(data, size, on_error=fl.Skip(limit), with_info=True, **options)


def delivered(steps):
    rows = (batch["t"][info.valid] for batch, info in steps)
    return sorted(token - 1 for each in rows for token in each[each > 0].tolist())


def reports(loader):
    """Each bad record's file and row, its line and its problem."""
    return sorted(
        (
            re.search(r"\d\.jsonl, row \d+", each.path)[0],
            *re.findall(r"line (\d+)\)?: (.*)", each.error),
        )
        for each in loader.stats().skipped
    )


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_bad_lines_are_left_out_and_reported_as_by_index(dirty, tail, shuffle):
    indexed = skipping(fl.read(dirty))
    assert delivered(indexed) == GOOD
    size = fl.Budget(5, "t", window=20) if tail == "Budget" else 4
    loader = skipping(TAILS[tail](fl.read(dirty, stream=True, window=9)), size, shuffle=shuffle)
    for _ in range(2):
        assert delivered(loader) == GOOD
        assert reports(loader) == reports(indexed)
        assert loader.state_dict()["skipped"] == len(BAD)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("how", [THREADS, "resumed"], ids=str)
def test_a_bad_line_is_reported_at_one_step_on_any_workers_and_after_any_resume(dirty, tail, how):
    def new_loader(**options):
        size = fl.Budget(9, "t", window=20) if tail == "Budget" else 9
        return skipping(TAILS[tail](fl.read(dirty, stream=True)), size, shuffle=True, **options)

    def by_step(loader, resumes=False):
        found, known = [], set()
        while not loader.epoch:
            next(loader.steps(1))
            found.append(set(reports(loader)) - known)
            if resumes:
                state, loader = loader.state_dict(), new_loader()
                loader.load_state_dict(state)
            known = set(reports(loader))
        return found

    other = by_step(new_loader(), True) if how == "resumed" else by_step(new_loader(**how))
    assert other == by_step(new_loader())
    assert sum(map(len, other)) == len(BAD)


@pytest.mark.parametrize("tail", TAILS)
def test_one_bad_line_too_many_is_an_error_and_without_skip_the_first_is(dirty, tail):
    data = TAILS[tail](fl.read(dirty, stream=True))
    with pytest.raises(RuntimeError, match=r"fl.Skip\(5\) allows.*2\.jsonl"):
        list(skipping(data, limit=5))
    with pytest.raises(ValueError, match=r"0\.jsonl.*line 1\b"):
        list(fl.Loader(data, 4, collate=fl.Collate(pad_value=0)))


def not_three(number):
    return {"t": [number + 1 // int(number != 3)]}


def counted():
    return fl.stream(lambda: range(30), window=7)


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (numbers(30).stream().map(not_three), 1),
        (fl.stream(lambda part: range(part, 20 + part), 5).map(not_three), 4),
        (packed(fl.stream(lambda part: range(9), 3).map(not_three), "concat"), 3),
        (fl.mix({"a": numbers(30).map(not_three), "b": counted().map(not_three)}), 2),
        (fl.mix({name: counted().map(not_three).filter(bool) for name in "ab"}), 2),
        (packed(fl.mix({name: counted().map(not_three) for name in "ab"}), "concat"), 2),
        (fl.mix({name: packed(counted().map(not_three), "concat") for name in "ab"}), 2),
        (fl.concat(counted().map(not_three), counted().map(not_three)), 2),
    ],
)
def test_records_without_a_file_count_once_each_over_shuffled_epochs(data, count):
    loader = skipping(data, shuffle=True)
    for _ in range(4):
        list(loader)
    assert loader.state_dict()["skipped"] == len(loader.stats().skipped) == count


@pytest.mark.parametrize("bad_part", [0, 1, 2])
def test_a_packed_part_without_a_good_record_is_reported(bad_part):
    parts = [[3] if number == bad_part else [10, 11] for number in range(3)]
    loader = skipping(packed(fl.stream(iter, parts).map(not_three), "concat"))
    assert delivered(loader) == [10, 10, 11, 11]
    assert len(loader.stats().skipped) == 1


@pytest.mark.parametrize("strategy", ["concat", "fit"])
@pytest.mark.parametrize("numbers", [[1, 2, 3, 0, 4], [0, 3, 0, 1], [1, 3, 0], [1, 2, 0, 3, 0]])
def test_a_bad_document_among_empty_ones_is_reported(strategy, numbers):
    data = fl.stream(lambda: numbers).map(lambda n: {"t": not_three(n)["t"] * bool(n)})
    loader = skipping(packed(data, strategy))
    assert delivered(loader) == [n for n in numbers if n not in (0, 3)]
    assert len(loader.stats().skipped) == 1


def test_a_part_that_raises_stop_iteration_does_not_end_an_interleaved_pass():
    data = fl.stream(lambda part: next(iter([[1]] * (part != 1))), 3, interleave=2)
    with pytest.raises(RuntimeError, match="StopIteration was raised by stream"):
        list(fl.Loader(data, 4))


@pytest.mark.parametrize("strategy", ["concat", "fit"])
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("outage", [0, 1, 32, 500, 899])
def test_a_passing_error_ahead_of_a_pack_loses_no_document(strategy, resumes, outage):
    outages = {outage}

    def documents():
        for number in range(900):
            if number in outages:
                outages.clear()
                raise ConnectionError
            yield [number + 1] * (1 + number % 3)

    data, batches = fl.stream(documents).pack(4, strategy=strategy), []
    loader = fl.Loader(data, 16)
    with pytest.raises(ConnectionError):
        batches.extend(loader)
    if resumes:
        state, loader = loader.state_dict(), fl.Loader(data, 16)
        loader.load_state_dict(state)
    tokens = np.concatenate([batch["tokens"] for batch in (*batches, *loader)])
    assert collections.Counter(tokens[tokens > 0]) == {n + 1: 1 + n % 3 for n in range(900)}


@pytest.mark.parametrize("how", [{"workers": 0, "prefetch": 0}, THREADS], ids=["inline", "thread"])
@pytest.mark.parametrize(
    "data",
    [numbers(99).map(int), fl.stream(lambda: range(99)), fl.stream(lambda: range(99)).filter(str)],
    ids=["indexed", "stream", "filter"],
)
def test_after_ctrl_c_at_any_place_a_loader_goes_on_from_its_state(data, how):
    for landing in itertools.count(1, 3 if how is THREADS else 1):
        with fl.Loader(data, 4, **how) as loader:
            list(loader.steps(2))
            place = interrupted(loader.steps(1).__next__, landing)
            first = 4 * loader.state_dict()["step"]
            assert flat(loader.steps(5)) == list(range(first, first + 20)), place
        if place is None:
            break
    assert landing > 10
