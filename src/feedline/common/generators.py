"""The global random generators of `random`, NumPy and torch, lent to the user's code."""

import collections
import ctypes
import random
import sys
from typing import Any, NamedTuple, Self

import numpy as np


class States(NamedTuple):
    """A snapshot of the global generators. `torch` is None until it is imported."""

    python: Any
    numpy: Any
    torch: Any

    def changed(self, now: "States") -> list[bool]:
        """For each generator, whether it has been seeded or drawn from since this snapshot."""
        torch_moved = self.torch is not None and not self.torch.equal(now.torch)
        return [self.python != now.python, self.numpy != now.numpy, torch_moved]


def _torch_generator() -> Any:
    # torch.manual_seed would be 100 times slower, and would reseed CUDA as well.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _fingerprint() -> object:
    """The bytes of the objects that hold Python's and NumPy's states. Any draw changes them."""
    python: Any = random._inst
    numpy = np.random.mtrand._rand
    bits, header = numpy._bit_generator, object.__basicsize__
    if type(bits) is not np.random.MT19937:  # Its state may lie elsewhere, so nothing equals it.
        return object()
    return python.gauss_next, [
        ctypes.string_at(id(each) + header, type(each).__basicsize__ - header)
        for each in (python, numpy, bits)
    ]


# Two are kept, as a stream's generators take turns with the caller's.
_RECENT: collections.deque[tuple[object, Any, Any]] = collections.deque(maxlen=2)


def _python_and_numpy() -> tuple[Any, Any]:
    """Reading their states costs as much as a light batch, so recent ones are not read again."""
    fingerprint = _fingerprint()
    for known, python, numpy in _RECENT.copy():
        if known == fingerprint:
            return python, numpy
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    if "key" in numpy["state"]:  # NumPy restores from a list 15 times faster.
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    if _fingerprint() == fingerprint:  # Another thread may have drawn meanwhile.
        _RECENT.appendleft((fingerprint, python, numpy))
    return python, numpy


def capture() -> States:
    torch = _torch_generator()
    return States(*_python_and_numpy(), torch and torch.get_state())


def restore(states: States) -> None:
    random.setstate(states.python)
    np.random.set_state(states.numpy)
    if states.torch is not None:
        _torch_generator().set_state(states.torch)


class BorrowedGenerators:
    """Lends the global generators for a `with` block, then puts their states back.

    Saving costs far more than seeding, so one block serves many batches.
    """

    def __enter__(self) -> Self:
        self._outer = capture()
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
        restore(self._outer)


class OwnGenerators(BorrowedGenerators):
    """Global generators that go on from one block to the next, as if in a process of their own."""

    def __init__(self) -> None:
        self._own: States | None = None
        self.drawn_from = False

    def __enter__(self) -> Self:
        super().__enter__()
        if self._own:
            restore(self._own)
        self._own = self._own or self._outer
        return self

    def seed(self, key: int) -> None:
        self._note_draws()
        super().seed(key)
        self._own = capture()

    def __exit__(self, *error: object) -> None:
        self._note_draws()
        super().__exit__()

    def _note_draws(self) -> None:
        before, now = self._own, capture()
        self._own = now
        if before and not self.drawn_from:
            self.drawn_from = any(before.changed(now))
