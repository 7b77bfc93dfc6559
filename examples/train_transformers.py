"""Trains a tiny GPT-2 to count, with the Hugging Face Trainer. Run it again to go on.

python examples/train_transformers.py FOLDER [EPOCHS]

It needs PyTorch, transformers and Accelerate. For several ranks, start it with torchrun or
accelerate launch.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed

import feedline as fl
from feedline.integrations.transformers import Trainer


def main(folder: str, epochs: str = "3") -> None:
    tokens = ((np.arange(320)[:, None] + np.arange(8)) % 32).astype(np.uint16)
    rows = fl.arrays(input_ids=tokens, labels=tokens)
    train, test = rows.select(slice(288)), rows.select(slice(288, None))

    set_seed(0)
    config = GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=1)
    config.bos_token_id = config.eos_token_id = None
    args = TrainingArguments(
        folder,
        num_train_epochs=int(epochs),
        per_device_train_batch_size=32,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        save_strategy="epoch",
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=train)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
    print(f"held-out loss {trainer.evaluate(test)['eval_loss']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
