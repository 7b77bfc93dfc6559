"""An fl.Loader in an Accelerate loop, in one process."""

import re
import runpy

import accelerate
import numpy as np
import pytest
import torch
from jobs import hugging_face_cases as cases
from support import ROOT, Function, lists

import feedline as fl
from feedline.integrations.accelerate import prepare

pytestmark = pytest.mark.heavy
LOADERS = {
    "indexable": lambda: fl.Loader(np.arange(20.0), 4, shuffle=True, framework="torch"),
    "stream": lambda: fl.Loader(
        fl.stream(lambda: np.arange(23.0), epoch_size=20, window=6),
        4,
        shuffle=True,
        framework="torch",
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_plain_loader_registered_for_checkpointing_resumes_mid_epoch(kind, tmp_path):
    def train(resume, wrap=False):
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 1).double()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, LOADERS[kind]())
        if wrap:
            loader = prepare(accelerator, loader)
        else:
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

    whole, weights = train(False)
    assert len(whole) == 15
    assert train(True) == train(True, wrap=True) == (whole[7:], weights)


@pytest.mark.parametrize("data", cases.DATA.values(), ids=cases.DATA)
@pytest.mark.parametrize("stop", [5, 7])
def test_a_prepared_loader_resumes_at_an_epochs_end_and_inside_one(data, stop, tmp_path):
    first = cases.run_accelerate(tmp_path, data(), None, stop)
    resumed = cases.joined(first, cases.run_accelerate(tmp_path, data(), True))
    assert len(first[0]) == 2 * stop and resumed == cases.run_accelerate(tmp_path, data())


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("method", [False, True])
def test_skipped_batches_are_not_read_and_the_next_epoch_is_whole(prepared, method):
    accelerator, reads = accelerate.Accelerator(cpu=True), []
    whole = lists(fl.Loader(np.arange(10), 2, shuffle=True).steps(15))
    data = Function(10, lambda i: reads.append(i) or i)
    loader = fl.Loader(data, 2, shuffle=True, workers=0, device=accelerator.device)
    loader = prepare(accelerator, loader) if prepared else loader
    loader.set_epoch(1)
    rest = (accelerator if method else accelerate).skip_first_batches(loader, 3)
    assert len(rest) == 2
    batches = list(rest)
    assert lists(batches) == whole[8:10] and isinstance(batches[0], torch.Tensor)
    assert reads[:4] == whole[8] + whole[9]
    assert lists(loader) == whole[10:]


def test_skipping_a_whole_epoch_ends_it():
    loader = fl.Loader(np.arange(8), 2)
    assert list(accelerate.skip_first_batches(loader, 4)) == [] and loader.epoch == 1


def test_skipping_after_a_state_is_loaded_does_not_skip_twice():
    accelerator = accelerate.Accelerator(cpu=True)
    first, second = (prepare(accelerator, fl.Loader(np.arange(8), 2)) for _ in range(2))
    list(first.steps(2))
    second.load_state_dict(first.state_dict())
    assert lists(accelerator.skip_first_batches(second, 2)) == [[4, 5], [6, 7]]


def test_a_stream_of_unknown_length_skips_and_steps_at_its_end():
    assert cases.skipped(fl.stream(lambda: range(8)), 2) == [[[4, 5], False], [[6, 7], True]]


def test_accumulate_steps_at_each_epochs_end_around_an_evaluation():
    accelerator, steps = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), []
    train, test = (prepare(accelerator, fl.Loader(np.arange(5), 2)) for _ in range(2))
    for _ in train.steps(6):
        list(test)
        with accelerator.accumulate():
            steps.append(accelerator.sync_gradients)
    assert steps == [False, True, True] * 2
    assert not accelerator.gradient_state.in_dataloader


def test_gather_for_metrics_drops_filler_in_one_process():
    found = cases.gathered(np.arange(7), last="fill")
    assert found["tensor"] == found["nested"] == found["objects"] == list(range(7))


def test_other_loaders_are_gathered_as_before_and_not_taken_by_prepare():
    accelerator = accelerate.Accelerator(cpu=True)
    prepare(accelerator, fl.Loader(np.arange(5), 2))
    other = accelerator.prepare(torch.utils.data.DataLoader(range(3), 2))
    assert lists(map(accelerator.gather_for_metrics, other)) == [[0, 1], [2]]
    with pytest.raises(TypeError, match="Pass other loaders to accelerator.prepare"):
        prepare(accelerator, other)


def test_the_example_learns_and_goes_on(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples/train_accelerate.py"))["main"]
    main(str(tmp_path), "2")
    main(str(tmp_path), "3")
    lines = re.findall(r"epoch (\d): (\d+) of 101 right", capsys.readouterr().out)
    assert [epoch for epoch, _ in lines] == ["0", "1", "2"] and int(lines[-1][1]) > 90
