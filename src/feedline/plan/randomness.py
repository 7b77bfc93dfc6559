"""Every random choice, derived from keys. Saved states depend on these derivations."""

import functools
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline import _native
from feedline.common.generators import derive as derive
from feedline.common.tensors import Array, Ids

if TYPE_CHECKING:
    from numpy.random import Generator


def digest(array: Array) -> str:
    little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return hashlib.sha256(little.data).hexdigest()[:16]


def generators(key: int, epochs: Ids, positions: Ids) -> Iterator["Generator"]:
    """An independent generator for each (epoch, position)."""
    ready, pcg, wrap = _ready_words(), np.random.PCG64, np.random.Generator
    for words in _native.random_words(key, epochs, positions, 4):
        yield wrap(pcg(ready(words)))


def generator(key: int) -> "Generator":
    zero = np.zeros(1, np.int64)
    return next(generators(key, zero, zero))


@functools.cache
def _ready_words() -> Any:
    # Defined late, because importing numpy.random would slow `import feedline`.
    class ReadyWords(np.random.bit_generator.ISpawnableSeedSequence):
        """Hands PCG64 words that are already mixed, ten times faster than a SeedSequence."""

        def __init__(self, words: Array) -> None:
            self.words = words

        def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
            if n_words == 4 and dtype is np.uint64:
                return self.words
            return self.sequence.generate_state(n_words, dtype)

        def spawn(self, n_children: int) -> Any:
            return self.sequence.spawn(n_children)

        @functools.cached_property
        def sequence(self) -> "np.random.SeedSequence":
            return np.random.SeedSequence(self.words.tolist())

        def __reduce__(self) -> Any:
            return self.sequence.__reduce__()

    return ReadyWords
