"""Records that stall at random arrive once and in order, on every executor and adapter."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from stalling import N, records, stalling
from support import Function, flat, on_each_executor

import feedline as fl
from feedline.compat import chainer, paddle
from feedline.compat.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
EVERY = list(range(N))


@pytest.fixture(autouse=True)
def real_time_afterwards(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", time.perf_counter)


DATA = {
    "source": lambda: Function(N, stalling),
    "generator": lambda: fl.stream(records),
    "map": lambda: fl.stream(lambda: range(N)).map(stalling),
    "filter": lambda: fl.stream(lambda: range(N)).filter(lambda x: stalling(x) >= 0),
    "concat": lambda: fl.concat(fl.stream(lambda: range(N)).map(stalling)),
}


@on_each_executor
@pytest.mark.parametrize("kind", DATA)
def test_the_loader(kind, how):
    with fl.Loader(DATA[kind](), 2, **how) as loader:
        assert flat(loader) == EVERY


class Shuffled(torch.utils.data.IterableDataset):
    """Another order each time that it is begun, so starting over shows."""

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        own = EVERY[info.id :: info.num_workers] if info else EVERY
        return map(stalling, random.sample(own, len(own)))


class Resumable(torch.utils.data.IterableDataset):
    at = 0

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        own = EVERY[info.id :: info.num_workers] if info else EVERY
        while self.at < len(own):
            self.at += 1
            yield stalling(own[self.at - 1])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Shuffled, Resumable, lambda: Function(N, stalling)])
def test_the_stand_in(make, workers):
    loader = DataLoader(make(), 2, num_workers=workers)
    assert sorted(flat(loader)) == EVERY
    loader.close()


@pytest.mark.parametrize("kind", [chainer.MultithreadIterator, chainer.MultiprocessIterator])
def test_chainers_iterators(kind):
    with kind(Function(N, stalling), 2, repeat=False, shuffle=False) as iterator:
        assert np.concatenate(list(iterator)).tolist() == EVERY


@pytest.mark.parametrize(
    "decorate",
    [
        lambda: paddle.buffered(records, 8),
        lambda: paddle.xmap_readers(stalling, lambda: range(N), 3, 8),
        lambda: paddle.multiprocess_reader([records], queue_size=12),
    ],
)
def test_paddles_readers(decorate):
    assert list(decorate()()) == EVERY


def test_paddles_py_reader():
    reader = paddle.PyReader([paddle.data("x", [-1], "int64")], capacity=4)
    reader.decorate_sample_generator(lambda: zip(records()), 2)
    assert flat(feeds[0]["x"] for feeds in reader) == EVERY


def test_a_paddle_reader_whose_process_is_lost_does_not_start_over(tmp_path):
    def read():
        for number in range(50):
            if number == 30 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield number

    with pytest.warns(UserWarning, match="killed"), pytest.raises(RuntimeError, match="was lost"):
        list(paddle.multiprocess_reader([read], queue_size=12)())
