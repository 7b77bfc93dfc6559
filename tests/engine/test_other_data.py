"""A state is refused on data in another order, and not on data that moved or code that changed."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from files import flat_colour, json_lines, parquet, saved, write
from support import Function, assert_same, flat, through_json

import feedline as fl
from feedline.engine import saving
from feedline.formats.core.source import Files
from feedline.io.file import File
from feedline.plan.state_format import unpack

IDS = np.arange(40)
RESORTED = np.random.default_rng(0).permutation(IDS)


class Listed:
    """Like PyTorch's ImageFolder, with a cache that fills as it is read."""

    def __init__(self, ids, root="/data"):
        self.samples = [(f"{root}/{n}.jpg", n % 2) for n in ids.tolist()]
        self.cache, self.reads = [None] * len(ids), np.zeros(len(ids))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.cache[index] = int(Path(self.samples[index][0]).stem)
        self.reads[index] += 1
        return self.cache[index]


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return len(IDS)

    def __getitem__(self, index):
        return index


def read(name, content, **options):
    return lambda ids, folder: fl.read(write(folder / name, content(ids)), **options)


def lines(ids):
    return json_lines({"x": n} for n in ids.tolist())


def pictures(ids, folder):
    for place, n in enumerate(ids.tolist()):
        write(folder / f"images/{place:02}.png", flat_colour(n))
    return fl.read(folder / "images")


DATA = {
    "array": lambda ids, _: fl.arrays(ids),
    "fields": lambda ids, _: fl.arrays(same=IDS, x=np.outer(ids, np.ones(5))),
    "ragged": lambda ids, _: fl.arrays([[7, 7, n] * (1 + n % 2) for n in ids.tolist()]),
    "text": lambda ids, _: fl.arrays([f"<s>row {n}</s>" for n in ids]),
    "objects": lambda ids, _: fl.arrays(x=[[n, None] for n in ids.tolist()]),
    "windows": lambda ids, _: fl.windows(ids, 3),
    "table": lambda ids, _: fl.table(pa.table({"x": ids})),
    "list": lambda ids, folder: [(folder / f"{n}.jpg", 0) for n in ids.tolist()],
    "own dataset": lambda ids, folder: Holder(samples=Listed(ids, folder).samples),
    "wrapped own dataset": lambda ids, _: Holder(datasets=[Listed(ids)]),
    "own columns": lambda ids, _: Holder(tensors=(IDS, ids)),
    "own frame": lambda ids, _: Holder(frame=pa.table({"x": ids, "y": ["a"] * 40}).to_pandas()),
    "wrapped arrays": lambda ids, _: Holder(dataset=fl.arrays(ids)),
    "csv": read("a.csv", lambda ids: "x,y\n" + "".join(f"{n},1\n" for n in ids)),
    "parquet": read("a.parquet", lambda ids: parquet(pa.table({"x": ids}))),
    "npy": read("a.npy", lambda ids: saved(np.save, ids)),
    "streamed file": read("a.jsonl", lines, stream=True),
    "images": pictures,
    "mix": lambda ids, _: fl.mix({"a": IDS, "b": ids}),
    "mix with a stream": lambda ids, _: fl.mix({"a": fl.stream(lambda: IDS), "b": ids}),
    "dataset as a stream": lambda ids, _: fl.arrays(ids).stream(),
    "split": lambda ids, _: fl.arrays(ids).random_split([0.5, 0.5])[0],
    "cache": lambda ids, _: fl.arrays(ids).map(int).cache(),
    "cache of a stream": lambda ids, _: fl.stream(lambda: ids).cache(),
    "named parts": lambda ids, folder: fl.stream(len_of, [f"{folder}/{n:02}" for n in ids]),
}


def len_of(part):
    return [len(Path(part).name)]


def stopped(data, **options):
    loader = fl.Loader(data, 2, **{"shuffle": True, "collate": len, "workers": 0, **options})
    list(loader.steps(3))
    return loader


def without_folders(state):
    """A read's extent ends with the names of the folder that it lies in."""
    entries = unpack(state)
    data = entries.get("data", {})
    for extent in [data["of"]["files"]] if "files" in data.get("of", ()) else data.get("files", ()):
        extent.pop()
    return entries


