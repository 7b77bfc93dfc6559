"""The shuffle of data that is decoded a block at a time. Saved states depend on it.

The blocks are permuted and laid end to end, and that line is cut into lanes. Position p takes the
next row of lane `p % lanes`, and each lane shuffles the rows of a few blocks at a time. Rank r of
R takes the positions r, r + R, ..., so where R divides the lanes it sees only 1/R of the blocks.
"""

import functools
from typing import NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.columns import offsets_of
from feedline.common.tensors import Ids
from feedline.plan.randomness import derive, digest

SCATTERED_READS = (
    "The files are larger than their window, so each row may cost decoding a whole block. "
    "Raise fl.read's window, or call cache(path) first"
)
MOST_LANES = 64
# A block that two lanes share is decoded twice, so each lane has at least this many.
_BLOCKS_PER_LANE = 4


class Blocks(NamedTuple):
    """How a dataset's rows are divided into blocks, each of which is decoded whole."""

    firsts: Ids
    """Block b holds the rows from firsts[b] to firsts[b + 1]. Some may be empty."""
    window: int
    """How many blocks may be open at once."""

    @property
    def share(self) -> float:
        """How much of the data is open at once."""
        return min(1, self.window / max(1, int(np.count_nonzero(np.diff(self.firsts)))))

    @property
    def name(self) -> str:
        return f"blocks {digest(self.firsts)}, {self.window} at a time"


class BlockShuffle:
    """One permutation of the rows, which reads from only a window of blocks at a time."""

    def __init__(self, blocks: Blocks, key: int) -> None:
        self._key = key
        sizes = np.diff(blocks.firsts)
        filled = np.flatnonzero(sizes)
        order = filled[_native.permute(key, len(filled), np.arange(len(filled), dtype=np.int64))]
        self._firsts = offsets_of(sizes[order])
        self._shifts = blocks.firsts[order] - self._firsts[:-1]
        most = max(1, min(blocks.window, len(filled) // _BLOCKS_PER_LANE, MOST_LANES))
        lanes = 1 << (most.bit_length() - 1)
        rows = int(self._firsts[-1])
        self._lane_starts = offsets_of((rows - 1 - np.arange(lanes)) // lanes + 1)
        self._cuts = np.union1d(self._firsts[:: blocks.window // lanes], self._lane_starts)

    def ids(self, positions: Ids) -> Ids:
        key_of = functools.partial(derive, self._key, "window")
        line = self._lane_starts, self._cuts, self._firsts
        return _native.shuffle_blocks(positions, *line, self._shifts, key_of)
