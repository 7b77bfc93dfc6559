"""A block is made once for all processes, and its memory is freed after its last use."""

import os
import subprocess
import sys

import numpy as np
import pytest

from feedline.execute.process.wire import anonymous_file
from feedline.execute.shared_block_cache import SharedBlockCache

SIBLING = """
import sys, numpy as np
from feedline.execute.shared_block_cache import SharedBlockCache
print(SharedBlockCache(2, int(sys.argv[1])).get(1, lambda: np.full(10**5, 7), wait=False).sum())
"""


@pytest.fixture
def file():
    with anonymous_file() as blocks:
        yield blocks.fileno()


def sum_in_a_sibling(file):
    command = [sys.executable, "-c", SIBLING, str(file)]
    return int(subprocess.check_output(command, pass_fds=[file], timeout=100))


def test_a_block_in_use_is_shared_and_then_freed(file):
    block = SharedBlockCache(2, file).get(1, lambda: np.full(10**5, 3))
    assert sum_in_a_sibling(file) == block.sum() == 3 * 10**5
    del block
    assert os.fstat(file).st_blocks == 0


def interrupted():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (interrupted, KeyboardInterrupt),
        (lambda: (n for n in ()), TypeError),
    ],
)
def test_a_failure_to_make_a_block_leaves_no_lock(file, make, error):
    cache = SharedBlockCache(2, file)
    with pytest.raises(error):
        cache.get(1, make)
    assert sum_in_a_sibling(file) == 7 * 10**5
    assert os.fstat(file).st_blocks == 0  # The sibling could tell that it was the last user.
    assert cache.get(1, lambda: "again") == "again"