@pytest.mark.parametrize("name", DATA)
def test_resorted_data_is_refused_and_moved_data_is_not(name, tmp_path):
    state = through_json(stopped(DATA[name](IDS, tmp_path / "first")).state_dict())
    shutil.rmtree(tmp_path / "first", ignore_errors=True)
    moved, resorted = (
        fl.Loader(DATA[name](ids, tmp_path / folder), 2, shuffle=True)
        for ids, folder in [(IDS, "moved"), (RESORTED, "other")]
    )
    moved.load_state_dict(state)
    assert without_folders(moved.state_dict()) == without_folders(state)
    if "own " in name:  # The program may prepare its dataset until the loop begins.
        resorted.load_state_dict(state)
        with pytest.raises(ValueError, match="data has changed.*changed=True"):
            next(iter(resorted))
        assert resorted.state_dict() == state
        return
    with pytest.raises(ValueError, match="data has changed.*changed=True"):
        resorted.load_state_dict(state)
    assert resorted.state_dict()["step"] == 0


class Resampled(Holder):
    def __getitem__(self, index):
        return self.ids[index]

    def begin(self, epoch):
        self.ids = np.random.default_rng(epoch).permutation(IDS)
        return self


def test_a_dataset_may_be_prepared_for_its_epoch_after_the_state_is_loaded():
    old, new = (fl.Loader(Resampled().begin(epoch), 2, workers=0) for epoch in (1, 0))
    list(old.steps(3))
    new.load_state_dict(old.state_dict())
    new.dataset.begin(1)
    assert flat(new) == flat(old)


@pytest.mark.parametrize("make", [np.ndarray.tolist, lambda ids: Resampled(ids=ids)])
def test_between_epochs_a_program_may_shuffle_its_own_rows(make):
    old, new = (fl.Loader(make(ids), 2, workers=0) for ids in (RESORTED, IDS))
    list(old)
    new.load_state_dict(old.state_dict())
    assert (new.epoch, flat(new)) == (1, IDS.tolist())


class Keeping(Holder):
    """It keeps what it loads within its rows, and in an array. Its URLs are signed anew."""

    def __init__(self, signature):
        self.rows = [[f"https://host/{n}.jpg?signature={signature}", None] for n in IDS]
        self.loaded = np.random.default_rng(ord(signature)).random(len(IDS))  # as from np.empty

    def __getitem__(self, index):
        self.rows[index][1], self.loaded[index] = np.full(3, index), index + 1
        return index


def test_what_a_dataset_has_loaded_or_signed_is_no_change():
    old, new = (fl.Loader(Keeping(signature), 2, workers=0, prefetch=0) for signature in "ab")
    list(old.steps(11))
    list(new.steps(3))
    new.load_state_dict(old.state_dict())
    assert flat(new) == flat(old) == IDS[22:].tolist()


def arrow_dataset(paths):
    import datasets

    return datasets.Dataset.from_dict({"path": paths})


@pytest.mark.parametrize(
    "column",
    [
        lambda paths: np.array(paths, np.bytes_),
        lambda paths: np.array([[path, "label"] for path in paths]),
        arrow_dataset,
    ],
)
def test_paths_are_known_however_a_dataset_holds_them(column):
    def data(ids, folder):
        return Holder(paths=column([f"/{folder}/{n}.jpg" for n in ids]))

    state = stopped(data(IDS, "first")).state_dict()
    moved, resorted = (stopped(each) for each in (data(IDS, "moved"), data(RESORTED, "first")))
    moved.load_state_dict(state), resorted.load_state_dict(state)
    assert sum(moved) == 34
    with pytest.raises(ValueError, match="data has changed.*attribute 'paths'"):
        sum(resorted)


def test_with_changed_corrected_values_go_on_in_the_same_places():
    old, new, later = (fl.Loader(IDS * n, 4, shuffle=True) for n in (1, 2, 2))
    list(old.steps(3))
    new.load_state_dict(old.state_dict(), changed=True)
    later.load_state_dict(new.state_dict())
    assert flat(later) == [2 * n for n in flat(old)]
    assert later.peek(0).tolist() == (2 * old.peek(0)).tolist()


