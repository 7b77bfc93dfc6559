"""One rank of a torchrun job: trains from a checkpoint if there is one, then validates."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import feedline as fl

GLOBAL_BATCH = 8


def dataset():
    def packed(base, count):
        docs = fl.source(range(count)).map(lambda i: [base + i % 20] * (1 + i % 5))
        return docs.filter(lambda doc: doc[0] % 7).pack(6, eos=1)

    rows = fl.mix({"a": packed(2, 60), "b": packed(30, 25)}, {"a": 3, "b": 1}, epoch_size=48)
    return rows.random_map(lambda row, rng: {**row, "noise": rng.random()})


def train(folder, steps):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Embedding(50, 4), torch.nn.Flatten(), torch.nn.Linear(24, 1))
    ranks = dist.get_world_size()
    loader = fl.Loader(
        dataset(), GLOBAL_BATCH // ranks, shuffle=True, shard="auto", framework="torch"
    )
    if (folder / "checkpoint").exists():
        checkpoint = torch.load(folder / "checkpoint")
        net.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["data"])
    model = torch.nn.parallel.DistributedDataParallel(net.double())
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.05), []
    for batch in loader.steps(steps):
        optimizer.zero_grad()
        ((model(batch["tokens"])[:, 0] - batch["noise"]) ** 2).mean().backward()
        optimizer.step()
        rows = list(zip(batch["tokens"].tolist(), batch["noise"].tolist()))
        dist.all_gather_object(gathered := [None] * ranks, rows)
        seen.append(sorted(row for each in gathered for row in each))
    if dist.get_rank() == 0:
        torch.save({"model": net.state_dict(), "data": loader.state_dict()}, folder / "checkpoint")
    return seen


def validate(data):
    totals = torch.zeros(2, dtype=torch.float64)
    for values, valid in fl.Loader(data, 2, shard="auto", valid="valid", framework="torch"):
        totals += torch.stack([(values[valid] ** 2).sum(), valid.sum()])
        dist.barrier()
    dist.all_reduce(totals)
    return totals.tolist()


def tensor_parallel():
    """Neighbouring ranks share a model, so they must load the same rows."""
    ranks = dist.get_world_size()
    groups = [dist.new_group(list(range(side, ranks, 2))) for side in range(min(ranks, 2))]
    batch = fl.Loader(np.arange(8), 2, shard=groups[dist.get_rank() % 2]).peek().tolist()
    dist.all_gather_object(gathered := [None] * ranks, batch)
    return gathered


def refused_on_any_rank(data, **options):
    try:
        next(iter(fl.Loader(data, 1, shard="auto", shuffle=True, **options)))
        error = ""
    except ValueError as refusal:
        error = str(refusal)
    errors = [None] * dist.get_world_size()
    dist.all_gather_object(errors, error)
    return "other data or another seed" in "".join(errors)


def own_share():
    return range(dist.get_rank(), 64, dist.get_world_size())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    parts = fl.stream(lambda part: part, [range(10), range(10, 20), range(20, 23)])
    try:
        unsharded = len(list(fl.Loader(np.arange(8), 1)))
    except ValueError as refusal:
        unsharded = str(refusal)
    result = {
        "steps": train(folder, int(sys.argv[2])),
        "metrics": [validate(data) for data in (np.arange(21), np.arange(3), parts)],
        "tensor parallel": tensor_parallel(),
        "unsharded": unsharded,
        "differs": [
            refused_on_any_rank(fl.stream(own_share)),
            refused_on_any_rank(list(own_share())),
            refused_on_any_rank(np.arange(64), seed=dist.get_rank()),
            refused_on_any_rank(fl.stream(lambda: range(64))),
            refused_on_any_rank(fl.stream(lambda n: range(n, n + 9), 8, epoch_size=16)),
        ],
    }
    if dist.get_rank() == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.destroy_process_group()
