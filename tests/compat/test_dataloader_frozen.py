"""States of the stand-in that users' checkpoints hold. The fixtures are never rewritten."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from compat.iterable_kinds import LoadsLate, Rounds

from feedline.compat.torch import DataLoader

FIXTURE = Path(__file__).parent.parent / "fixtures/dataloader-format-1.json.gz"
SET_UP_FIXTURE = Path(__file__).parent.parent / "fixtures/dataloader-set-up-format-1.json.gz"


class Noisy:
    """Each sample holds its index and a random draw."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index * 1000 + int(torch.randint(1000, ()))


class Shuffled(torch.utils.data.IterableDataset):
    """Its order comes from the global generator."""

    def __iter__(self):
        return iter(torch.randperm(20).tolist())


class Drawing:
    """Each sample holds its index and a draw from each global generator."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        draws = random.randrange(999), np.random.randint(999), int(torch.randint(999, ()))
        return torch.tensor([index, *draws])


def seed(worker):
    random.seed(worker), np.random.seed(worker), torch.manual_seed(worker)


LOADERS = {
    "indexable": lambda: DataLoader(torch.utils.data.Subset(Noisy(), range(5, 25)), 4, True),
    "iterable": lambda: DataLoader(Shuffled(), 4),
    "own state": lambda: DataLoader(Rounds(), 2),
    "loads late": lambda: DataLoader(LoadsLate(), 4),
    "worker_init_fn": lambda: DataLoader(Drawing(), 4, True, num_workers=1, worker_init_fn=seed),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_of_format_1_goes_on_with_the_same_batches(name):
    old, more = (json.loads(gzip.decompress(f.read_bytes())) for f in (FIXTURE, SET_UP_FIXTURE))
    case, loader = (old | more)[name], LOADERS[name]()
    loader.load_state_dict(case["state"])
    assert [batch.tolist() for _ in range(2) for batch in loader] == case["batches"]
    loader.close()
