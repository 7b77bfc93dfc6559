"""The stand-in gives the batches that version 0.2 gave, and goes on from the states it saved."""

import random
import re

import numpy as np
import pytest
import torch
from compat.iterable_kinds import KINDS, Rounds, Shuffled
from replay import checksum, recorded
from support import through_json
from torch.utils import data

import feedline as fl
from feedline import vision as V
from feedline.compat.torch import DataLoader
from feedline.integrations.accelerate import prepare

EPOCHS = 3
ROWS = list(range(14))


class Drawing:
    """Each sample holds its index and a draw from each global generator."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        draws = random.randrange(999), np.random.randint(999), int(torch.randint(999, ()))
        return torch.tensor([index, *draws])


class ByEpoch(data.IterableDataset):
    start = 0

    def set_epoch(self, epoch):
        self.start = 10 * epoch

    def __iter__(self):
        return iter(range(self.start, self.start + 10))


def generator():
    return torch.Generator().manual_seed(5)


def weighted(**options):
    return data.WeightedRandomSampler(range(1, 15), 13, **options)


def distributed(rows, **options):
    return data.DistributedSampler(rows, 2, 1, seed=4, **options)


def noisy():
    return fl.arrays(np.arange(14)).random_map(lambda n, rng: 1000 * n + rng.integers(999))


def crops():
    ramp = np.arange(240, dtype=np.uint8).reshape(12, 20)
    return V.transform([ramp] * 14, [V.RandomCrop(2), V.RandomHorizontalFlip()])


class OverStream(data.IterableDataset):
    def __init__(self):
        records = fl.stream(lambda part: range(100 * part, 100 * part + 7), 2)
        self.records = records.random_map(lambda n, rng: 1000 * n + int(rng.integers(999)))

    def __iter__(self):
        return iter(self.records)


INLINE = {
    "in order": lambda: DataLoader(Drawing(), 4),
    "shuffled": lambda: DataLoader(Drawing(), 4, True, drop_last=True),
    "own generator": lambda: DataLoader(Drawing(), 4, True, generator=generator()),
    "unbatched": lambda: DataLoader(ROWS[:5], None, True),
    "tensors": lambda: DataLoader(data.TensorDataset(torch.arange(14)), 4, True),
    "weighted": lambda: DataLoader(Drawing(), 4, sampler=weighted()),
    "weighted, own generator": lambda: DataLoader(ROWS, 4, sampler=weighted(generator=generator())),
    "with replacement": lambda: DataLoader(ROWS, 4, sampler=data.RandomSampler(ROWS, True, 11)),
    "subset sampler": lambda: DataLoader(ROWS, 3, sampler=data.SubsetRandomSampler(ROWS[4:])),
    "distributed": lambda: DataLoader(Drawing(), 2, sampler=distributed(ROWS)),
    "batch sampler": lambda: DataLoader(
        ROWS, batch_sampler=data.BatchSampler(data.RandomSampler(ROWS), 4, False)
    ),
    "list of batches": lambda: DataLoader(ROWS, batch_sampler=[[3], [1, 2], [7, 0, 9], [4]]),
    "random_map": lambda: DataLoader(noisy(), 4, True),
    "random_map, distributed": lambda: DataLoader(noisy(), 2, sampler=distributed(ROWS)),
    "random_map in a Subset": lambda: DataLoader(data.Subset(noisy(), range(2, 14)), 4, True),
    "mix": lambda: DataLoader(fl.mix({"a": ROWS, "b": range(50, 55)}, epoch_size=12), 4, True),
    "recipe": lambda: DataLoader(crops(), 4, True),
    "stream": lambda: DataLoader(OverStream(), 4),
    **{f"iterable {kind.__name__}": lambda kind=kind: DataLoader(kind(), 2) for kind in KINDS},
}
IN_WORKERS = {
    "workers": lambda: DataLoader(Drawing(), 4, True, num_workers=1),
    "persistent workers": lambda: DataLoader(
        Drawing(), 4, sampler=weighted(), num_workers=1, persistent_workers=True
    ),
    "recipe in workers": lambda: DataLoader(crops(), 4, True, num_workers=1),
    "iterable in workers": lambda: DataLoader(Shuffled(), 2, num_workers=2),
    "iterable in persistent workers": lambda: DataLoader(
        Rounds(), 2, num_workers=2, persistent_workers=True
    ),
}
PREPARED = {
    "prepared, shuffled": lambda: DataLoader(ROWS, 4, True),
    "prepared, weighted": lambda: DataLoader(ROWS, 4, sampler=weighted()),
    "prepared, distributed": lambda: DataLoader(ROWS, 2, sampler=distributed(ROWS)),
    "prepared, random_map": lambda: DataLoader(noisy(), 4, True),
    "prepared, iterable": lambda: DataLoader(ByEpoch(), 2),
}
PREPARED |= {f"{name}, seedable": PREPARED[name] for name in list(PREPARED)[:2]}
CASES = INLINE | IN_WORKERS | PREPARED


def forget_accelerator():
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def build(name, seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    if name not in PREPARED:
        return CASES[name]()
    import accelerate

    forget_accelerator()
    config = accelerate.DataLoaderConfiguration(use_seedable_sampler="seedable" in name)
    # Version 0.2 recorded these after `accelerator.prepare`, which this call has replaced.
    return prepare(accelerate.Accelerator(cpu=True, dataloader_config=config), CASES[name]())


def run(name, state=None, first_epoch=0):
    """Yields the loader, its epoch and each batch's checksum, and None as each epoch ends."""
    # A resumed program has other global generators, until the state sets them.
    loader = build(name, seed=1 if state else 0)
    if state:
        loader.load_state_dict(through_json(state))
    for epoch in range(first_epoch, EPOCHS):
        if name not in PREPARED and isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield loader, epoch, checksum(batch)
        yield loader, epoch + 1, None
    loader.close()


def record(name, folder):
    """States are saved within two epochs, after an epoch's last batch, and between epochs."""
    steps, saved = [], []
    for loader, epoch, step in run(name):
        steps.append(step)
        saved.append({"at": len(steps), "epoch": epoch, "state": through_json(loader.state_dict())})
    end = steps.index(None)
    if hasattr(loader.dataset, "__len__"):  # Such a loader knows that its epoch has ended.
        saved[end - 1] |= {"at": end + 1, "epoch": 1}
    stops = [end, end + 1] if name in IN_WORKERS else [1, end - 1, end, end + 1]
    return {"steps": steps, "saved": [saved[stop] for stop in stops]}


@pytest.fixture(autouse=True)
def no_accelerator_is_left(name):
    yield
    if name in PREPARED:
        forget_accelerator()


def on_each(names):
    cases = [pytest.param(name, marks=[pytest.mark.heavy] * (name in PREPARED)) for name in names]
    return pytest.mark.parametrize("name", cases)


# In version 0.2 Feedline's own draws ignored the seed. Only a resumed run still draws as it did.
@on_each(name for name in CASES if not re.search("random_map|recipe|stream", name))
def test_the_stand_in_begins_with_the_same_batches(name):
    assert [step for *_, step in run(name)] == recorded("stand_in")[name]["steps"]


@on_each(CASES)
def test_the_stand_in_goes_on_from_an_old_state(name):
    case = recorded("stand_in")[name]
    for saved in case["saved"]:
        rest = [step for *_, step in run(name, saved["state"], saved["epoch"])]
        assert rest == case["steps"][saved["at"] :], f"saved after {saved['at']} steps"
