"""The stand-in under Accelerate, in one process."""

import accelerate
import pytest
import torch
import transformers
from compat.iterable_kinds import Rounds
from support import flat, lists
from torch.utils import data

from feedline.compat.torch import DataLoader
from feedline.integrations.accelerate import prepare

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:::torch", "ignore:::transformers"),
]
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


def test_the_samplers_epoch_moves_on_as_with_pytorchs_loader():
    accelerator = accelerate.Accelerator(cpu=True)
    loader, theirs = prepare(accelerator, split()), accelerator.prepare(split(data.DataLoader))
    epochs = [flat(loader) for _ in range(3)]
    assert epochs == [flat(theirs) for _ in range(3)] and epochs[0] != epochs[1]
    assert loader.stats().batches == 15 and accelerator.prepare(loader) is loader
    for set_epoch in (loader.sampler.set_epoch, loader.set_epoch):
        set_epoch(1)
        assert [flat(loader), flat(loader)] == epochs[1:]


def test_accelerates_own_loader_gives_the_rows_and_no_state_is_taken_for_its():
    accelerator, loader = accelerate.Accelerator(cpu=True), DataLoader(ROWS, 4, shuffle=True)
    state = loader.state_dict()
    assert sorted(flat(accelerator.prepare(loader))) == ROWS
    for call in loader.state_dict, lambda: loader.load_state_dict(state):
        with pytest.raises(RuntimeError, match="replaced this loader.*accelerate.prepare"):
            call()


def test_accelerate_may_not_drop_a_loaded_state_or_a_subclasss_iterator():
    class Twice(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() for _ in range(2))

    accelerator, loaded = accelerate.Accelerator(cpu=True), DataLoader(ROWS, 4)
    loaded.load_state_dict(loaded.state_dict())
    for loader, cause in (loaded, "state that was loaded"), (Twice(ROWS, 4), "Twice iterates"):
        with pytest.raises(ValueError, match=f"{cause}.*accelerate.prepare"):
            accelerator.prepare(loader)
    assert len(list(prepare(accelerator, Twice(ROWS, 4)))) == 10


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
@pytest.mark.parametrize(("stop", "registers"), [(6, True), (9, False), (10, True)])
def test_accumulation_ends_with_each_epoch_and_the_run_resumes(kind, stop, registers, tmp_path):
    def run(resumes):
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=3, dataloader_config=config
        )
        loader, seen, steps = prepare(accelerator, KINDS[kind]()), [], []
        if registers:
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


def test_a_prepared_loader_for_evaluation_changes_no_shuffle_after_a_resume(tmp_path):
    def epochs(first):
        accelerator, seen = accelerate.Accelerator(cpu=True), []
        train, test = (prepare(accelerator, DataLoader(ROWS, 4, each)) for each in (True, False))
        if first:
            accelerator.load_state(tmp_path)
        for epoch in range(first, 4):
            seen.append(flat(train))
            assert flat(test) == ROWS
            if not epoch:
                accelerator.save_state(tmp_path)
        return seen

    assert epochs(0)[1:] == epochs(1)


def test_a_state_from_an_unprepared_loader_goes_on_with_its_own_order():
    batches = iter(loader := KINDS["shuffled"]())
    next(batches)
    config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    resumed = prepare(
        accelerate.Accelerator(cpu=True, dataloader_config=config), KINDS["shuffled"]()
    )
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(batches)


def test_batches_go_to_accelerates_device_unless_that_is_turned_off(monkeypatch):
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerate.Accelerator, "device", torch.device("meta"))
    loader = prepare(accelerator, split())
    for each in (loader, accelerator.skip_first_batches(loader, 2)):
        assert {batch.device.type for batch in each} == {"meta"}
    accelerator.device_placement = False
    assert next(iter(prepare(accelerator, split()))).is_cpu


@pytest.mark.parametrize("make", [split, lambda: DataLoader(Rounds(), 1)])
def test_batches_can_be_skipped_in_their_epoch_unless_a_state_was_loaded(make):
    accelerator = accelerate.Accelerator(cpu=True)
    whole, loader = prepare(accelerator, make()), prepare(accelerator, make())
    assert flat(whole) == flat(loader)
    rest = [
        (batch.tolist(), accelerator.gradient_state.end_of_dataloader)
        for batch in accelerator.skip_first_batches(loader, 3)
    ]
    *early, last = lists(whole)[3:]
    assert rest == [*((batch, False) for batch in early), (last, True)]
    loader.load_state_dict(whole.state_dict())
    with pytest.raises(ValueError, match="skip no batches"):
        accelerator.skip_first_batches(loader, 3)


def test_a_state_that_accelerate_saved_for_a_stateful_loader_is_loaded(tmp_path):
    saved, accelerator = KINDS["shuffled"](), accelerate.Accelerator(cpu=True)
    accelerator.save_state(tmp_path)
    next(batches := iter(saved))
    torch.save(saved.state_dict(), tmp_path / "dl_state_dict.bin")
    resumed = prepare(accelerator, KINDS["shuffled"]())
    accelerator.load_state(tmp_path)
    assert lists(resumed) == lists(batches)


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
            return prepare(self.accelerator, DataLoader(rows, 4, not is_weighted, sampler))

    def train(checkpoint):
        options = transformers.TrainingArguments(
            str(tmp_path), num_train_epochs=3, save_steps=7, use_cpu=True, disable_tqdm=True
        )
        Trainer(model := Recorder(), options, train_dataset=rows).train(checkpoint)
        return model.seen

    whole = train(None)
    assert len(whole) == 60 and whole[:20] != whole[20:40]
    assert train(str(tmp_path / "checkpoint-7")) == whole[28:]
