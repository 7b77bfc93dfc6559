"""Trains on a stream in lanes with each trainer, and writes down the rows of every step.

The first run saves a checkpoint after `STOP` steps. A later one resumes from it.
"""

import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

import feedline as fl
from feedline.integrations.accelerate import prepare
from feedline.integrations.transformers import Trainer

FOLDER, RESUMES = Path(sys.argv[1]), sys.argv[2] == "resume"
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STOP, STEPS, SIZE = 4, 14, 12 // RANKS
SEEN = {"accelerate": [], "transformers": [], "lightning": []}


def rows(part):
    return ({"x": 100 * part + n} for n in range(20 + part))


DATA = fl.stream(rows, 5, epoch_size=72, window=8)


def new_loader():
    return fl.Loader(DATA, SIZE, shuffle=True, shard="auto", framework="torch", workers=0)


def with_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare(accelerator, new_loader())
    if RESUMES:
        accelerator.load_state(FOLDER / "accelerate")
    for step, batch in enumerate(loader.steps(STEPS - STOP * RESUMES), 1):
        SEEN["accelerate"].append(batch["x"].tolist())
        if step == STOP and not RESUMES:
            accelerator.save_state(FOLDER / "accelerate")


class Model(torch.nn.Linear):
    def forward(self, x):
        SEEN["transformers"].append(x.tolist())
        return {"loss": super().forward(x[:, None].float()).mean()}


def with_transformers():
    arguments = transformers.TrainingArguments(
        FOLDER / "transformers",
        max_steps=STEPS,
        save_steps=STEPS + 1 if RESUMES else STOP,
        per_device_train_batch_size=SIZE,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    checkpoint = str(FOLDER / f"transformers/checkpoint-{STOP}") if RESUMES else None
    Trainer(Model(1, 1), arguments, train_dataset=DATA).train(resume_from_checkpoint=checkpoint)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        SEEN["lightning"].append(batch["x"].tolist())
        return self.layer(batch["x"][:, None].float()).mean()

    def on_train_batch_end(self, *_):
        if self.global_step == STOP and not RESUMES:
            self.trainer.save_checkpoint(FOLDER / "lightning.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def with_lightning():
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, max_steps=STEPS, **quiet)
    trainer.fit(Module(), new_loader(), ckpt_path=FOLDER / "lightning.ckpt" if RESUMES else None)


with_accelerate()
with_transformers()
with_lightning()
(FOLDER / f"{RANK} of {RANKS}.json").write_text(json.dumps(SEEN))
if RANKS > 1:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
