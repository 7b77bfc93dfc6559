"""Trains a classifier of scikit-learn's digits with Lightning.

Stop it and start it again: it goes on from its last checkpoint, at the very next batch.
"""

import argparse
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits

import feedline as fl


class Classifier(lightning.LightningModule):
    """One hidden layer."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
        )

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layers(batch["image"]), batch["label"])

    def validation_step(self, batch):
        is_right = self.layers(batch["image"]).argmax(1) == batch["label"]
        self.log("accuracy", is_right.float().mean(), batch_size=len(is_right), sync_dist=True)

    def on_validation_end(self):
        self.print(f"epoch {self.current_epoch}: {self.trainer.callback_metrics['accuracy']:.1%}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("build/lightning"))
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    digits = fl.arrays(image=(images / 16).astype(np.float32), label=labels)
    train, held_out = digits.random_split([1600, 197])
    loader = fl.Loader(train, 32, shuffle=True, shard="auto", framework="torch")
    validation = fl.Loader(held_out, 256, shard=(0, 1), framework="torch")  # whole, on each rank

    lightning.seed_everything(0)
    saver = ModelCheckpoint(
        args.folder, "latest", every_n_train_steps=20, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        devices=args.devices,
        max_epochs=args.epochs,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    latest = args.folder / "latest.ckpt"
    trainer.fit(Classifier(), loader, validation, ckpt_path=latest if latest.exists() else None)


if __name__ == "__main__":
    main()
