"""States of the stand-in that users' checkpoints hold. The fixture is never rewritten."""

import gzip
import json
from pathlib import Path

import pytest
import torch

from feedline.compat.torch import DataLoader

FIXTURE = Path(__file__).parent.parent / "fixtures/dataloader-format-1.json.gz"


class Noisy:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index * 1000 + int(torch.randint(1000, ()))


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(20).tolist())


LOADERS = {
    "indexable": lambda: DataLoader(torch.utils.data.Subset(Noisy(), range(5, 25)), 4, True),
    "iterable": lambda: DataLoader(Shuffled(), 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_of_format_1_goes_on_with_the_same_batches(name):
    case, loader = json.loads(gzip.decompress(FIXTURE.read_bytes()))[name], LOADERS[name]()
    loader.load_state_dict(case["state"])
    assert [batch.tolist() for _ in range(2) for batch in loader] == case["batches"]
