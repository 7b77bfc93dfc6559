"""Runs the Keras example's `main`, then its `train`: unbroken, and stopped twice in epoch two."""

import contextlib
import json
import os
import runpy
import sys
from pathlib import Path

import keras
import numpy as np

import feedline as fl

FOLDER, RANK = Path(sys.argv.pop()), int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_keras.py"))


class Stop(Exception):
    """Ends a run as a crash would."""


def run(name, steps=None):
    """The labels in each step as the model itself saw them, and the last weights."""
    keras.utils.set_random_seed(0)
    model, seen = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), []
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    train_step = model.train_step

    def noting(*arguments):
        if len(seen) == steps:
            raise Stop
        seen.append(arguments[-1][1].tolist())
        return train_step(*arguments)

    model.train_step = noting
    labels = np.arange(16, dtype=np.float32)
    rows = fl.arrays(image=labels[:, None] / 16, label=labels)
    loader = fl.Loader(rows, 4 // RANKS, shuffle=True, shard="auto")
    with contextlib.suppress(Stop):
        example["train"](model, loader, 3, FOLDER / name, every=1)
    if RANKS > 1:
        sys.modules["torch"].distributed.barrier()  # Rank 0 may still be saving.
    return seen, None if steps else [weights.tolist() for weights in model.get_weights()]


sys.argv += ["--epochs", "2", "--folder", str(FOLDER)]
example["main"]()
runs = [run("whole"), run("stopped", 5), run("stopped", 2), run("stopped")]
(FOLDER / f"{RANK}.json").write_text(json.dumps(runs))
