"""Chainer's iterators and converters."""

from feedline.compat.chainer.convert import concat_examples, to_device
from feedline.compat.chainer.iterators import (
    MultiprocessIterator,
    MultithreadIterator,
    SerialIterator,
)
from feedline.compat.chainer.statemachine import (
    IteratorState,
    ShuffleOrderSampler,
    iterator_statemachine,
)

__all__ = [
    "IteratorState",
    "MultiprocessIterator",
    "MultithreadIterator",
    "SerialIterator",
    "ShuffleOrderSampler",
    "concat_examples",
    "iterator_statemachine",
    "to_device",
]
