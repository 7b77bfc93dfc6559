"""Datasets and streams follow the epoch when a wrapper or another loader reads them."""

import copy
import io
import json
import pickle
import warnings

import numpy as np
import PIL.Image
import pytest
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


def assert_moves_on_and_resumes(loader, resumed, expected):
    assert flat(loader) == expected[0]
    between, batches = through_json(loader.state_dict()), iter(loader)
    head = next(batches).tolist()
    within = through_json(loader.state_dict())
    assert head + flat(batches) == expected[1]
    for state, done in (within, len(head)), (between, 0):
        resumed.load_state_dict(state)
        assert [flat(resumed), flat(resumed)] == [expected[1][done:], expected[2]]
    loader.close(), resumed.close()


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", [draws, crops, mixed])
def test_wrapped_data_moves_on_each_epoch_and_resumes(make, wrapper, kind):
    loaders = [LOADERS[kind](WRAPPERS[wrapper](make())) for _ in range(2)]
    assert_moves_on_and_resumes(*loaders, by_hand(make()))


@on_each_executor
def test_wrapped_data_moves_on_in_a_loaders_workers(how):
    loader = fl.Loader(WRAPPERS["closure"](draws()), 4, **how)
    assert_moves_on_and_resumes(loader, loader, by_hand(draws()))


@pytest.mark.parametrize(("wrapper", "persistent"), [("nested", True), ("iterable", False)])
def test_wrapped_data_moves_on_in_the_stand_ins_workers(wrapper, persistent):
    loader = DataLoader(WRAPPERS[wrapper](draws()), 4, num_workers=1, persistent_workers=persistent)
    assert_moves_on_and_resumes(loader, loader, by_hand(draws()))


@pytest.mark.parametrize("inner", [DataLoader, torch_data.DataLoader])
@pytest.mark.parametrize("is_fresh", [False, True])
def test_data_moves_on_in_a_loader_that_a_stream_reads(inner, is_fresh):
    def make():
        kept = inner(draws(), None)
        return fl.Loader(fl.stream(lambda: inner(draws(), None) if is_fresh else kept), 4)

    assert_moves_on_and_resumes(make(), make(), by_hand(draws()))


def test_a_loader_that_a_stream_makes_for_each_pass_moves_on():
    loader = fl.Loader(fl.stream(lambda: fl.Loader(draws(), 1)), 4, collate=np.concatenate)
    direct = fl.Loader(draws(), 4)
    assert [flat(loader) for _ in range(3)] == [flat(direct) for _ in range(3)]


def test_the_stand_in_goes_to_a_later_epoch_that_the_data_or_the_sampler_was_given():
    data, expected = draws(), by_hand(draws())
    data.set_epoch(2)
    assert flat(DataLoader(nested(data), 4)) == expected[2]
    sampler = torch_data.DistributedSampler(range(ROWS), 1, 0, shuffle=False)
    sampler.set_epoch(1)
    assert flat(DataLoader(draws(), 4, sampler=sampler)) == expected[1]


@pytest.mark.parametrize("wrapper", ["subset", "nested", "closure", "iterable"])
@pytest.mark.parametrize("make", [draws, crops, mixed])
def test_pytorchs_loader_warns_once_of_a_second_pass_and_follows_set_epoch(make, wrapper):
    data, expected = make(), by_hand(make())
    loader = torch_data.DataLoader(WRAPPERS[wrapper](data), 4)
    assert flat(loader) == expected[0]
    with pytest.warns(UserWarning, match="second time in epoch 0.*set_epoch") as caught:
        assert [flat(loader), flat(loader)] == [expected[0]] * 2
    assert len(caught) == 1
    for epoch in (2, 1):
        data.set_epoch(epoch)
        assert flat(loader) == expected[epoch]


@pytest.mark.parametrize("rows", [range(1, 20_000, 100), range(50_001, 50_021), range(7, 10)])
def test_a_second_pass_over_a_small_part_of_a_large_dataset_warns(rows):
    data = numbers(10**6).random_map(lambda x, rng: rng.random())
    loader = torch_data.DataLoader(torch_data.Subset(data, rows), 4, shuffle=True)
    list(loader)
    with pytest.warns(UserWarning, match="second time"):
        list(loader)


def test_looking_at_data_does_not_warn_nor_does_data_that_never_varies():
    data, fixed = draws(), torch_data.DataLoader(numbers(ROWS).map(int), 4)
    with warnings.catch_warnings(action="error"):
        assert data[0] == data[0] == next(iter(data)) and list(data) == list(data)
        assert flat(torch_data.DataLoader(data, 4)) == list(data)
        assert flat(fixed) == flat(fixed)


def test_a_sampler_that_repeats_rows_within_a_pass_does_not_warn():
    data = numbers(3000).random_map(lambda x, rng: x)
    thrice = np.random.default_rng(0).permutation(3000).repeat(3).tolist()
    with warnings.catch_warnings(action="error"):
        assert flat(torch_data.DataLoader(data, 500, sampler=thrice)) == thrice


def test_a_copy_keeps_the_epoch_and_then_has_its_own():
    data, expected = mixed(), by_hand(mixed())
    data.set_epoch(1)
    copies = copy.deepcopy(data), pickle.loads(pickle.dumps(data))
    data.set_epoch(2)
    assert [list(each) for each in (*copies, data)] == [expected[1], expected[1], expected[2]]
    with pytest.raises(ValueError, match="epoch.*-1"):
        data.set_epoch(-1)


def test_pytorchs_workers_follow_set_epoch_and_warn_once_without_it(tmp_path):
    program = """
        import json, sys
        import numpy as np, feedline as fl
        from torch.utils.data import DataLoader, Subset

        def draw(x, rng):
            return int(rng.integers(2**40))

        def run(is_told, **options):
            data = fl.arrays(np.arange(24)).random_map(draw)
            loader, epochs = DataLoader(Subset(data, range(24)), 4, **options), []
            for epoch in range(3):
                if is_told and epoch:
                    data.set_epoch(epoch)
                epochs.append([x for batch in loader for x in batch.tolist()])
            print(json.dumps(epochs))
            print("ended", file=sys.stderr, flush=True)

        if __name__ == "__main__":
            lasting = {"persistent_workers": True}
            run(True, num_workers=2)
            run(True, num_workers=2, **lasting)
            run(True, num_workers=1, multiprocessing_context="spawn", **lasting)
            run(False, num_workers=2)
            run(False, num_workers=2, **lasting)
    """
    done, expected = run_script(tmp_path, program), by_hand(draws())
    runs = list(map(json.loads, done.stdout.splitlines()))
    assert runs == [expected] * 3 + [[expected[0]] * 3] * 2
    said = [part.count("second time") for part in done.stderr.split("ended")[:5]]
    assert said == [0, 0, 0, 1, 1]
