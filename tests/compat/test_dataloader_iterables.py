"""The stand-in resumes an IterableDataset at every point."""

import io
import itertools
import random
import tarfile
import time

import pytest
import torch
from compat.iterable_kinds import KINDS, Rounds, Shuffled, column, hugging_face_rows
from support import flat, lists, through_json
from torch.utils import data as torch_data

import feedline as fl
from feedline.compat.torch import DataLoader

EPOCHS = 3


def run(loader):
    """All batches, and at each point the state and how many batches and epochs came before."""
    torch.manual_seed(0), random.seed(0)
    batches, points = [], []
    for epoch in range(EPOCHS):
        points.append((through_json(loader.state_dict()), len(batches), epoch))
        iterator = iter(loader)
        points.append((through_json(loader.state_dict()), len(batches), epoch))
        for batch in iterator:
            batches.append(batch.tolist())
            points.append((through_json(loader.state_dict()), len(batches), epoch))
    return batches, points


def assert_resumes_everywhere(loader, make_resumed):
    batches, points = run(loader)
    for state, done, epoch in points:
        torch.manual_seed(done + 1), random.seed(done + 1)
        resumed = make_resumed()
        resumed.load_state_dict(state)
        assert through_json(resumed.state_dict()) == state
        rest = [batch for _ in range(epoch, EPOCHS) for batch in lists(resumed)]
        assert rest[: len(batches) - done] == batches[done:], f"epoch {epoch}, {done} batches"
    return batches


@pytest.mark.parametrize(("size", "drop_last"), [(2, False), (4, False), (4, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_without_workers_it_gives_pytorchs_batches_and_resumes_everywhere(kind, size, drop_last):
    def make(loader=DataLoader):
        return loader(kind(), size, drop_last=drop_last)

    batches = assert_resumes_everywhere(make(), make)
    torch.manual_seed(0), random.seed(0)
    theirs = make(torch_data.DataLoader)
    assert batches == [batch for _ in range(EPOCHS) for batch in lists(theirs)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_loader_that_has_run_goes_back_to_any_earlier_state(kind):
    loader = DataLoader(kind(), 2)
    assert_resumes_everywhere(loader, lambda: loader)


@pytest.mark.parametrize(("kind", "workers"), [(Rounds, 2), (Shuffled, 1)])
def test_with_persistent_workers_it_resumes_everywhere(kind, workers):
    loader = DataLoader(kind(), 2, num_workers=workers, persistent_workers=True)
    batches = assert_resumes_everywhere(loader, lambda: loader)
    assert len(batches) == 3 * workers * EPOCHS
    loader.close()


@pytest.mark.parametrize("buffer", [0, 10])
def test_a_hugging_face_iterable_resumes_everywhere(buffer, tmp_path, monkeypatch):
    def make():
        return DataLoader(hugging_face_rows(buffer, tmp_path, monkeypatch), 8, collate_fn=column)

    batches = assert_resumes_everywhere(make(), make)
    assert sorted(itertools.chain(*batches)) == sorted([*range(24)] * EPOCHS)


def number_after_a_stall(sample):
    number = int(sample["cls"])
    time.sleep(0.15 * (number % 23 == 5))
    return number


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # WebDataset leaves its files open.
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda data: DataLoader(data, 4, num_workers=2), id="stand-in"),
        pytest.param(lambda data: fl.Loader(data, 4), id="loader"),
    ],
)
def test_webdataset_loses_no_record_that_stalls_and_resumes(make, tmp_path):
    import webdataset

    paths = [str(tmp_path / f"{shard}.tar") for shard in range(3)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for number in range(20 * shard, 20 * shard + 20):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = 2
                archive.addfile(member, io.BytesIO(b"%02d" % number))
    loader = make(webdataset.WebDataset(paths, shardshuffle=False).map(number_after_a_stall))
    batches, states = zip(*((b.tolist(), through_json(loader.state_dict())) for b in loader))
    assert sorted(itertools.chain(*batches)) == list(range(60))
    loader.load_state_dict(states[6])
    assert flat(loader) == list(itertools.chain(*batches[7:]))
    loader.close()
