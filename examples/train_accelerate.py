"""Trains a linear classifier with Accelerate. Run it again to go on.

python examples/train_accelerate.py FOLDER [EPOCHS]

It needs PyTorch and Accelerate. For several ranks, start it with torchrun or accelerate launch.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

import feedline as fl
from feedline.integrations.accelerate import prepare


def main(folder: str, epochs: str = "3") -> None:
    x = np.random.default_rng(0).normal(size=(1001, 8)).astype(np.float32)
    rows = fl.arrays(x=x, y=(x.sum(1) > 0).astype(np.int64))
    train_rows, test_rows = rows.select(slice(900)), rows.select(slice(900, None))

    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    where = {"shard": "auto", "device": accelerator.device}
    train = prepare(accelerator, fl.Loader(train_rows, 32, shuffle=True, **where))
    test = prepare(accelerator, fl.Loader(test_rows, 32, **where))
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5))
    if any(Path(folder).glob("custom_checkpoint_*")):
        accelerator.load_state(folder)

    for epoch in range(train.epoch, int(epochs)):
        for batch in train:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        right = []
        for batch in test:
            with torch.no_grad():
                is_right = model(batch["x"]).argmax(1) == batch["y"]
            right += accelerator.gather_for_metrics(is_right).tolist()
        accelerator.print(f"epoch {epoch}: {sum(right)} of {len(right)} right")
        accelerator.save_state(folder)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
