"""One rank of a job that reads the stand-in under Fabric and Accelerate, and writes what it saw."""

import json
import sys
from pathlib import Path

import accelerate
import torch
from lightning.fabric import Fabric
from torch.utils.data import DistributedSampler

from feedline.compat.torch import DataLoader
from feedline.integrations.accelerate import prepare

ROWS = list(range(24))
folder = Path(sys.argv[1])
torch.manual_seed(0)


def epochs(loader, count=2):
    return [[n for batch in loader for n in batch.tolist()] for _ in range(count)]


def split():
    return DataLoader(ROWS, 3, sampler=DistributedSampler(ROWS))


fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
seen = {}
for name, make in {"plain": lambda: DataLoader(ROWS, 3, shuffle=True), "split": split}.items():
    under_fabric = fabric.setup_dataloaders(make())
    accelerator = accelerate.Accelerator(cpu=True)
    under_accelerate = (
        prepare(accelerator, make()) if make is split else accelerator.prepare(make())
    )
    for trainer, loader in {"fabric": under_fabric, "accelerate": under_accelerate}.items():
        seen[f"{trainer} {name}"] = {
            "epochs": epochs(loader),
            "ours": hasattr(getattr(loader, "_dataloader", loader), "stats"),
        }


def checkpointed():
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare(accelerator, split())
    accelerator.register_for_checkpointing(loader)
    return accelerator, loader


accelerator, loader = checkpointed()
epochs(loader, 1)
batches = iter(loader)
next(batches)
accelerator.save_state(folder / "checkpoint")
seen["rest"] = [[n for batch in batches for n in batch.tolist()], *epochs(loader, 1)]
accelerator.wait_for_everyone()
accelerator, loader = checkpointed()
accelerator.load_state(folder / "checkpoint")
seen["resumed"] = epochs(loader)
try:  # The rank that comes second finds that the first has other rows.
    accelerator.prepare(DataLoader(ROWS[fabric.global_rank :: 2], 3))
except ValueError as error:
    seen["refusal"] = str(error)
seen["gathered"] = []
for rows in range(7), range(11), range(12):
    loader = prepare(accelerator, DataLoader(rows, 3, sampler=DistributedSampler(rows)))
    seen["gathered"] += epochs(map(accelerator.gather_for_metrics, loader), 1)
(folder / f"{fabric.global_rank}.json").write_text(json.dumps(seen))
accelerator.wait_for_everyone()
torch.distributed.destroy_process_group()
