"""One of two ranks. All cases share a launch, since importing the trainers is slow."""

import gc
import json
import os
import sys
from pathlib import Path

import hugging_face_cases as cases
import numpy as np
import torch

import feedline as fl

gc.freeze()  # Each training run begins with a full collection, which takes longer than the run.
folder, found = Path(sys.argv[1]), {}
for name, data in cases.DATA.items():
    # An epoch is three steps, of 2, 2 and 1 batches. Both stops are inside the second epoch.
    options = {"max_steps": 9, "gradient_accumulation_steps": 2}
    at = folder / "trainer" / name
    found[f"trainer, {name}"] = [
        cases.run_trainer(at / "whole", data(), save_strategy="no", **options),
        cases.joined(
            cases.run_trainer(at, data(), None, 4, **options),
            cases.run_trainer(at, data(), True, 5, **options),
            cases.run_trainer(at, data(), True, **options),
        ),
    ]
options = {"max_steps": 7, "save_steps": 4}
found["sampler"] = [
    cases.run_trainer(folder / kind.__name__, cases.rows(24), kind=kind, **options)[0]
    for kind in (cases.MixedGroupTrainer, cases.GroupTrainer)
]
found["shuffled"], _ = cases.run_trainer(folder / "Trainer", cases.rows(24), **options)
options |= {"per_device_train_batch_size": 4, "accelerator_config": {"split_batches": True}}
found["split"], _ = cases.run_trainer(folder / "split", cases.rows(24), **options)
for n in (1, 7, 9):
    found[f"evaluate {n}"] = [
        cases.evaluated(folder, cases.rows(n)),
        cases.evaluated(folder, cases.stream(n)),
        cases.evaluated(folder, cases.rows(n), eval_use_gather_object=True),
    ]
found["by batch"] = cases.evaluated_by_batch(folder, cases.stream(7))
found["language model"] = cases.language_model_losses(folder)

for name, data in cases.DATA.items():
    at = folder / "accelerate" / name
    found[f"accelerate, {name}"] = [
        cases.run_accelerate(at, data()),
        cases.joined(
            cases.run_accelerate(at, data(), None, 4),
            cases.run_accelerate(at, data(), True, 1),
            cases.run_accelerate(at, data(), True),
        ),
    ]
for n in (7, 9):
    for last in ("keep", "fill", "drop", "wrap"):
        found[f"gather {n} {last}"] = cases.gathered(np.arange(n), last=last)
found["ready batches"] = cases.gathered(fl.stream(lambda: np.arange(6).reshape(3, 2)), None)
found["skipped"] = cases.skipped(np.arange(13), 2)

(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(found))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
