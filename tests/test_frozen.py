"""Orders, draws and states that users' checkpoints depend on. The fixtures are never rewritten."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from engine.test_other_data import DATA, IDS
from files import plain, write
from support import assert_same, numbers

import feedline as fl
from feedline.common import storage
from feedline.plan.state_format import unpack

FIXTURES = Path(__file__).parent / "fixtures"


def fixture(name):
    return json.loads((FIXTURES / name).read_text())


def raw(rng):
    return int(rng.bit_generator.random_raw() >> 32)


def everything():
    tokens = fl.Ragged.from_list([[i] * (1 + i % 3) for i in range(40)])
    table = fl.arrays(id=np.arange(40), tokens=tokens, image=np.zeros((40, 2, 3), np.uint8))
    odd = table.filter(lambda row: row["id"] % 2).map(lambda row: row["id"]).cache()
    starts = fl.windows(np.arange(100, 160), 4, 3).map(lambda window: window[0])
    doubled = fl.source(range(200, 210)).flat_map(lambda x: [x, -x]).select(slice(1, None, 2))
    train, _ = fl.concat(odd, starts, doubled).permute(5).random_split([0.8, 0.2], seed=2)
    noisy = train.random_map(lambda x, rng: x * 2**32 + raw(rng))
    return fl.zip(noisy, noisy.random_map(lambda x, rng: raw(rng)))


def expanded():
    records = fl.stream(lambda part: ({"x": part + i} for i in range(9)), [0, 100, 200], window=4)
    return records.flat_map(lambda r: [r["x"]] * 2).random_map(lambda x, rng: [x, raw(rng)])


def own_parts():
    records = fl.stream(lambda part: np.arange(7) + 10 * part, 5, epoch_size=17, window=3)
    return records.random_map(lambda x, rng: [x, raw(rng)])


def documents():
    return [[n] * (n * 7 % 6) for n in range(1, 60)]


def packed_mix(wrap):
    sources = {"a": wrap(documents()).pack(6, eos=0), "b": wrap(documents()).pack(6, None, "fit")}
    mixed = fl.mix({**sources, "c": fl.arrays([[99]]).pack(6)}, {"a": 5, "b": 3, "c": 0.1}, 20)
    return mixed.random_map(lambda row, rng: [*row["tokens"], raw(rng)])


def crops():
    ramp = np.arange(240, dtype=np.uint8).reshape(12, 20)
    return fl.vision.decode([ramp] * 9, size=(1, 2), crop="random", flip=True)


LOADERS = {
    "mix": lambda: fl.Loader(packed_mix(fl.source), 3, shuffle=True),
    "mix of streams": lambda: fl.Loader(
        packed_mix(lambda d: fl.stream(lambda: d, window=5)), 3, shuffle=True
    ),
    "budget": lambda: fl.Loader(
        numbers(99), fl.Budget(200, np.arange(99) % 60), shuffle=True, shard=(1, 2), last="wrap"
    ),
    "crops": lambda: fl.Loader(crops(), 2),
    "blocks": lambda: fl.Loader(
        fl.read(FIXTURES / "numbers.txt.gz", window=4).map(lambda row: int(row["text"])),
        3,
        shuffle=True,
    ),
    "stream": lambda: fl.Loader(expanded(), 3, shuffle=True),
    "stream of own parts": lambda: fl.Loader(
        own_parts(), 2, shuffle=True, shard=(1, 2), last="wrap"
    ),
    "joined streams": lambda: fl.Loader(fl.concat(expanded(), expanded()), 2),
    "shuffled": lambda: fl.Loader(numbers(50), 4, shuffle=True, seed=3),
    "huge": lambda: fl.Loader(range(10**10), 2, shuffle=True, shard=(5, 8)),
    "wrap": lambda: fl.Loader(numbers(1500), 3, shuffle=True, last="wrap", shard=(100, 128)),
    "weighted": lambda: fl.Loader(numbers(9), 4, order=fl.Weighted(range(9), epoch_size=30)),
    "function": lambda: fl.Loader(numbers(30), 4, order=lambda e, n, rng: [raw(rng) % n] * 30),
    "globals": lambda: fl.Loader(
        numbers(9).map(lambda x: [random.getrandbits(32), np.random.randint(2**31)]),
        2,
        batch_map=lambda batch, rng: batch + raw(rng),
    ),
    "datasets": lambda: fl.Loader(
        everything(), 3, shuffle=True, batch_map=lambda b, _: np.stack(b)
    ),
}


@pytest.mark.parametrize("case", fixture("orders.json"), ids=lambda case: str(case["length"]))
def test_orders_are_frozen(case):
    loader = fl.Loader(range(case["length"]), 8, shuffle=True, seed=case["seed"])
    loader.set_epoch(case["epoch"])
    assert loader.peek().tolist() == case["ids"]


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_of_format_1_goes_on_with_the_same_batches(name):
    case, loader = fixture("state-format-1.json")[name], LOADERS[name]()
    loader.load_state_dict(case["state"])
    assert [batch.tolist() for batch in loader.steps(5)] == case["batches"]


def steered(name, folder, stage):
    """The loader of a run's stage 0, 1 or 2. Each has another mix, more files or a lower budget."""
    for file in range(2 + stage):
        rows = ({"t": [file * 20 + row] * (1 + row % 4)} for row in range(20))
        write(folder / f"{stage}/{file}.jsonl", "\n".join(map(json.dumps, rows)))
    files = fl.read(folder / str(stage), window=16, stream="stream" in name)
    others = {
        key: fl.arrays(t=[[n] * (1 + n % 3) for n in range(at, at + 9)]) for key, at in OTHERS
    }
    weights = [{"a": 1, "b": 0, "f": 2}, {"a": 0, "b": 3, "f": 2}, {"a": 2, "b": 1, "f": 2}][stage]
    data = fl.mix({**others, "f": files}, weights, 50) if "mix" in name else files.map(dict)
    size = fl.Budget(16 - 3 * stage, "t", window=25) if "budget" in name else 3
    return fl.Loader(data, size, shuffle=True, collate=lambda rows: [int(r["t"][0]) for r in rows])


