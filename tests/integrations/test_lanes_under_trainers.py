"""A stream in lanes, whose checkpoint two ranks saved, goes on under a trainer with one."""

import json

import accelerate
import lightning
import numpy as np
import pytest
import torch
from jobs import hugging_face_cases as cases

import feedline as fl
from feedline.integrations.accelerate import prepare

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch", "ignore::FutureWarning"),
]
DONE, STEPS = 2, 5


def loader(size=4, **options):
    data = cases.DATA["parts"]()
    return fl.Loader(data, size, shuffle=True, seed=42, framework="torch", workers=0, **options)


@pytest.fixture
def two_ranks():
    """Their states after some steps, and the rows of each of the epoch's later steps."""
    ranks = [loader(2, shard=(rank, 2)) for rank in range(2)]
    for each in ranks:
        list(each.steps(DONE))
    states = [each.state_dict() for each in ranks]
    steps = zip(*(each.steps(STEPS - DONE) for each in ranks))
    return states, [sorted(np.concatenate([batch["x"] for batch in step])) for step in steps]


def test_accelerate(two_ranks):
    states, later = two_ranks
    prepared = prepare(accelerate.Accelerator(cpu=True), loader())
    prepared.load_state_dict({"ranks": states})
    assert [sorted(batch["x"].tolist()) for batch in prepared] == later


def test_the_hugging_face_trainer(two_ranks, tmp_path):
    states, later = two_ranks
    options = {"max_steps": STEPS, "per_device_train_batch_size": 4}
    cases.run_trainer(tmp_path, cases.DATA["parts"](), stop=DONE, **options)
    folder = tmp_path / f"checkpoint-{DONE}"
    run = {"rows": 4, "dealt": [2, 2], "turns taken": 0}
    for rank, state in enumerate(states):
        (folder / f"feedline_state_{rank}.json").write_text(json.dumps(state | {"trainer": run}))
    seen, _ = cases.run_trainer(tmp_path, cases.DATA["parts"](), str(folder), **options)
    assert list(map(sorted, seen)) == later


def test_lightning(two_ranks, tmp_path):
    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen.append(sorted(batch["x"].tolist()))
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer(steps):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return lightning.Trainer(accelerator="cpu", max_steps=steps, **quiet)

    (states, later), path = two_ranks, tmp_path / "checkpoint"
    (first := trainer(DONE)).fit(Recorder(), loader())
    first.save_checkpoint(path)
    torch.save(torch.load(path) | {"feedline": [[state] for state in states]}, path)
    trainer(STEPS).fit(model := Recorder(), loader(), ckpt_path=path)
    assert model.seen == later
