"""`torch.distributed.checkpoint` saves and loads every loader, and those of earlier releases."""

import collections
import io
import json

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from files import json_lines, write
from pipelines import Counter
from support import ROOT, flat, launch, lists, numbers
from test_frozen import LOADERS, steered
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import feedline as fl

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:A Budget joins"
)


def released(number):
    return json.loads((ROOT / f"tests/fixtures/state-format-{number}.json").read_text())


def through_checkpoint(saved, loader, folder, **options):
    dcp.save({"loader": saved}, checkpoint_id=folder / "step", no_dist=True)
    dcp.load({"loader": loader}, checkpoint_id=folder / "step", no_dist=True, **options)


def streamed_file(folder):
    if not (path := folder / "a.jsonl").exists():
        write(path, json_lines({"x": n} for n in range(99)))
    return fl.Loader(fl.read(path, stream=True).map(lambda row: row["x"]), 2, shuffle=True)


@pytest.mark.parametrize("name", [*LOADERS, "file"])
def test_a_loader_goes_on_with_the_next_batch(name, tmp_path):
    running, resumed = (
        LOADERS[name]() if name in LOADERS else streamed_file(tmp_path / "data") for _ in range(2)
    )
    list(running.steps(13))
    through_checkpoint(running, resumed, tmp_path)
    assert resumed.state_dict() == running.state_dict()
    assert lists(resumed.steps(5)) == lists(running.steps(5))


@pytest.mark.parametrize("name", released(2)["steered"])
def test_a_change_is_remembered(name, tmp_path):
    first, changed, resumed = (steered(name, tmp_path / str(n), min(n, 1)) for n in range(3))
    list(first.steps(5))
    changed.load_state_dict(first.state_dict(), changed=True)
    list(changed.steps(2))
    through_checkpoint(changed, resumed, tmp_path)
    assert list(resumed.steps(25)) == list(changed.steps(25))


class Odd(Counter):
    """Its state holds what JSON cannot."""

    def state_dict(self):
        return {self.at: (b"x", collections.deque([self.at])), "tensor": torch.ones(self.at)}

    def load_state_dict(self, state):
        self.at = len(state["tensor"])
        assert state[self.at] == (b"x", collections.deque([self.at]))


def test_an_iterators_state_may_hold_anything_that_the_checkpointer_takes(tmp_path):
    running, resumed, other = (fl.Loader(fl.stream(lambda: Odd(range(30))), 2) for _ in range(3))
    list(running.steps(4))
    through_checkpoint(running, resumed, tmp_path)
    torch.save(running.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert flat(resumed) == flat(other) == list(range(8, 30))


def test_the_count_of_skipped_samples_is_kept(tmp_path):
    data = numbers(12).map(lambda n: 1 // int(n % 3))
    running, resumed = (fl.Loader(data, 3, on_error=fl.Skip(3), valid="ok") for _ in range(2))
    list(running.steps(3))
    through_checkpoint(running, resumed, tmp_path)
    with pytest.raises(RuntimeError, match="sample 9"):
        list(resumed)


@pytest.mark.parametrize("name", ["shuffled", "wrap", "weighted", "mix", "budget", "datasets"])
def test_an_earlier_releases_checkpoint_of_a_dataset_loads_unaided(name, tmp_path):
    case, loader = released(1)[name], LOADERS[name]()
    through_checkpoint(case["state"], loader, tmp_path)
    assert lists(loader.steps(5)) == case["batches"]


@pytest.mark.parametrize("name", released(2)["steered"])
def test_other_checkpoints_of_earlier_releases_are_refused_until_converted(name, tmp_path):
    case, loader = released(2)["steered"][name], steered(name, tmp_path, 1)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(ValueError, match="dcp_to_torch_save"):
        through_checkpoint(case["state"], loader, tmp_path, planner=partial)
    dcp_to_torch_save(tmp_path / "step", tmp_path / "step.pt")
    loader.load_state_dict(torch.load(tmp_path / "step.pt")["loader"])
    assert list(loader.steps(25)) == case["batches"]


def test_changed_can_be_passed_for_a_checkpoint(tmp_path):
    old, new, direct = (
        fl.Loader(fl.mix({"a": np.arange(9), "b": -np.arange(9)}, {"a": a, "b": 1}), 2)
        for a in (1, 3, 3)
    )
    list(old.steps(3))
    through_checkpoint(old, state := new.state_dict(), tmp_path)
    new.load_state_dict(state, changed=True)
    direct.load_state_dict(old.state_dict(), changed=True)
    assert lists(new) == lists(direct)


@pytest.mark.heavy
def test_ranks_keep_their_own_states_and_another_number_of_them_is_no_blend(tmp_path):
    launch("torchrun", "checkpoint_ranks.py", tmp_path, ranks=3)
