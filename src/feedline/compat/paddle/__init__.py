"""Paddle's reader decorators and `PyReader`."""

from feedline.compat.paddle.feeds import data
from feedline.compat.paddle.pyreader import EOFException, PyReader
from feedline.compat.paddle.readers import (
    ComposeNotAligned,
    batch,
    buffered,
    cache,
    chain,
    compose,
    firstn,
    map_readers,
    multiprocess_reader,
    shuffle,
    xmap_readers,
)

__all__ = [
    "ComposeNotAligned",
    "EOFException",
    "PyReader",
    "batch",
    "buffered",
    "cache",
    "chain",
    "compose",
    "data",
    "firstn",
    "map_readers",
    "multiprocess_reader",
    "shuffle",
    "xmap_readers",
]
