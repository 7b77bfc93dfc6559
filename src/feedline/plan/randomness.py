"""Every random choice, derived from keys. Saved states depend on these derivations."""

import functools
import hashlib
import random
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from feedline import _native
from feedline.common.tensors import Array, Ids

if TYPE_CHECKING:
    from numpy.random import Generator


def derive(seed: int, purpose: str, *numbers: int) -> int:
    """A 64-bit key. It is a hash, so neighbouring seeds and epochs share nothing."""
    text = f"{seed} {purpose}" + " %d" * len(numbers) % numbers
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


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
        """Hands PCG64 words that are mixed already, ten times faster than a SeedSequence."""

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


class _States(NamedTuple):
    python: Any
    numpy: Any
    torch: Any


def _torch_generator() -> Any:
    # torch.manual_seed would be 100 times slower, and would reseed CUDA as well.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _capture() -> _States:
    numpy_state: Any = np.random.get_state(legacy=False)
    if "key" in numpy_state["state"]:  # NumPy restores from a list 15 times faster.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    torch = _torch_generator()
    return _States(random.getstate(), numpy_state, torch and torch.get_state())


def _restore(states: _States) -> None:
    random.setstate(states.python)
    np.random.set_state(states.numpy)
    if states.torch is not None:
        _torch_generator().set_state(states.torch)


class BorrowedGenerators:
    """Lends the global generators of `random`, NumPy and torch, then puts their states back.

    Saving costs far more than seeding, so one block serves a run of batches.
    """

    def __enter__(self) -> Self:
        self._outer = _capture()
        self._torch = _torch_generator()
        return self

    def seed(self, key: int) -> None:
        # The three are the same Mersenne Twister, so each gets other bits.
        random.seed(key)
        np.random.seed(key >> 32)
        if self._torch:
            self._torch.manual_seed(key & 0xFFFFFFFF)

    def missed_torch(self) -> bool:
        """Whether user code imported torch within the block, and so may have drawn unseeded."""
        return self._torch is None and _torch_generator() is not None

    def __exit__(self, *error: object) -> None:
        _restore(self._outer)


class OwnGenerators(BorrowedGenerators):
    """Global generators that go on from one block to the next, as if in a process of their own."""

    def __init__(self) -> None:
        self._own: _States | None = None
        self.drawn_from = False

    def __enter__(self) -> Self:
        super().__enter__()
        if self._own:
            _restore(self._own)
        self._own = self._own or self._outer
        return self

    def seed(self, key: int) -> None:
        self._note_draws()
        super().seed(key)
        self._own = _capture()

    def __exit__(self, *error: object) -> None:
        self._note_draws()
        super().__exit__()

    def _note_draws(self) -> None:
        before, now = self._own, _capture()
        self._own = now
        if before and not self.drawn_from:
            torch_moved = before.torch is not None and not before.torch.equal(now.torch)
            self.drawn_from = torch_moved or before[:2] != now[:2]
