"""The stand-in after `Accelerator.prepare`, in one process."""

import copy
import pickle

import accelerate
import pytest
import torch
import transformers
from compat.iterable_kinds import Rounds
from support import flat, lists
from torch.utils import data

from feedline.compat.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:::transformers")
ROWS = list(range(20))


@pytest.fixture(autouse=True)
def fresh_accelerate():
    def forget():
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()

    forget()
    yield
    forget()


def split(kind=DataLoader):
    return kind(ROWS, 2, sampler=data.DistributedSampler(ROWS, 2, 0))


def prepare(loader, **options):
    return accelerate.Accelerator(cpu=True, **options).prepare(loader)


def test_the_samplers_epoch_moves_on_as_with_pytorchs_loader():
    loader, theirs = split(), prepare(split(data.DataLoader))
    assert prepare(loader) is loader and isinstance(loader, DataLoader)
    epochs = [flat(loader) for _ in range(3)]
    assert epochs == [flat(theirs) for _ in range(3)] and epochs[0] != epochs[1]
    assert loader.stats().batches == 15
    for set_epoch in (loader.sampler.set_epoch, loader.set_epoch):
        set_epoch(1)
        assert [flat(loader), flat(loader)] == epochs[1:]
    for twin in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        twin.set_epoch(1)
        assert [flat(twin), flat(twin)] == epochs[1:]


class ByEpoch(data.IterableDataset):
    """It does not show the epoch that it was told."""

    start = 0

    def set_epoch(self, epoch):
        self.start = 10 * epoch

    def __iter__(self):
        return iter(range(self.start, self.start + 10))


KINDS = {
    "split": split,
    "shuffled": lambda: DataLoader(ROWS, 4, shuffle=True),
    "iterable": lambda: DataLoader(ByEpoch(), 2),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [6, 9, 10])
def test_accumulation_ends_with_each_epoch_and_the_run_resumes(kind, stop, tmp_path):
    def run(resumes):
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=3, dataloader_config=config
        )
        loader, seen, steps = accelerator.prepare(KINDS[kind]()), [], []
        accelerator.register_for_checkpointing(loader)
        if resumes:
            accelerator.load_state(tmp_path)
        for _ in range(resumes * stop // 5, 3):
            for batch in loader:
                with accelerator.accumulate():
                    seen.append(batch.tolist())
                    steps.append(accelerator.sync_gradients)
                if len(seen) == stop and not resumes:
                    accelerator.save_state(tmp_path)
        assert not accelerator.gradient_state.in_dataloader
        return seen, steps

    seen, steps = run(False)
    assert steps == [False, False, True, False, True] * 3 and seen[:5] != seen[5:10]
    assert run(True) == (seen[stop:], steps[stop:])


def test_a_state_from_an_unprepared_loader_goes_on_with_its_own_order():
    batches = iter(loader := KINDS["shuffled"]())
    next(batches)
    config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    resumed = prepare(KINDS["shuffled"](), dataloader_config=config)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(batches)


def test_batches_go_to_accelerates_device_unless_that_is_turned_off(monkeypatch):
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerate.Accelerator, "device", torch.device("meta"))
    loader = accelerator.prepare(split())
    for each in (loader, accelerator.skip_first_batches(loader, 2)):
        assert {batch.device.type for batch in each} == {"meta"}
    assert next(iter(accelerator.prepare(split(), device_placement=[False]))).is_cpu


@pytest.mark.parametrize("make", [split, lambda: DataLoader(Rounds(), 1)])
def test_skipping_batches_keeps_the_epoch_and_its_end(make):
    accelerator = accelerate.Accelerator(cpu=True)
    whole, loader = accelerator.prepare(make(), make())
    assert flat(whole) == flat(loader)
    rest = [
        (batch.tolist(), accelerator.gradient_state.end_of_dataloader)
        for batch in accelerator.skip_first_batches(loader, 3)
    ]
    *early, last = lists(whole)[3:]
    assert rest == [*((batch, False) for batch in early), (last, True)]


class Recorder(torch.nn.Module):
    """A model that notes the rows it is given."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, n):
        self.seen += n.tolist()
        return {"loss": self.weight * n.mean()}


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_hugging_face_trainer_resumes_in_the_same_order(is_weighted, tmp_path):
    rows = [{"n": float(n)} for n in ROWS]

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            sampler = data.WeightedRandomSampler([1] * 20, 20) if is_weighted else None
            return self.accelerator.prepare(DataLoader(rows, 4, not is_weighted, sampler))

    def train(checkpoint):
        options = transformers.TrainingArguments(
            str(tmp_path), num_train_epochs=3, save_steps=7, use_cpu=True, disable_tqdm=True
        )
        Trainer(model := Recorder(), options, train_dataset=rows).train(checkpoint)
        return model.seen

    whole = train(None)
    assert len(whole) == 60 and whole[:20] != whole[20:40]
    assert train(str(tmp_path / "checkpoint-7")) == whole[28:]
