"""`changed=True` at any step loses and repeats no document, whatever follows the mix."""

import collections
import itertools
import json

import numpy as np
import pytest
from support import through_json

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:The state has lanes")
FILE_ROWS = 10
SOURCES = "abcd"


def document(source, number):
    """Each of its tokens names the source and the document."""
    return {"t": [100_000 * (SOURCES.index(source) + 1) + number] * (1 + number % 3)}


def as_document(row):
    return {"t": [int(token) for token in row["t"]]}


def tokens_of(row):
    return {"t": row["tokens"]}


def one_by_one(row):
    return [{"t": [token]} for token in row["t"]]


# What follows the mix, and the batch size.
TAILS = {
    "nothing": (lambda data: data, 5),
    "filter": (lambda data: data.filter(lambda row: True), 5),
    "batched filter": (lambda d: d.filter(lambda rows: [True] * len(rows["t"]), batched=True), 5),
    "flat_map": (lambda data: data.flat_map(one_by_one), 7),
    "concat": (lambda data: data.pack(4, "t").map(tokens_of), 2),
    "flat_map, concat": (lambda d: d.flat_map(one_by_one).pack(5, "t").map(tokens_of), 2),
    "fit": (lambda data: data.pack(3, "t", "fit").map(tokens_of), 90),
    "Budget": (lambda data: data, fl.Budget(12, "t", window=16)),
}
# For each leg, the weights and the number of files of "a".
LEGS = {
    "weights": [({"a": 1, "b": 1}, 2), ({"a": 1, "b": 4}, 2), ({"a": 5, "b": 2}, 2)],
    "added": [({"b": 1, "c": 1}, 2), ({"a": 2, "b": 1, "c": 1}, 2), (dict.fromkeys("abcd", 1), 2)],
    "appended": [({"a": 3, "b": 1}, 2), ({"a": 3, "b": 1}, 3), ({"a": 3, "b": 1}, 4)],
    "both": [({"a": 3, "b": 1}, 2), ({"a": 2, "b": 1}, 3), ({"a": 1, "b": 1}, 3)],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for file in range(4):
        rows = (document("a", FILE_ROWS * file + n) for n in range(FILE_ROWS))
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return sorted(folder.iterdir())


def mixed(files, weights, is_nested, long=0):
    """Its pass ends when all sources have run out. `long` adds documents to "b"."""
    sources = {
        "a": fl.read(files, stream=True, window=6).map(as_document),
        "b": fl.stream(lambda: (document("b", n) for n in range(70 + long)), window=5),
        "c": fl.source([document("c", n) for n in range(13)]),
        "d": fl.stream(lambda: (document("d", n) for n in range(17))).filter(lambda row: True),
    }
    data = fl.mix({name: sources[name] for name in weights}, weights)
    return fl.mix({"inner": data}) if is_nested else data


def new_loader(data, tail, shuffle, **options):
    follow, size = TAILS[tail]
    options = {"collate": fl.Collate(pad_value=0), "workers": 0, "with_info": True} | options
    return fl.Loader(follow(data), size, shuffle=shuffle, **options)


def tokens(steps):
    rows = (batch["t"][info.valid] for batch, info in steps)
    return [token for each in rows for token in each[each > 0].tolist()]


def resumed(loader, earlier):
    loader.load_state_dict(through_json(earlier.state_dict()), changed=True)
    return loader


def assert_each_source_went_in_passes(given):
    """Every document came whole, and none twice before its file's or source's others came once."""
    counts = collections.Counter(given)
    assert all(count % (1 + token % 100_000 % 3) == 0 for token, count in counts.items())
    times = collections.defaultdict(dict)
    for token, count in counts.items():
        source, number = divmod(token, 100_000)
        group = max(number // FILE_ROWS, 1) if source == 1 else 0
        times[source, group][number] = count // (1 + number % 3)
    for (source, group), each in times.items():
        size = {(1, 1): 20, (3, 0): 13, (4, 0): 17}.get((source, group), FILE_ROWS)
        size = max(each) + 1 if source == 2 else size
        found = [*each.values(), *[0] * (size - len(each))]
        assert max(found) - min(found) <= 1, (source, group, each)


@pytest.mark.parametrize(
    ("tail", "legs", "is_nested", "shuffle"),
    [
        (*case, bool(number % 3))
        for number, case in enumerate(itertools.product(TAILS, LEGS, [False, True]))
    ],
)
def test_two_changes_at_any_step_keep_every_document(files, tail, legs, is_nested, shuffle):
    def loader(leg):
        weights, count = LEGS[legs][leg]
        long = 400 * (tail == "fit")
        return new_loader(mixed(files[:count], weights, is_nested, long), tail, shuffle)

    running, early = loader(0), []
    for stop in range(6):
        second = resumed(loader(1), running)
        middle = tokens(second.steps(stop % 3))
        if second.epoch:
            break
        assert_each_source_went_in_passes(early + middle + tokens(resumed(loader(2), second)))
        early += tokens(running.steps(1))
    assert stop > 3


@pytest.mark.parametrize("tail", TAILS)
def test_a_source_that_is_dropped_goes_on_where_it_stood_when_it_comes_back(files, tail):
    def loader(weights):
        return new_loader(mixed(files, weights, False, 1000 * (tail == "fit")), tail, False)

    running, early, changes = loader({"a": 1, "b": 2}), [], 0
    for _ in range(9):
        try:
            second = resumed(loader({"b": 1}), running)
        except ValueError as error:
            assert tail in ("fit", "Budget", "flat_map", "flat_map, concat")
            assert "tiny weight" in str(error)
        else:
            middle, changes = tokens(second.steps(2)), changes + 1
            assert min(middle) >= 200_000
            given = early + middle + tokens(resumed(loader({"a": 1, "b": 2}), second))
            if "concat" in tail:  # The rest of a document goes with its source.
                last = early[-1] if early and early[-1] < 200_000 else 0
                given += [last] * (-given.count(last) % (1 + last % 100_000 % 3))
            assert_each_source_went_in_passes(given)
        early += tokens(running.steps(1))
    assert changes


@pytest.mark.parametrize("tail", ["nothing", "flat_map", "concat", "Budget"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_new_weights_hold_once_what_was_begun_is_delivered(files, tail, is_nested):
    running, later = (
        new_loader(mixed(files, {"a": a, "b": 1}, is_nested), tail, True) for a in (1, 9)
    )
    tokens(running.steps(3))
    given = np.array(tokens(resumed(later, running).steps(60))[60:])
    assert 0.85 < np.mean(given < 200_000) < 0.95


@pytest.mark.parametrize("tail", ["nothing", "flat_map", "concat", "Budget"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_in_lanes_changes_along_with_the_number_of_ranks(tail, shuffle):
    def source(name, parts):
        return fl.stream(
            lambda p: (document(name, n) for n in range(p, 4000, parts)), parts, None, 4
        )

    def ranks(weights, count):
        sources = {name: source(name, 1 if name == "c" else 4) for name in weights}
        data = fl.mix(sources, weights, 100)
        return [new_loader(data, tail, shuffle, shard=(n, count), lanes=4) for n in range(count)]

    running, early = ranks({"a": 1, "c": 1}, 2), []
    for _ in range(8):
        given = list(early)
        for loader in ranks({"a": 2, "b": 1, "c": 1}, 4):
            loader.load_state_dict([each.state_dict() for each in running], changed=True)
            given += tokens(loader.steps(60))
        counts = collections.Counter(given)
        for name, number in itertools.product("abc", range(4000)):
            (token, *_) = whole = document(name, number)["t"]
            assert counts[token] == len(whole) if number < 24 else counts[token] <= len(whole)
        early += [token for loader in running for token in tokens(loader.steps(1))]


@pytest.mark.parametrize("tail", ["nothing", "flat_map", "concat", "Budget"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_appended_files_join_the_next_pass_at_any_step(files, tail, shuffle):
    def loader(count):
        data = fl.read(files[:count], stream=True, window=6).map(as_document)
        return new_loader(data, tail, shuffle)

    def whole(count):
        return [token for n in range(count * FILE_ROWS) for token in document("a", n)["t"]]

    running, early = loader(2), []
    while early := early + tokens(running.steps(1)):
        later = resumed(loader(3), running)
        if not running.epoch:
            assert sorted(early + tokens(later)) == whole(2)
        assert sorted(tokens(later)) == whole(3)
        if running.epoch:
            break