def test_other_code_a_cache_and_a_copy_keep_the_state_valid():
    state = stopped(fl.arrays(y=IDS, x=-IDS).map(dict)).state_dict()
    data = fl.arrays(x=-IDS, y=IDS).map(lambda row: row["x"])
    copied = pickle.loads(pickle.dumps(fl.arrays(x=-IDS, y=IDS).map(len).cache()))
    for each in data, data.cache(), copied:
        loader = fl.Loader(each, 2, shuffle=True)
        loader.load_state_dict(state)
        assert loader.state_dict()["step"] == 3


def test_a_dataset_that_has_been_read_is_the_same_dataset():
    loader = fl.Loader(Listed(IDS), 2, workers=0)
    list(loader.steps(25))
    resumed = fl.Loader(Listed(IDS), 2, workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(loader)


def test_a_state_knows_the_data_as_it_was_changed_between_epochs():
    loader = fl.Loader(rows := IDS.tolist(), 10, workers=0)
    for _ in loader:
        loader.state_dict()
    rows.reverse()
    list(loader.steps(1))
    fl.Loader(list(rows), 10).load_state_dict(state := loader.state_dict())
    with pytest.raises(ValueError, match="data has changed"):
        fl.Loader(IDS.tolist(), 10).load_state_dict(state)


def test_the_fingerprint_runs_no_user_code_decodes_nothing_and_is_taken_once(tmp_path, monkeypatch):
    for n in range(50):
        write(tmp_path / f"{n}.parquet", parquet(pa.table({"x": IDS})))
    calls, taken, reads = [], [], []
    data = fl.zip(fl.read(tmp_path), Function(2000, calls.append)).map(calls.append)
    loader = fl.Loader(data, 2)
    monkeypatch.setattr(Files, "take", lambda *_: calls.append("take"))
    read, fingerprint = File.read, saving.fingerprint
    monkeypatch.setattr(File, "read", lambda *a: reads.append(a) or read(*a))
    monkeypatch.setattr(saving, "fingerprint", lambda node: taken.append(1) or fingerprint(node))
    for step in range(1, 9):
        loader.seek(step)
        state = loader.state_dict()
    loader.load_state_dict(state)
    assert (calls, len(taken), len(reads)) == ([], 2, 4)


def test_a_state_is_saved_even_if_the_files_are_gone(tmp_path):
    loader = stopped(DATA["csv"](IDS, tmp_path))
    (tmp_path / "a.csv").unlink()
    state = loader.state_dict()
    resumed = fl.Loader(DATA["csv"](IDS, tmp_path), 2, shuffle=True)
    resumed.load_state_dict(state)
    assert resumed.state_dict()["step"] == 3


STREAMS = {
    "plain": lambda stream: stream,
    "filter": lambda stream: stream.filter(bool),
    "concat": lambda stream: fl.concat(stream, stream),
    "pack": lambda stream: stream.map(lambda n: [n, n]).pack(2).map(lambda row: row["tokens"][0]),
    "mix": lambda stream: fl.mix({"a": stream, "b": IDS}),
}


def streamed(name, ids, function=int, **options):
    stream = fl.stream(lambda part: ids.tolist() if part else [], parts=2).map(function)
    if name == "budget":
        return fl.Loader(stream.map(lambda n: {"t": [n]}), fl.Budget(2, "t"), workers=0, **options)
    return fl.Loader(STREAMS[name](stream), 2, workers=0, **options)


@pytest.mark.parametrize("has_peeked", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", [*STREAMS, "budget"])
def test_a_stream_that_begins_with_another_record_is_refused(name, shuffle, has_peeked):
    old = streamed(name, IDS + 1, shuffle=shuffle)
    list(old.steps(3))
    state = through_json(old.state_dict())
    other, later = (streamed(name, 2 * IDS + 2, shuffle=shuffle) for _ in range(2))
    if has_peeked and name != "mix":  # Its first record is the dataset's.
        other.peek()
    other.load_state_dict(state)
    with pytest.raises(RuntimeError, match="another record.*changed=True"):
        other.peek()
    other.load_state_dict(state, changed=True)
    later.load_state_dict(through_json(other.state_dict()))
    recoded = streamed(name, IDS + 1, lambda n: 2 * n, shuffle=shuffle)
    recoded.load_state_dict(state)
    expected = list(recoded.steps(9))
    assert_same([list(other.steps(9)), list(later.steps(9))], [expected, expected])
