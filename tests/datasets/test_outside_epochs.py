"""Datasets and streams follow the seed and the epoch inside a wrapper or another loader."""

import copy
import inspect
import io
import json
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from support import Function, flat, numbers, on_each_executor, run_script, through_json
from torch.utils import data as torch_data

import feedline as fl
from feedline.compat.torch import DataLoader

ROWS = 24


def draws():
    return numbers(ROWS).random_map(lambda x, rng: int(rng.integers(2**40)))


def crops():
    file, pixels = io.BytesIO(), np.random.default_rng(0).integers(256, size=(40, 40, 3))
    PIL.Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG")
    images = fl.source([{"image": file.getvalue()}] * ROWS)
    return fl.vision.decode(images, size=8, crop="random").map(lambda row: int(row["image"].sum()))


def mixed():
    return fl.mix({"large": numbers(100), "small": fl.arrays(np.arange(100, 104))}).select(
        range(ROWS)
    )


class Iterating(torch_data.IterableDataset):
    """A user's wrapper that loops over the data."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        yield from self.data


def nested(data):
    halves = torch_data.Subset(data, range(10)), torch_data.Subset(data, range(10, ROWS))
    return torch_data.Subset(torch_data.ConcatDataset(halves), range(ROWS))


WRAPPERS = {
    "subset": lambda data: torch_data.Subset(data, range(ROWS)),
    "nested": nested,
    "closure": lambda data: Function(ROWS, lambda index: data[index]),
    "iterable": Iterating,
    "stream": lambda data: Iterating(data.stream()),
}
LOADERS = {
    "loader": lambda data: fl.Loader(data, 4, workers=0),
    "stand-in": lambda data: DataLoader(data, 4),
    "stand-in with collate_fn": lambda data: DataLoader(data, 4, collate_fn=np.array),
}


def by_hand(data):
    """The rows of the first three epochs."""
    epochs = []
    for epoch in range(3):
        data.set_epoch(epoch)
        epochs.append([int(data[index]) for index in range(len(data))])
    assert epochs[0] != epochs[1] != epochs[2]
    return epochs


def three_epochs(loader):
    torch.manual_seed(0)
    return [flat(loader) for _ in range(3)]


def assert_moves_on_and_resumes(loader, resumed):
    """Returns the three epochs."""
    torch.manual_seed(0)
    first = flat(loader)
    between, batches = through_json(loader.state_dict()), iter(loader)
    head = next(batches).tolist() + next(batches).tolist()
    within = through_json(loader.state_dict())
    epochs = [first, head + flat(batches), flat(loader)]
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]
    for state, done in (within, len(head)), (between, 0):
        resumed.load_state_dict(state)
        assert [flat(resumed), flat(resumed)] == [epochs[1][done:], epochs[2]]
    loader.close(), resumed.close()
    return epochs


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", [draws, crops, mixed])
def test_wrapped_data_moves_on_each_epoch_and_resumes(make, wrapper, kind):
    loaders = [LOADERS[kind](WRAPPERS[wrapper](make())) for _ in range(2)]
    epochs = assert_moves_on_and_resumes(*loaders)
    if make is mixed:  # Ranks may have other seeds, and must still agree on the records.
        assert epochs == by_hand(make())


def mixed_draws():
    return fl.mix({"a": draws(), "b": draws()}).select(range(ROWS))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", [draws, mixed_draws])
def test_no_draw_repeats_for_another_seed_or_epoch(make, wrapper):
    loaders = (fl.Loader(WRAPPERS[wrapper](make()), 4, seed=seed, workers=0) for seed in range(3))
    found = [x for loader in loaders for epoch in three_epochs(loader) for x in epoch]
    assert len(set(found)) == len(found) == 9 * ROWS


class Batched(Function):
    """Reads each batch in one call."""

    def __getitems__(self, ids):
        return list(map(self.function, ids))


def one_row_twice():
    """In each way, every sample is made of two reads of row 0."""
    data = draws()

    def views(_):
        return np.array([data[0], data[0]])

    return {
        "class": Function(ROWS, views),
        "subset": torch_data.Subset(Function(ROWS, views), range(ROWS)),
        "map": numbers(ROWS).map(views),
        "two maps": numbers(ROWS).map(lambda _: data[0]).map(lambda x: np.array([x, data[0]])),
        "stream's map": fl.stream(lambda: range(ROWS)).map(views),
        "iterable": fl.stream(lambda: map(views, range(ROWS))),
        "batched class": Batched(ROWS, views),
        "batched map": numbers(ROWS).map(lambda ids: np.stack(list(map(views, ids))), True),
    }


@pytest.mark.parametrize("way", one_row_twice())
def test_each_read_of_one_row_has_its_own_draws(way):
    found = np.ravel(three_epochs(fl.Loader(one_row_twice()[way], 4, workers=0)))
    assert len(set(found)) == 3 * ROWS * 2


@pytest.mark.parametrize("way", [way for way in one_row_twice() if "batched" not in way])
def test_the_draws_are_the_same_for_any_number_of_ranks(way):
    def rows(size, shard):
        loader = fl.Loader(one_row_twice()[way], size, shuffle=True, shard=shard, workers=0)
        return flat(loader)

    assert sorted(rows(2, (0, 2)) + rows(2, (1, 2))) == sorted(rows(4, (0, 1)))


def test_a_row_that_the_stand_ins_sampler_repeats_has_new_draws_each_time():
    assert len(set(flat(DataLoader(draws(), 4, sampler=[3] * 12)))) == 12


@on_each_executor
def test_wrapped_data_draws_the_same_on_any_executor(how):
    loader = fl.Loader(one_row_twice()["class"], 4, seed=5, **how)
    inline = fl.Loader(one_row_twice()["class"], 4, seed=5, workers=0)
    assert assert_moves_on_and_resumes(loader, loader) == three_epochs(inline)


@pytest.mark.parametrize(("wrapper", "persistent"), [("nested", True), ("iterable", False)])
def test_wrapped_data_moves_on_in_the_stand_ins_workers(wrapper, persistent):
    loader = DataLoader(WRAPPERS[wrapper](draws()), 4, num_workers=1, persistent_workers=persistent)
    assert_moves_on_and_resumes(loader, loader)


class Counting:
    """An iterable that resumes by its own state, and reads one row again and again."""

    def __init__(self):
        self.data, self.given = draws(), 0

    def __iter__(self):
        while self.given < ROWS:
            self.given += 1
            yield self.data[0]
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def test_an_iterable_with_its_own_state_resumes_the_draws_of_what_it_wraps():
    epochs = assert_moves_on_and_resumes(*(fl.Loader(Counting(), 4, workers=0) for _ in range(2)))
    assert len(set(np.ravel(epochs))) == 3 * ROWS


@pytest.mark.parametrize("inner", [DataLoader, torch_data.DataLoader])
@pytest.mark.parametrize("is_fresh", [False, True])
def test_data_moves_on_in_a_loader_that_a_stream_reads(inner, is_fresh):
    def make():
        kept = inner(draws(), None)
        return fl.Loader(fl.stream(lambda: inner(draws(), None) if is_fresh else kept), 4)

    assert_moves_on_and_resumes(make(), make())


def test_a_loader_that_a_stream_makes_for_each_pass_moves_on():
    loader = fl.Loader(fl.stream(lambda: fl.Loader(draws(), 1)), 4, collate=np.concatenate)
    direct = fl.Loader(draws(), 4)
    assert [flat(loader) for _ in range(3)] == [flat(direct) for _ in range(3)]


def test_the_stand_in_goes_to_a_later_epoch_that_the_data_or_the_sampler_was_given():
    data, expected = mixed(), by_hand(mixed())
    data.set_epoch(2)
    assert flat(DataLoader(nested(data), 4)) == expected[2]
    sampler = torch_data.DistributedSampler(range(ROWS), 1, 0, shuffle=False)
    sampler.set_epoch(1)
    assert flat(DataLoader(mixed(), 4, sampler=sampler)) == expected[1]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", [draws, crops, mixed])
def test_pytorchs_loader_cannot_repeat_a_pass_unless_told_the_epoch(make, wrapper):
    data, expected = make(), by_hand(make())
    wrapped = WRAPPERS[wrapper](data)
    loader = torch_data.DataLoader(wrapped, 4)
    with pytest.raises(RuntimeError, match="the same in every pass.*set_epoch"):
        flat(loader), flat(loader)
    for epoch in (2, 1, 1):
        (wrapped.data if wrapper == "stream" else data).set_epoch(epoch)
        assert flat(loader) == expected[epoch]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: torch_data.Subset(data, [7])])
def test_where_it_shows_itself_it_is_refused_before_the_first_batch(wrap):
    with pytest.raises(RuntimeError, match="random_map.*set_epoch"):
        next(iter(torch_data.DataLoader(wrap(draws()), 4)))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", [draws, mixed])
def test_so_is_a_source_or_a_stream_around_a_wrapper(make, wrapper):
    wrapped = WRAPPERS[wrapper](make())
    is_stream = isinstance(wrapped, Iterating)
    data = fl.stream(lambda: wrapped) if is_stream else fl.source(wrapped)
    loader = torch_data.DataLoader(Iterating(data) if is_stream else data, 4)
    with pytest.raises(RuntimeError, match="the same in every pass.*set_epoch"):
        flat(loader), flat(loader)
    epochs = [data.set_epoch(epoch) or flat(loader) for epoch in (1, 2, 1)]
    assert epochs[0] == epochs[2] != epochs[1]


def test_steady_data_is_not_blamed_for_what_the_loop_reads_beside_it():
    random = fl.Loader(nested(draws()), 4, workers=0)
    for steady in fl.stream(lambda: range(3)), numbers(3).map(int):
        for _ in range(4):
            torch.rand(1)
            assert [n for n in steady if flat(random)] == [0, 1, 2]


@pytest.mark.parametrize("wrap", [lambda data: data, nested, lambda data: fl.source(nested(data))])
def test_a_row_that_pytorchs_sampler_repeats_has_new_draws_each_time(wrap):
    wrapped = wrap(data := draws())
    told = wrapped if isinstance(wrapped, fl.Dataset) else data
    loader = torch_data.DataLoader(wrapped, 4, sampler=[3, 3, 5] * 4)
    epochs = [told.set_epoch(epoch) or flat(loader) for epoch in (0, 1, 0)]
    assert len(set(np.ravel(epochs))) == 24 and epochs[0] == epochs[2]


def test_inspecting_data_is_not_taken_for_a_loader():
    data = draws()
    assert "map" in dict(inspect.getmembers(data))
    assert data[0] == flat(fl.Loader(data, 4))[0]


def test_a_loop_that_reads_every_row_again_and_again_is_refused():
    data = draws()
    with pytest.raises(RuntimeError, match="set_epoch"):
        [data[index] for _ in range(50) for index in range(ROWS)]


def test_a_wrapper_that_passes_attributes_on_is_not_bypassed():
    class Negated(Function):
        def __getattr__(self, name):
            return getattr(inner, name)

    inner = numbers(8)
    wrapper = Negated(8, lambda index: -inner[index])
    for loader in torch_data.DataLoader, DataLoader, fl.Loader:
        assert flat(loader(wrapper, 4)) == list(range(0, -8, -1))


def test_looking_at_data_is_not_refused_nor_is_data_that_never_varies():
    data, fixed = draws(), torch_data.DataLoader(numbers(ROWS).map(int), 4)
    for loader in fl.Loader, DataLoader:
        flat(loader(data, 4)), flat(loader(WRAPPERS["subset"](data), 4))
        assert data[0] == data[0] == next(iter(data))
    data = draws()
    assert [data[index] for index in range(ROWS)] == [data[index] for index in range(ROWS)]
    assert list(data) == list(data) == flat(fl.Loader(data, 4))
    assert flat(fixed) == flat(fixed)


def test_a_copy_keeps_the_epoch_and_then_has_its_own():
    data, expected = mixed(), by_hand(mixed())
    data.set_epoch(1)
    copies = copy.deepcopy(data), pickle.loads(pickle.dumps(data))
    data.set_epoch(2)
    assert [list(each) for each in (*copies, data)] == [expected[1], expected[1], expected[2]]
    with pytest.raises(ValueError, match="epoch.*-1"):
        data.set_epoch(-1)


def test_pytorchs_workers_follow_set_epoch_and_draw_anew_without_it(tmp_path):
    program = """
        import json
        import numpy as np, feedline as fl
        from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

        def draw(x, rng):
            return int(rng.integers(2**40))

        def noisy():
            return fl.arrays(np.arange(24)).random_map(draw)

        class Iterating(IterableDataset):
            def __iter__(self):
                return iter(stream)

        def run(data, is_told=False, wrapper=None, **options):
            loader, epochs = DataLoader(wrapper or ConcatDataset([data]), 4, **options), []
            for epoch in range(3):
                if is_told:
                    data.set_epoch(epoch)
                epochs.append([x for batch in loader for x in batch.tolist()])
            print(json.dumps(epochs))

        if __name__ == "__main__":
            lasting, stream = {"persistent_workers": True}, noisy().stream()
            run(noisy(), True, num_workers=2)
            run(noisy(), True, num_workers=2, **lasting)
            run(noisy(), True, num_workers=1, multiprocessing_context="spawn", **lasting)
            run(noisy(), num_workers=2)
            run(noisy(), num_workers=2, **lasting)
            run(fl.source(ConcatDataset([noisy()])), num_workers=1)
            run(stream, wrapper=Iterating(), num_workers=1, **lasting)
            # The second worker gets row 0 only after the first has delivered it.
            rows = [0] * 4 + [*range(1, 17)] + [0] * 4
            run(noisy(), True, num_workers=2, sampler=rows, prefetch_factor=1)
            run(fl.mix({"a": noisy(), "b": noisy()}), num_workers=1)
    """
    done = run_script(tmp_path, program, check=False)
    runs = list(map(json.loads, done.stdout.splitlines()))
    assert runs[:3] == [by_hand(draws())] * 3, done.stderr
    assert [len(set(np.ravel(run))) for run in runs[3:]] == [3 * ROWS] * 5
    assert "mix would give the same in every pass" in done.stderr
