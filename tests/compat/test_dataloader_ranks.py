"""The stand-in on several ranks: who splits its data, and what it refuses."""

import json
import os

import accelerate
import datasets
import pytest
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from support import launch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

from feedline.compat.torch import DataLoader

pytestmark = pytest.mark.heavy
ROWS = list(range(8))


def test_fabric_and_accelerate_give_each_sample_once_and_a_new_order(tmp_path):
    launch("torchrun", "stand_in_ranks.py", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("fabric plain", "fabric split", "accelerate plain", "accelerate split"):
        one, other = (seen[name]["epochs"] for seen in ranks)
        assert [sorted(a + b) for a, b in zip(one, other)] == [list(range(24))] * 2, name
        assert len(one[0]) == 12 and one[0] != one[1], name
        assert ranks[0][name]["ours"] == (name != "accelerate plain")
    assert any("split already" in seen.get("refusal", "") for seen in ranks)
    for seen in ranks:
        assert seen["resumed"] == seen["rest"] and list(map(len, seen["rest"])) == [9, 12]
        assert list(map(sorted, seen["gathered"])) == [list(range(n)) for n in (7, 11, 12)]


class Everything(data.IterableDataset):
    """Every rank reads all of it."""

    def __iter__(self):
        return iter(ROWS)


class AsksItself(data.IterableDataset):
    """It finds its rank as it begins."""

    def __iter__(self):
        return iter(ROWS[self.first() :: 2])

    def first(self):
        return int(os.environ["RANK"])


class Told(Everything):
    """It is given the number of ranks."""

    def __init__(self, world_size):
        self.world_size = world_size


def hugging_face():
    return datasets.Dataset.from_dict({"n": ROWS}).to_iterable_dataset(2)


def shards(*stages):
    return webdataset.DataPipeline(webdataset.SimpleShardList(["a", "b"]), *stages)


def weighted():
    return data.WeightedRandomSampler(torch.ones(8), 8)


WHOLE = {
    "shuffled": lambda: DataLoader(ROWS, shuffle=True),
    "weighted": lambda: DataLoader(ROWS, sampler=weighted()),
    "list": lambda: DataLoader(ROWS, None, sampler=ROWS),
    "batches": lambda: DataLoader(ROWS, batch_sampler=[ROWS[:4], ROWS[4:]]),
    "no length": lambda: DataLoader(ROWS, sampler=iter(ROWS)),
    "one replica": lambda: DataLoader(ROWS, sampler=data.DistributedSampler(ROWS, 1, 0)),
    "iterable": lambda: DataLoader(Everything()),
    "splits unseen": lambda: DataLoader(AsksItself()),
    "half of the rows": lambda: DataLoader(ROWS, sampler=ROWS[:4]),
    "told of one rank": lambda: DataLoader(Told(1)),
    "Hugging Face": lambda: DataLoader(hugging_face()),
    "WebDataset": lambda: DataLoader(shards()),
    "DataPipe": lambda: DataLoader(IterableWrapper(ROWS)),
}
SPLIT = {
    "distributed": lambda: DataLoader(ROWS, sampler=data.DistributedSampler(ROWS, 2, 1)),
    "wrapper": lambda: DataLoader(ROWS, sampler=DistributedSamplerWrapper(weighted(), 2, 1)),
    "subset": lambda: DataLoader(data.Subset(ROWS, ROWS[1::2])),
    "says so": lambda: DataLoader(AsksItself(), shard=(0, 1)),
    "told": lambda: DataLoader(data.ChainDataset([Told(2)])),
    "Hugging Face": lambda: DataLoader(split_dataset_by_node(hugging_face(), 1, 2)),
    "WebDataset": lambda: DataLoader(shards(webdataset.split_by_node)),
    "DataPipe": lambda: DataLoader(IterableWrapper(ROWS).sharding_filter()),
}


def on_rank_1(loader, monkeypatch):
    monkeypatch.setenv("RANK", "1")  # Only now, as a trainer starts its ranks late.
    monkeypatch.setenv("WORLD_SIZE", "2")
    return loader


@pytest.mark.parametrize("kind", WHOLE)
def test_data_that_shows_no_split_is_refused_on_several_ranks(kind, monkeypatch):
    loader = on_rank_1(WHOLE[kind](), monkeypatch)
    with pytest.raises(ValueError, match=r"one of 2 ranks.*shard=\(0, 1\)"):
        next(iter(loader))
    loader.shard = 0, 1
    assert list(loader)


@pytest.mark.parametrize("kind", SPLIT)
def test_data_that_is_split_by_rank_is_loaded(kind, monkeypatch):
    assert list(on_rank_1(SPLIT[kind](), monkeypatch))


@pytest.mark.parametrize("name", ["num_processes", "max_rank"])
def test_an_attribute_that_only_sounds_like_a_rank_is_no_sign(name, monkeypatch):
    dataset = data.TensorDataset(torch.arange(8))
    setattr(dataset, name, 2)
    with pytest.raises(ValueError, match="DistributedSampler"):
        list(on_rank_1(DataLoader(dataset), monkeypatch))


@pytest.mark.parametrize("make", [*SPLIT.values(), *list(WHOLE.values())[2:]])
def test_accelerate_may_split_only_what_is_known_to_be_whole(make, monkeypatch):
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(ValueError, match="split already.*feedline.integrations.accelerate.prepare"):
        accelerator.prepare(on_rank_1(make(), monkeypatch))
