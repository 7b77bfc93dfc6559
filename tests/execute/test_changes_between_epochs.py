"""A change between epochs takes effect, wherever batches are made and whatever was prefetched."""

import collections
import dataclasses
import functools
import importlib
import os
import pickle
import sys
import textwrap
import types
import weakref

import numpy as np
import pandas as pd
import pytest
from clocks import script_waits
from support import Function, descriptors, eventually, flat, on_each_executor, run_script

import feedline as fl
from feedline.execute.inventory import Inventory
from feedline.execute.reach import reach
from feedline.execute.tuning import Tuner

V = fl.vision


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes and imports modules of the user's, and gives the last."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        names.extend(sources)
        importlib.invalidate_caches()
        return [importlib.import_module(name) for name in sources][-1]

    yield write
    for name in names:
        del sys.modules[name]


@pytest.fixture
def reloads(monkeypatch):
    """Lists the tuners that have taken up a change."""
    reload, calls = Tuner._reload, []
    monkeypatch.setattr(Tuner, "_reload", lambda tuner: calls.append(tuner) or reload(tuner))
    return calls


CONFIG = """
    import dataclasses, threading
    import numpy as np

    @dataclasses.dataclass(slots=True)
    class Options:
        shift: int = 0

    NUMBER, TABLE, OPTIONS, WEIGHTS = 0, {"train": {"shift": 0}}, Options(), np.zeros(9000, int)
    LOCK, MISSING, unused = threading.Lock(), object(), 0

    def hook():
        return 0

    def through_a_helper(default=MISSING):
        with LOCK:
            assert default is MISSING
        return HELPED

    HELPED = 0
"""
DATA = """
    import os
    import numpy as np
    import my_config
    from my_config import OPTIONS, through_a_helper

    OWN = epoch = 0

    class Base:
        inherited = 0

    class Data(Base):
        shared = 0

        def __init__(self):
            self.number, self.items, self.nested = 0, [0], {"a": [{"b": 0}]}
            self.replaced, self.written = np.zeros(9000, int), np.zeros(9000, int)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            own = self.number + sum(self.items) + self.nested["a"][0]["b"]
            arrays = self.replaced[5] + self.written[5] + my_config.WEIGHTS[5]
            config = my_config.NUMBER + my_config.TABLE["train"]["shift"] + OPTIONS.shift
            rest = self.shared + self.inherited + OWN + my_config.hook() + through_a_helper()
            return int(own + arrays + config + rest + getattr(self, "added", 0)), os.getpid()
"""
CHANGES = [
    "data.number = 1",
    "data.added = 1",
    "data.items.append(1)",
    "data.items[0] = 1",
    "data.nested['a'][0]['b'] = 1",
    "data.replaced = data.replaced + 1",
    "data.written[5] = 1",
    "module.Data.shared = 1",
    "module.Base.inherited = 1",
    "module.OWN = 1",
    "config.NUMBER = 1",
    "config.TABLE['train']['shift'] = 1",
    "config.OPTIONS.shift = 1",
    "config.WEIGHTS[5] = 1",
    "config.HELPED = 1",
    "config.hook = lambda: 1",
]


@on_each_executor
def test_each_kind_of_change_reaches_the_next_epoch_in_the_same_workers(how, modules):
    module = modules(my_config=CONFIG, my_data=DATA)
    names, pids = {"module": module, "config": module.my_config, "data": module.Data()}, set()
    with fl.Loader(names["data"], 1, **how) as loader:
        list(loader)
        files = descriptors()
        for count, change in enumerate(CHANGES, 1):
            exec(change, names)
            values, places = zip(*loader)
            assert flat(values) == [count] * 4, change
            pids.update(flat(places))
        assert len(pids) <= max(how["workers"], 1) and descriptors() <= files


@on_each_executor
def test_steps_follows_a_change_from_the_next_epoch_and_a_new_pass_from_its_start(how):
    scale = 1
    with fl.Loader(Function(3, lambda index: scale), 1, **how) as loader:
        steps = loader.steps(7)
        assert flat(next(steps) for _ in range(3)) == [1] * 3
        scale = 2
        assert flat(steps) == [2] * 4
        scale = 3
        assert loader.peek().tolist() == [3]
        scale = 4
        assert flat(loader.steps(2)) == [4, 4]


