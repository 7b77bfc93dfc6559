"""Threads that share one iterator get each batch once."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Function
from torch.utils import data as torch_data

from feedline.compat import chainer
from feedline.compat.torch import DataLoader

ROWS = 200


def slowly(index):
    time.sleep(0.0005)  # Lets another thread run.
    return index


class Records(torch_data.IterableDataset):
    """A generator, which two threads cannot run at once."""

    def __iter__(self):
        return (slowly(index) for index in range(ROWS))


def assert_each_batch_once(iterator):
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(lambda _: [list(map(int, b)) for b in iterator], range(3)))
    batches = sorted(batch for share in shares for batch in share)
    assert batches == [list(range(start, start + 4)) for start in range(0, ROWS, 4)]


@pytest.mark.parametrize(
    ("data", "options"),
    [(Function(ROWS, slowly), {}), (Function(ROWS, slowly), {"collate_fn": list}), (Records(), {})],
    ids=["indexable", "collate_fn", "iterable"],
)
def test_threads_share_the_stand_ins_iterator(data, options):
    assert_each_batch_once(iter(DataLoader(data, 4, **options)))


@pytest.mark.parametrize("kind", [chainer.SerialIterator, chainer.MultithreadIterator])
def test_threads_share_chainers_iterators(kind):
    with kind(Function(ROWS, slowly), 4, repeat=False, shuffle=False) as iterator:
        assert_each_batch_once(iterator)
        assert iterator.epoch_detail == 1


def test_a_chainer_iterator_can_be_pickled_and_copied():
    iterator = chainer.SerialIterator(range(10), 4)
    next(iterator)
    copies = pickle.loads(pickle.dumps(iterator)), copy.deepcopy(iterator)
    expected = [iterator.next() for _ in range(5)]
    assert [[each.next() for _ in range(5)] for each in copies] == [expected] * 2
