"""The stand-in as a subclass of PyTorch's loader, and what it makes ahead of the loop."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from compat.iterable_kinds import Rounds
from support import Function, eventually, flat, lists
from torch.utils import data

from feedline.compat.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Endless:
    """A batch sampler that starts again whenever it ends."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("unlocks", [False, True])
def test_a_subclass_may_repeat_its_batch_sampler_for_ever(unlocks, workers):
    def epochs(base, **options):
        class Repeating(base):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                if unlocks:
                    self._DataLoader__initialized = False
                    self.batch_sampler = Endless(self.batch_sampler)
                else:
                    object.__setattr__(self, "batch_sampler", Endless(self.batch_sampler))
                self.batches = super().__iter__()

            def __len__(self):
                return len(self.batch_sampler.sampler)

            def __iter__(self):
                return (next(self.batches) for _ in range(len(self)))

        loader = Repeating(range(7), 2, True, generator=torch.Generator().manual_seed(1), **options)
        return [lists(loader) for _ in range(3)]

    assert epochs(DataLoader, num_workers=workers) == epochs(data.DataLoader)


def test_a_running_loader_pickles_and_copies():
    batches = iter(loader := DataLoader(range(6), 2))
    next(batches)
    for twin in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        assert type(twin) is DataLoader and flat(twin) == list(range(6))
    assert flat(batches) == [2, 3, 4, 5]


def test_a_loader_dropped_within_an_epoch_is_freed_at_once():
    loader = DataLoader(Rounds(), 2)
    gc.disable()
    try:
        next(iter(loader))
        reference = weakref.ref(loader)
        del loader
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(7), 2, shuffle=True),
        lambda: DataLoader(Rounds(), 2),
        lambda: DataLoader(Rounds(), 4, num_workers=2),
    ],
)
def test_a_trainer_that_reads_ahead_can_save_the_state_before_the_latest_batch(make):
    loader, resumed = make(), make()
    steps = [(batch.tolist(), loader._state_before_latest()) for batch in loader]
    for number in reversed(range(len(steps))):
        resumed = resumed if resumed.num_workers else make()
        resumed.load_state_dict(steps[number][1])
        assert lists(resumed) == [batch for batch, _ in steps[number:]]


class Tensors(data.IterableDataset):
    """Sixty tensors."""

    def __iter__(self):
        return map(torch.tensor, range(60))


DATASETS = pytest.mark.parametrize("dataset", [Function(60, torch.tensor), Tensors()])


@DATASETS
def test_batches_made_ahead_do_not_inherit_inference_mode(dataset):
    batches = iter(DataLoader(dataset, 2, num_workers=1))
    for _ in range(15):
        with torch.inference_mode():
            next(batches)
        assert not next(batches).is_inference()


@pytest.fixture
def pins(monkeypatch):
    """Pretends that there is a second GPU, and notes each pinned batch's thread and device."""
    noted, local = [], threading.local()

    def pin(tensor, *arguments):
        noted.append((threading.current_thread(), getattr(local, "device", 0)))
        return -tensor

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda n: setattr(local, "device", n))
    return noted


@DATASETS
def test_with_workers_batches_are_pinned_ahead_on_another_thread(dataset, pins):
    seen, was_ahead = [], False
    for count, batch in enumerate(DataLoader(dataset, 2, num_workers=1, pin_memory=True), 1):
        seen += batch.tolist()
        if not was_ahead:
            threading.Event().wait(0.05)  # The training step.
            was_ahead = len(pins) > count
    assert seen == [-n for n in range(60)] and was_ahead and len(pins) == 30
    [(thread, device)] = set(pins)
    assert thread is not threading.current_thread() and device == 1
    eventually(lambda: not thread.is_alive())


def test_without_workers_the_loop_pins_and_for_mps_nothing_does(pins, monkeypatch):
    assert flat(DataLoader(range(3), pin_memory=True)) == [0, -1, -2]
    assert {thread for thread, _ in pins} == {threading.current_thread()}
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert flat(DataLoader(range(3), pin_memory=True)) == [0, 1, 2]