def test_the_default_follows_a_change_before_and_after_it_moves_to_processes(monkeypatch):
    script_waits(monkeypatch)
    data = Function(4, None)
    data.function, epochs_on_workers = functools.partial(max, 0), 0
    with fl.Loader(data, 1) as loader:
        while epochs_on_workers < 3:
            data.function = functools.partial(max, size := 10 + loader.epoch)
            assert flat(loader) == [size] * 4
            epochs_on_workers += loader.stats().executor == "process"


def test_a_scripts_variables_and_classes_are_followed_and_its_loop_is_no_change(tmp_path):
    script = """
        import dataclasses, itertools
        import feedline as fl

        @dataclasses.dataclass
        class Sample:
            value: int
            reads: int

        class Data:
            offset, epoch, reads = 0, 0, itertools.count()
            def __len__(self): return 1
            def __getitem__(self, index):
                return Sample([SCALE + self.offset for _ in "a"][0] + self.epoch, next(self.reads))

        Data.reads, SCALE = iter(range(99)), 1
        loader = fl.Loader(Data(), 1, workers=1)
        for epoch in range(5):
            SCALE, Data.offset = (10 if epoch > 2 else 1), 100 * (epoch > 3)
            (batch,) = loader
            print(type(batch) is Sample, *batch.value, *batch.reads)
    """
    expected = ["1 0", "1 1", "1 2", "10 0", "110 0"]
    assert run_script(tmp_path, script).stdout == "".join(f"True {each}\n" for each in expected)


def test_a_setting_is_there_for_setstate_and_in_a_module_that_is_imported_late(modules):
    source = """
        EARLY = 0

        class Data(list):
            def __setstate__(self, state):
                self.early = EARLY

            def __getitem__(self, index):
                from my_late import LATE
                return self.early + LATE
    """
    module = modules(my_late="LATE = 0", my_data=source)
    data = module.Data("ab")
    data.early = module.EARLY = 10
    with fl.Loader(data, 1, workers=2) as loader:
        for late in 1, 2:
            sys.modules["my_late"].LATE = late
            assert flat(loader) == [10 + late] * 2


def test_scans_and_the_maps_of_streams_get_the_settings_too(modules):
    module = modules(my_data="SCALE = 1\ndef scaled(n):\n    return n * SCALE")
    module.SCALE = 2
    assert list(fl.source(range(3)).map(module.scaled).cache(workers=1)) == [0, 2, 4]
    mapped = fl.stream(lambda: range(1, 4)).map(module.scaled)
    for data in mapped, mapped.filter(bool), fl.concat(mapped):
        with fl.Loader(data, 1, workers=1) as loader:
            for module.SCALE in 2, 3, 4:
                assert flat(loader) == [module.SCALE * n for n in (1, 2, 3)]


def test_a_variable_that_is_defined_after_the_first_epoch_is_followed(modules):
    module = modules(my_data="IS_ON = False\ndef scaled(n):\n    return SCALE if IS_ON else n")
    with fl.Loader(Function(1, module.scaled), 1, workers=1) as loader:
        assert flat(loader) == [0]
        module.IS_ON = True
        for module.SCALE in 1, 2:
            assert flat(loader) == [module.SCALE]


def test_worker_init_runs_again_on_the_changed_copy():
    def init(worker):
        fl.worker_info().dataset.bonus = 100

    data = Function(2, lambda index: fl.worker_info().dataset.bonus + data.size)
    with fl.Loader(data, 1, workers=1, worker_init=init) as loader:
        for data.size in 1, 2:
            assert flat(loader) == [100 + data.size] * 2


@pytest.mark.parametrize("workers", ["auto", 1])
def test_a_change_that_cannot_be_sent_moves_the_loading_inline(workers, monkeypatch):
    script_waits(monkeypatch)
    data = Function(2, lambda index: os.getpid())
    with fl.Loader(data, 2, workers=workers) as loader:
        while os.getpid() in flat(loader):
            pass
        data.handle = (n for n in ())
        with pytest.warns(UserWarning, match=r"Function.handle \(a generator\)"):
            assert flat(loader.steps(99)) == [os.getpid()] * 198


