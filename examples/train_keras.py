"""Trains a classifier of scikit-learn's digits with Keras 3.

Stop it and start it again: it goes on from its last checkpoint, at the very next batch.
Set KERAS_BACKEND to torch or jax. With torch, torchrun can start it on several ranks.
"""

import argparse
import collections
import os
import pickle
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

import feedline as fl


class Checkpoints(keras.callbacks.Callback):
    """Saves the model with the loader's state after the last batch that was trained on.

    Keras reads ahead, so that is not the state which the loader has by then.
    """

    def __init__(self, path, every):
        super().__init__()
        self.path, self.every, self.states = path, every, collections.deque()

    def batches(self, loader):
        for batch in loader:
            self.states.append(loader.state_dict())
            yield batch["image"], batch["label"]

    def on_train_batch_end(self, batch, logs=None):
        state = self.states.popleft()
        if (batch + 1) % self.every == 0 and os.environ.get("RANK", "0") == "0":
            variables = self.model.variables + self.model.optimizer.variables
            values = [keras.ops.convert_to_numpy(variable) for variable in variables]
            partial = self.path.with_suffix(".partial")
            partial.write_bytes(pickle.dumps((values, state)))
            partial.replace(self.path)  # An interruption leaves the earlier file whole.

    def restore(self, model, loader):
        values, state = pickle.loads(self.path.read_bytes())
        model.optimizer.build(model.trainable_variables)
        for variable, value in zip(model.variables + model.optimizer.variables, values):
            variable.assign(value)
        loader.load_state_dict(state)


def train(model, loader, epochs, path, every=10):
    checkpoints = Checkpoints(path, every)
    if path.exists():
        checkpoints.restore(model, loader)
    # One `fit` for each epoch, so that a resumed epoch can be shorter than the others.
    for epoch in range(loader.epoch, epochs):
        model.fit(
            checkpoints.batches(loader),
            initial_epoch=epoch,
            epochs=epoch + 1,
            shuffle=False,
            callbacks=[checkpoints],
            verbose=0,
        )


def classifier():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("build/keras"))
    args = parser.parse_args()
    if "RANK" in os.environ:
        import torch

        torch.distributed.init_process_group()

    images, labels = load_digits(return_X_y=True)
    digits = fl.arrays(image=(images / 16).astype(np.float32), label=labels)
    rows, held_out = digits.random_split([1600, 197])
    model, loader = classifier(), fl.Loader(rows, 32, shuffle=True, shard="auto")
    args.folder.mkdir(parents=True, exist_ok=True)
    train(model, loader, args.epochs, args.folder / "latest.pickle")

    test = fl.Loader(held_out, len(held_out), shard=(0, 1)).peek()
    guesses = model.predict_on_batch(test["image"]).argmax(1)
    print(f"accuracy: {np.mean(guesses == test['label']):.1%}")


if __name__ == "__main__":
    main()