OTHERS = ("a", 100), ("b", 200)


@pytest.mark.filterwarnings("ignore:A Budget joins")
@pytest.mark.parametrize("name", fixture("state-format-2.json")["steered"])
def test_a_state_of_format_2_goes_on_with_the_same_batches_and_can_change_again(name, tmp_path):
    case = fixture("state-format-2.json")["steered"][name]
    for stage, key in (1, "batches"), (2, "batches after a change"):
        loader = steered(name, tmp_path, stage)
        loader.load_state_dict(case["state"], changed=stage == 2)
        assert list(loader.steps(25)) == case[key]


def of_format_3(name, folder):
    if name in LOADERS:
        return LOADERS[name]()
    return failing(4) if name == "skips" else steered(name.removeprefix("changed "), folder, 1)


@pytest.mark.filterwarnings("ignore:A Budget joins")
@pytest.mark.parametrize("name", fixture("state-format-3.json"))
def test_a_state_of_format_3_goes_on_with_the_same_batches(name, tmp_path):
    case, loader = fixture("state-format-3.json")[name], of_format_3(name, tmp_path)
    assert loader.state_dict().keys() == case["state"].keys()  # Or a checkpoint would not load.
    loader.load_state_dict(case["state"])
    batches = [batch[0] if name == "skips" else batch for batch in loader.steps(9)]
    assert plain(batches) == case["batches"]


@pytest.mark.parametrize("name", fixture("fingerprints-format-3.json"))
def test_fingerprints_are_frozen(name, tmp_path):
    if name == "own frame":
        pytest.importorskip("pandas")  # `make test-core` runs this file without it.
    rows = unpack(fl.Loader(DATA[name](IDS, tmp_path), 2).state_dict())["rows"]
    assert rows == fixture("fingerprints-format-3.json")[name]


def failing(limit):
    data = numbers(12).map(lambda n: 1 // int(n % 3))
    return fl.Loader(data, 3, on_error=fl.Skip(limit), with_info=True)


def test_a_state_of_format_2_knows_the_samples_that_were_skipped():
    enough, too_few = failing(4), failing(3)
    for loader in enough, too_few:
        loader.load_state_dict(fixture("state-format-2.json")["skipped 3 of 4"])
    assert len(list(enough.steps(9))) == 9
    with pytest.raises(RuntimeError, match="sample 9"):
        list(too_few)


def cached(path):
    def sample(n):
        return {"tokens": np.arange(n, dtype=np.uint16), "text": "é" * n, "odd": (n, [None] * n)}

    return fl.arrays(np.arange(5)).map(lambda n: sample(int(n))).cache(path)


def test_a_cache_of_format_1_opens(tmp_path):
    path = shutil.copy(FIXTURES / "format-1.cache", tmp_path)
    assert_same(list(cached(path)), list(cached(None)))
    assert Path(path).read_bytes() == (FIXTURES / "format-1.cache").read_bytes()


def test_an_index_of_format_1_is_used(cache_folder):
    def index():
        fl.read(FIXTURES / "numbers.txt.gz")
        (path,) = (cache_folder / "index-1").iterdir()
        return path, storage.parse(np.fromfile(path, np.uint8), verify=True)

    path, (facts, _) = index()
    # The file's times differ in every clone, so the old index is given today's.
    old = storage.parse(np.fromfile(FIXTURES / "format-1.index", np.uint8), verify=True)
    with open(path, "wb") as file:
        storage.write(file, {**old.facts, "index": facts["index"], "is old": True}, old.arrays)
    assert [int(row["text"]) for row in fl.read(FIXTURES / "numbers.txt.gz")] == list(range(200))
    assert index()[1].facts["is old"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_partition_columns_that_format_1_lacked_leave_its_states_valid(tmp_path, suffix):
    content = {"csv": "id\n1\n2\n", "jsonl": '{"id": 1}\n{"id": 2}\n'}[suffix]
    for folder in "plain/0", "plain/1", "split/day=0", "split/day=1":
        write(tmp_path / folder / f"a.{suffix}", content)
    before, now = (fl.Loader(fl.read(tmp_path / name), 2) for name in ("plain", "split"))
    list(before.steps(1))
    now.load_state_dict(before.state_dict())
    assert now.peek()["day"].tolist() == [1, 1]