class Epochal(Function):
    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_unchanged_data_is_never_sent_again(executor, reloads, modules, tmp_path):
    module = modules(my_config=CONFIG, my_data=DATA)
    pd.DataFrame({"x": range(40)}).to_parquet(tmp_path / "a.parquet", row_group_size=5)
    np.save(tmp_path / "a.npy", np.arange(40))
    parts = {
        "users": fl.source(module.Data()).select([0] * 40),
        # Threads would call set_epoch ahead of time, on the user's own object.
        "epochal": fl.source((Epochal if executor == "process" else Function)(40, int)),
        "blocks": fl.read(tmp_path / "a.parquet", window=10),
        "mapped": fl.read(tmp_path / "a.npy"),
        "cached": fl.source(range(40)).map(int).cache(),
        "images": V.transform(np.zeros((40, 8, 8, 3), "uint8"), [V.RandomResizedCrop(4)]),
    }
    data = fl.zip(*parts.values()).map(len)
    with fl.Loader(data, 8, shuffle=True, executor=executor, workers=1) as loader:
        for module.epoch in range(4):  # No code of the dataset's uses that variable.
            assert len(flat(loader)) == 40
    assert not reloads


def test_a_list_that_set_epoch_makes_is_watched_too():
    class Listing(Function):
        def set_epoch(self, epoch):
            self.epoch, self.seen = epoch, [*getattr(self, "seen", [0])]

    data = Listing(1, lambda index: data.seen[0])
    with fl.Loader(data, 1, workers=1) as loader:
        assert flat(loader) == flat(loader) == [0]
        data.seen[0] = 1
        assert flat(loader) == [1]


def test_an_unchanged_dataset_keeps_what_was_prefetched_for_the_next_epoch(tmp_path):
    def read(index):
        with open(tmp_path / "reads", "a") as file:
            file.write(f"{index}")
        return index

    with fl.Loader(Function(3, read), 1, executor="thread", workers=1, prefetch=2) as loader:
        for epoch in range(1, 4):
            assert flat(loader) == [0, 1, 2]
            expected = "012" * epoch + "01"
            eventually(lambda: len((tmp_path / "reads").read_text()) >= len(expected))  # noqa: B023
            assert (tmp_path / "reads").read_text() == expected


def test_what_inline_code_does_to_itself_is_no_change():
    reads = []
    loader = fl.Loader(
        Function(10**6, lambda index: reads.append(index) or len(reads)), 1, workers=0
    )
    assert loader.peek().item() == 1
    assert [next(loader.steps(1)).item() for _ in range(99)] == list(range(1, 100))


def test_an_inline_epoch_looks_at_nothing(monkeypatch):
    monkeypatch.delattr(Inventory, "__init__")
    monkeypatch.delattr(Inventory, "has_changed")
    loader = fl.Loader(Function(100, int), 32, workers=0)
    assert flat(loader) + flat(loader) == list(range(100)) * 2


@dataclasses.dataclass
class Record:
    label: int


