"""Trains a NumPy classifier twice: unbroken, and stopped mid-epoch then resumed in a new process.

Both end with the same weights, bit for bit. Give the folder of Fashion-MNIST's IDX files to
train on that instead of scikit-learn's digits.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import feedline as fl

EPOCHS = 5
Weights = dict[str, NDArray[np.float32]]


def load_data(folder: Path | None) -> list[Any]:
    if folder is None:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
    else:
        try:
            files = fl.read(folder / "train-*-ubyte*")
        except FileNotFoundError as error:
            sys.exit(f"{error}. Give the Fashion-MNIST folder")
        whole = fl.Loader(files, len(files)).peek()
        images, labels = whole["image"].reshape(len(files), -1), whole["label"]
    images = images.astype(np.float32)
    return fl.arrays(image=images / images.max(), label=labels).random_split([0.9, 0.1])


def first_weights(inputs: int) -> Weights:
    rng = np.random.default_rng(0)
    shapes = {"hidden": (inputs, 128), "output": (128, 10)}
    return {
        name: rng.standard_normal(shape, np.float32) * (2 / shape[0]) ** 0.5
        for name, shape in shapes.items()
    }


def forward(weights: Weights, images: NDArray[np.float32]) -> tuple[Any, Any]:
    hidden = np.maximum(images @ weights["hidden"], 0)
    return hidden, hidden @ weights["output"]


def learn(weights: Weights, batch: dict[str, Any]) -> None:
    hidden, scores = forward(weights, batch["image"])
    error = np.exp(scores - scores.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(error)), batch["label"]] -= 1
    error *= 0.1 / 32
    weights["hidden"] -= batch["image"].T @ (error @ weights["output"].T * (hidden > 0))
    weights["output"] -= hidden.T @ error


def train(weights: Weights, loader: fl.Loader) -> None:
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            learn(weights, batch)


def accuracy(weights: Weights, data: Any) -> float:
    right = sum(
        (forward(weights, batch["image"])[1].argmax(axis=1) == batch["label"]).sum()
        for batch in fl.Loader(data, 512)
    )
    return float(right / len(data))


def make_loader(data: Any, **how: Any) -> fl.Loader:
    return fl.Loader(data, 32, shuffle=True, progress=True, **how)


def resume(data: Any, checkpoint: Path) -> None:
    weights = dict(np.load(checkpoint / "weights.npz"))
    with make_loader(data, workers=2, executor="process") as loader:
        loader.load_state_dict(json.loads((checkpoint / "loader.json").read_text()))
        train(weights, loader)
    np.savez(checkpoint / "weights.npz", **weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--resume", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    data, held_out = load_data(arguments.folder)
    if arguments.resume:
        resume(data, arguments.resume)
        return

    print("1. An unbroken run, with default settings", flush=True)
    unbroken = first_weights(len(data[0]["image"]))
    with make_loader(data) as loader:
        train(unbroken, loader)

    print("2. The same run without workers, stopped in the middle of its third epoch", flush=True)
    weights = first_weights(len(data[0]["image"]))
    loader = make_loader(data, workers=0)
    for batch in loader.steps(len(loader) * 5 // 2):
        learn(weights, batch)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder)
        np.savez(checkpoint / "weights.npz", **weights)
        (checkpoint / "loader.json").write_text(json.dumps(loader.state_dict()))
        print(f"   Saved {loader.state_dict()}")
        print("3. Resumed in a new process, with 2 worker processes", flush=True)
        subprocess.run([sys.executable, *sys.argv, "--resume", folder], check=True)
        resumed = dict(np.load(checkpoint / "weights.npz"))

    print(f"Accuracy on held-out images: {accuracy(resumed, held_out):.1%}")
    if not all(np.array_equal(unbroken[name], resumed[name]) for name in unbroken):
        sys.exit("The resumed run's weights DIFFER from the unbroken run's")
    print("The resumed run's weights equal the unbroken run's, bit for bit")


if __name__ == "__main__":
    main()
