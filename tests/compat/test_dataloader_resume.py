"""The stand-in resumes exactly, whatever draws at random, and a look changes nothing."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from compat.iterable_kinds import Rounds
from interrupts import interrupted
from support import flat, lists, through_json
from torch.utils import data
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import feedline as fl
from feedline.compat.torch import DataLoader
from feedline.execute import tuning


def noisy():
    return fl.arrays(np.zeros(12)).random_map(lambda x, rng: x + rng.random())


KINDS = {
    "shuffled": lambda: DataLoader(noisy(), 2, shuffle=True),
    "tensors": lambda: DataLoader(data.TensorDataset(torch.arange(12)), 2, True, collate_fn=str),
    "iterable": lambda: DataLoader(Rounds(), 1),
}


def shown(batches):
    return [str(batch) for batch in batches]


@pytest.mark.parametrize("done", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_look_after_a_resume_is_undone_once(kind, done):
    saved, looked, untouched = (KINDS[kind]() for _ in range(3))
    list(itertools.islice(saved, done))
    for loader in looked, untouched:
        loader.load_state_dict(saved.state_dict())
    expected = [shown(untouched), shown(untouched)]
    assert str(next(iter(looked))) == expected[0][0]
    assert [shown(looked), shown(looked)] == expected
    looked.load_state_dict(saved.state_dict())
    looks = [str(next(iter(looked))) for _ in range(4)]
    assert looks[0] == looks[1] and len(set(looks)) > 1


def test_a_look_uses_up_no_epoch_of_a_mix():
    def epochs(looks):
        loader = DataLoader(fl.mix({"a": range(99), "b": range(100, 199)}, epoch_size=8), 2)
        if looks:
            next(iter(loader))
        return [flat(loader), flat(loader)]

    assert epochs(True) == epochs(False)


def test_a_loader_built_for_each_epoch_of_a_mix_must_be_told_the_epoch():
    mixed = fl.mix({"a": range(99), "b": range(100, 199)}, epoch_size=8)
    first = flat(DataLoader(mixed, 2))
    with pytest.raises(ValueError, match="would repeat its rows.*set_epoch"):
        flat(DataLoader(mixed, 2))
    mixed.set_epoch(1)
    assert not set(first) & set(flat(DataLoader(mixed, 2)))


def test_each_turn_of_a_row_epoch_and_rank_has_its_own_draws(monkeypatch):
    def draws(rank):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        torch.manual_seed(0)
        loaders = (DataLoader(noisy(), 3, sampler=[5] * 6, shard=(0, 1)) for _ in range(2))
        return [x for loader in loaders for x in flat(loader)]

    assert len({*draws(0), *draws(1)}) == 24 and draws(0) == draws(0)


def test_workers_give_a_feedline_dataset_the_same_draws():
    def epochs(**options):
        torch.manual_seed(0)
        loader = DataLoader(noisy(), 5, sampler=[1, 1, 2] * 4, **options)
        return [flat(loader), flat(loader), loader.close()]

    assert epochs() == epochs(num_workers=1)


class Augmented(data.IterableDataset):
    """It shuffles as it opens and draws for each record. Its state is only its position."""

    at = 0

    def __iter__(self):
        order = random.sample(range(8), 8)
        while self.at < 8:
            self.at += 1
            yield 1000 * order[self.at - 1] + int(torch.randint(999, ()))
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class KeepsTheGenerator(Augmented):
    def state_dict(self):
        return {"at": self.at, "generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.at = state["at"]
        torch.set_rng_state(state["generator"])


@pytest.mark.parametrize(
    ("kind", "workers"), [(Augmented, 0), (KeepsTheGenerator, 0), (Augmented, 1)]
)
def test_an_iterable_with_a_state_of_its_own_resumes_with_the_same_draws(kind, workers):
    loader = DataLoader(kind(), 2, num_workers=workers)
    batches, states = zip(*((batch.tolist(), loader.state_dict()) for batch in loader))
    for done, state in enumerate(states, 1):
        loader.load_state_dict(state)
        assert lists(loader) == list(batches[done:])
    loader.close()


def test_an_iterable_that_begins_with_another_record_is_refused():
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().random(9))

    loader = DataLoader(Unseeded(), 2)
    list(itertools.islice(loader, 2))
    loader.load_state_dict(loader.state_dict())
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="began with another record"):
            next(batches)


@pytest.mark.parametrize("first_epoch", [5, 2])
def test_a_sampler_that_counts_its_keys_resumes_in_every_epoch(first_epoch):
    def make():
        return DataLoader(range(20), 4, sampler=StatefulDistributedSampler(range(20), 1, 0))

    loader = make()
    list(itertools.islice(loader, first_epoch))
    loader.sampler.set_epoch(1)
    batches, states = zip(*((b.tolist(), through_json(loader.state_dict())) for b in loader))
    for done, state in enumerate(states, 1):
        (resumed := make()).load_state_dict(state)
        assert lists(resumed) == list(batches[done:] or batches)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("make", [*KINDS.values(), lambda: DataLoader(KeepsTheGenerator(), 2)])
def test_torch_distributed_checkpoint_saves_and_loads_it(make, tmp_path):
    running, resumed = make(), make()
    list(itertools.islice(batches := iter(running), 2))
    dcp.save({"loader": running}, checkpoint_id=tmp_path, no_dist=True)
    expected = shown(batches)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path, no_dist=True)
    assert shown(resumed) == expected


class ByWorker(data.IterableDataset):
    offset = 0

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(self.offset + worker.id, self.offset + 9, worker.num_workers))


def shift(worker):
    data.get_worker_info().dataset.offset = 100


def test_without_worker_processes_no_record_is_lost(monkeypatch):
    monkeypatch.setattr(tuning, "os", type("Windows", (), {**vars(tuning.os), "name": "nt"}))
    loader = DataLoader(ByWorker(), 2, num_workers=2, worker_init_fn=shift)
    for _ in range(2):
        assert [(x, data.get_worker_info()) for batch in loader for x in batch.tolist()] == [
            (n, None) for n in range(100, 109)
        ]
    assert flat(DataLoader(range(5), 2, num_workers=2)) == list(range(5))
    assert data.get_worker_info() is None


def test_pinning_needs_no_recent_pytorch(monkeypatch):
    loader = DataLoader(range(4), 2, pin_memory=True)
    monkeypatch.delattr(torch, "accelerator")
    assert flat(loader) == [0, 1, 2, 3]


def test_a_state_is_refused_on_rows_in_another_order_unless_the_user_vouches():
    def loader(rows):
        return DataLoader(data.TensorDataset(rows), 2)

    rows = torch.arange(12)
    saved, resorted, corrected = loader(rows), loader(rows.flip(0)), loader(rows * 2)
    list(itertools.islice(saved, 2))
    resorted.load_state_dict(state := saved.state_dict())
    with pytest.raises(ValueError, match="data has changed.*changed=True"):
        next(iter(resorted))
    corrected.load_state_dict(state, changed=True)
    assert torch.cat([x for (x,) in corrected]).equal(rows[4:] * 2)


def test_a_pass_that_went_on_after_an_error_is_no_look():
    loader = DataLoader([1, 0, 2, 3], None, collate_fn=lambda n: 6 // n)
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(loader.state_dict())
    batches = iter(loader)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches) == 3
    del batches
    assert next(iter(loader)) == 6


def test_an_empty_epoch_draws_as_much_as_in_pytorch():
    after = []
    for kind in data.DataLoader, DataLoader:
        torch.manual_seed(0)
        assert not list(kind(range(3), 4, shuffle=True, drop_last=True))
        after.append(torch.rand(()).item())
    assert after[0] == after[1]


def test_after_ctrl_c_at_any_place_the_stand_in_goes_on_from_its_state():
    def new_loader():
        return DataLoader(range(40), 4)

    for landing in itertools.count(1):
        batches = iter(loader := new_loader())
        next(batches)
        place = interrupted(batches.__next__, landing)
        (resumed := new_loader()).load_state_dict(state := loader.state_dict())
        expected = lists(new_loader())
        assert state["given"] in (1, 2), place
        assert lists(resumed) == expected[state["given"] :], place
        assert lists(loader) == expected, place
        if place is None:
            break
    assert landing > 1