class Attributes(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def paths():
    return [f"{n}.jpg" for n in range(100_000)]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (paths, "x[77_777] = 'other.jpg'"),
        (paths, "x.reverse()"),
        (lambda: [(path, 0) for path in paths()], "x[777] = x[777][0], 1"),
        (lambda: [[path, 0] for path in paths()], "x[777][1] = 1"),
        (lambda: [{"label": 0} for _ in range(9000)], "x[777]['label'] = 1"),
        (lambda: [Record(0) for _ in range(9000)], "x[777].label = 1"),
        (lambda: dict.fromkeys(paths(), 0), "x['777.jpg'] = 1"),
        (lambda: [np.zeros(3)] * 9000, "x[777] = np.ones(3)"),
        (lambda: {1, 2}, "x.add(3)"),
        (lambda: collections.defaultdict(int), "x['a'] += 1"),
        (lambda: collections.deque([1], 1), "x.append(2)"),
        (lambda: types.SimpleNamespace(size=1), "x.size = 1.0"),
        (lambda: Attributes(size=1), "x.size = 2"),
        (lambda: [weakref.proxy(Record(0)), Record(0)], "x[1].label = 2"),
        (lambda: bytearray(9), "x[3] = 1"),
        (lambda: pd.DataFrame({"label": range(99)}), "x.loc[7, 'label'] = 0"),
        (lambda: pd.DataFrame({"label": range(99_999)}), "x['label'] = 0"),
        (lambda: pd.Series(range(99)), "x[7] = 0"),
        (lambda: [{"label": 0} for _ in range(9000)] + [None], "x[777]['label'] = 1"),
        (lambda: np.zeros(2_000_000, int), "x[777] = 1"),
        (lambda: np.zeros((99, 99))[::2].T, "x[7, 7] = 1"),
        (lambda: np.array([None, "a"]), "x[0] = 'b'"),
        (lambda: np.zeros((16_000, 300)), "x[777] = 1"),
        (lambda: np.zeros((16_000, 300)), "x[:, 7] = 1"),
        (lambda: np.zeros((900_000, 9)), "x[5000:5100] = 1"),
    ],
)
def test_what_the_check_sees(make, change):
    inventory = Inventory(reach(Function(1, value := make())))
    assert not inventory.has_changed()
    exec(change, {"x": value, "np": np})
    assert inventory.has_changed()


def test_reading_a_frame_or_a_series_is_no_change():
    frame = pd.DataFrame({"path": paths(), "label": range(100_000)}).astype({"label": "category"})
    inventory = Inventory(reach(Function(1, [frame, series := frame["path"]])))
    assert frame.loc[3, "path"] == frame.iloc[3].path == series[3] and frame.label.nunique()
    pickle.dumps(frame)
    assert not inventory.has_changed()


def test_an_equal_value_is_no_change_and_a_huge_array_is_only_sampled():
    data = Function(10**6, np.broadcast_to(np.zeros(8), (10**12, 8)))
    inventory = Inventory(reach(data))
    data.length = int("1000000")
    assert not inventory.has_changed()


@on_each_executor
def test_image_operations_are_read_again_and_draw_as_new_ones_would(how):
    images = np.random.default_rng(0).integers(0, 255, (4, 24, 24, 3), "uint8")

    def fresh(ops):
        other = fl.Loader(V.transform(images, ops), 4, workers=0)
        other.set_epoch(loader.epoch)
        return other.peek().tolist()

    crop, jitter = V.RandomResizedCrop(8, scale=(0.5, 1)), V.ColorJitter(0.1)
    ops = [crop, V.RandomApply([jitter], 1)]
    with fl.Loader(V.transform(images, ops), 4, **how) as loader:
        list(loader)
        crop.size, jitter.brightness = 12, 0.9
        same = [V.RandomResizedCrop(12, (0.5, 1)), V.ColorJitter(0.9)]
        assert fresh(same) == flat(loader)
        ops.append(V.CenterCrop(5))
        assert fresh([*same, V.CenterCrop(5)]) == flat(loader)
    with pytest.raises(AttributeError, match="no argument 'side'"):
        crop.side = 3


def test_another_librarys_transform_is_read_again_and_left_out_of_workers():
    def foreign(name, **attributes):
        op = type(name, (), {"__module__": "torchvision.transforms", "__call__": None})()
        vars(op).update(attributes, handle=(n for n in ()))  # It cannot be pickled.
        return op

    crop = foreign("CenterCrop", size=(4, 4))
    data = V.transform(np.zeros((2, 9, 9, 3), "uint8"), foreign("Compose", transforms=[crop]))
    with fl.Loader(data, 2, executor="process", workers=1) as loader:
        for crop.size in (4, 4), (6, 7):
            assert [batch.shape for batch in loader] == [(2, 3, *crop.size)]
            assert data[0].shape == (3, *crop.size)


@pytest.mark.parametrize(("op", "what"), [(V.RandomCrop(2), "random"), (abs, "Python")])
def test_a_recipe_that_changes_its_nature_must_be_built_again(op, what):
    data = V.transform(np.zeros((2, 9, 9, 3), "uint8"), ops := [V.CenterCrop(4)])
    ops.append(op)
    with pytest.raises(ValueError, match=f"first {what} one.*Build it again"):
        data[0]
