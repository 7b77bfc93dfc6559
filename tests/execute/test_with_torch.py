"""Changes and kept generators, for tensors and under the stand-in."""

import random

import numpy as np
import pytest
import torch
from support import Function, flat

from feedline.compat.torch import DataLoader
from feedline.execute.inventory import Inventory
from feedline.execute.reach import reach
from feedline.execute.tuning import Tuner

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.zeros(9000, 900), "x[777, 7] = 1"),
        (lambda: torch.zeros(9), "x.numpy()[7] = 1"),
        (lambda: torch.zeros(9, dtype=torch.bfloat16), "x.add_(1)"),
        (lambda: torch.nn.Linear(2, 2), "x.weight.data = x.weight.data * 2"),
        (lambda: torch.nn.Sequential(torch.nn.Dropout()), "x[0].p = 0.1"),
    ],
)
def test_what_the_check_sees(make, change):
    inventory = Inventory(reach(value := make()))
    assert not inventory.has_changed()
    exec(change, {"x": value})
    assert inventory.has_changed()


def test_the_stand_in_follows_a_change_and_refuses_a_generator_once_it_is_drawn_from():
    generator, scale = torch.Generator(), 1
    data = Function(4, lambda n: n * scale if scale else torch.rand((), generator=generator))
    loader = DataLoader(data, 2, num_workers=1)
    for scale in 1, 2, 2:
        assert flat(loader) == [0, scale, 2 * scale, 3 * scale]
    scale = 0
    with pytest.raises(RuntimeError, match="generator Function.function -> generator"):
        next(iter(loader))
    loader.close()


def test_the_stand_ins_workers_may_reseed_a_generator_or_share_a_shuffle():
    def reseed(worker):
        torch.utils.data.get_worker_info().dataset.rng.seed(worker)

    class Shuffled(torch.utils.data.IterableDataset):
        rng = random.Random(0)

        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            return iter(self.rng.sample(range(20), 20)[info.id :: info.num_workers])

    data = Function(8, lambda n: data.rng.random())
    data.rng = random.Random(0)
    loader = DataLoader(data, 2, num_workers=2, worker_init_fn=reseed)
    assert flat(loader) == flat(loader) and len(set(flat(loader))) == 8
    loader.close()
    loader = DataLoader(Shuffled(), 2, num_workers=2)
    assert sorted(flat(loader)) == list(range(20))
    loader.close()


def test_the_stand_in_sees_any_write_as_forked_workers_would(monkeypatch):
    values, records = np.zeros((9000, 900)), [{"box": [0]} for _ in range(9000)]
    data = Function(1, lambda index: values[777, 7] + records[777]["box"][0])
    loader, reloads, reload = DataLoader(data, num_workers=1), [], Tuner._reload
    monkeypatch.setattr(Tuner, "_reload", lambda tuner: reloads.append(1) or reload(tuner))
    assert flat(loader) == flat(loader) == flat(loader) == [0] and not reloads
    values[777, 7] = 1
    assert flat(loader) == [1]
    records[777]["box"][0] = 10
    assert flat(loader) == flat(loader) == [11] and len(reloads) == 2
    loader.close()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_change_leaves_a_workers_generator_as_in_pytorch(persistent):
    def init(worker):
        torch.utils.data.get_worker_info().dataset.rng = torch.Generator().manual_seed(worker)

    data = Function(2, lambda index: torch.rand((), generator=data.rng))
    loader = DataLoader(data, num_workers=1, worker_init_fn=init, persistent_workers=persistent)
    generator = torch.Generator().manual_seed(0)
    draws = [[torch.rand((), generator=generator).item() for _ in "ab"] for _ in range(3)]
    assert [flat(loader) for data.size in range(3)] == (draws if persistent else draws[:1] * 3)
    loader.close()
