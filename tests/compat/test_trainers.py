"""Under Lightning's Trainer and in an Accelerate loop, with a checkpoint at any step."""

import accelerate
import lightning
import numpy as np
import pytest
import torch

import feedline as fl
from feedline.compat.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::torch", "ignore::FutureWarning"
)
LOADERS = {
    "indexable": lambda: fl.Loader(np.arange(20.0), 4, shuffle=True, framework="torch"),
    "stream": lambda: fl.Loader(
        fl.stream(lambda: np.arange(23.0), epoch_size=20, window=6),
        4,
        shuffle=True,
        framework="torch",
    ),
    "stand-in": lambda: DataLoader(
        np.arange(20.0), 4, shuffle=True, generator=torch.Generator().manual_seed(0)
    ),
}


class Recorder(lightning.LightningModule):
    """A model that notes the batches it is given."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.tolist()))
        return (self.weight - batch[0]) ** 2

    def validation_step(self, batch):
        self.validated = batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("kind", LOADERS)
def test_lightning_resumes_from_any_step(kind, tmp_path):
    def fit(callbacks, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        trainer.fit(
            model := Recorder(),
            LOADERS[kind](),
            fl.Loader(np.arange(3), 2, framework="torch"),
            ckpt_path=checkpoint,
        )
        return model

    every_step = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1
    )
    whole, alone = fit([every_step]), LOADERS[kind]()
    # Lightning's probing iter() takes a seed from the stand-in, as it does from PyTorch's.
    assert kind == "stand-in" or whole.seen == [
        (epoch, batch.tolist()) for epoch in range(3) for batch in alone
    ]
    assert whole.validated == [2]
    for step in (2, 5, 6, 9):
        resumed = fit([], tmp_path / f"step={step}.ckpt")
        assert resumed.seen == whole.seen[step:] and resumed.weight == whole.weight


@pytest.mark.parametrize("kind", LOADERS)
def test_accelerate_resumes_mid_epoch(kind, tmp_path):
    def train(resume):
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 1).double()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, LOADERS[kind]())
        accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.load_state(tmp_path)
        seen = []
        for _ in range(int(resume), 3):
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(model(batch).square().sum())
                optimizer.step()
                seen.append(batch.tolist())
                if len(seen) == 7 and not resume:
                    accelerator.save_state(tmp_path)
        return seen, model.weight.tolist()

    (whole, weights), (rest, resumed_weights) = train(False), train(True)
    assert len(whole) == 15 and rest == whole[7:] and resumed_weights == weights
