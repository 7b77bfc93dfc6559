"""Trains each kind of loader on two ranks: unbroken, then stopped twice within the second epoch."""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import torch

import feedline as fl
from feedline.compat.torch import DataLoader

FOLDER = Path(sys.argv[1])
OPTIONS = {"shuffle": True, "shard": "auto", "framework": "torch"}


def read_part(part):
    return np.arange(4.0) + 4 * part


LOADERS = {
    "indexable": lambda: fl.Loader(np.arange(16.0), 2, **OPTIONS),
    "parts": lambda: fl.Loader(fl.stream(read_part, 4, epoch_size=16, window=4), 2, **OPTIONS),
    "stand-in": lambda: DataLoader(np.arange(16.0), 2, shuffle=True),
}


class Recorder(lightning.LightningModule):
    """A model that notes the batches it is given."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.tolist()))
        return (self.weight - batch[0]) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def fit(loader, steps, checkpoint=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER, "{step}", every_n_train_steps=steps, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        max_steps=steps,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := Recorder(), loader, ckpt_path=checkpoint)
    return model.seen, model.weight.item()


def main():
    # All are built before the first `fit`, which is what starts the ranks.
    loaders = {kind: [make() for _ in range(4)] for kind, make in LOADERS.items()}
    unsharded, results = fl.Loader(np.arange(16.0), 2, framework="torch"), {}
    for kind, (whole, first, second, third) in loaders.items():
        results[kind] = [
            fit(whole, 12),
            fit(first, 5),
            fit(second, 7, FOLDER / "step=5.ckpt"),
            fit(third, 12, FOLDER / "step=7.ckpt"),
        ]
    try:
        fit(unsharded, 1)
    except ValueError as error:
        results["refusal"] = str(error)
    (FOLDER / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()


main()
