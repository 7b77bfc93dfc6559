"""The global random generators of `random`, NumPy and torch, lent to the user's code."""

import collections
import functools
import hashlib
import random
import sys
import threading
from typing import Any, NamedTuple, Self

import numpy as np

_SPARE_BITS: dict[type, list[Any]] = collections.defaultdict(list)
_SWAPPING = threading.Lock()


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


def capture() -> States:
    numpy, torch = np.random.get_state(legacy=False), _torch_generator()
    if "key" in numpy["state"]:  # A list can be compared, and NumPy restores it 15 times faster.
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    return States(random.getstate(), numpy, torch and torch.get_state())


def restore(states: States) -> None:
    random.setstate(states.python)
    np.random.set_state(states.numpy)
    if states.torch is not None:
        _torch_generator().set_state(states.torch)


def derive(seed: int, purpose: str, *numbers: int) -> int:
    """A 64-bit key. It is a hash, so neighbouring seeds and epochs share nothing."""
    text = f"{seed} {purpose}" + " %d" * len(numbers) % numbers
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed(key: int) -> None:
    # The three are the same Mersenne Twister, so each gets other bits.
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := _torch_generator():
        torch.manual_seed(key & 0xFFFFFFFF)


def drawn_since(key: int, with_torch: bool = True) -> bool:
    """Whether any was drawn from since `seed(key)`. This is quicker than `capture`, but draws."""

    def following() -> object:
        torch = with_torch and _torch_generator()
        return random.random(), np.random.random(), torch and torch.get_state().numpy().tobytes()

    found = following()
    seed(key)
    return found != following()


class BorrowedGenerators:
    """Lends the global generators for a `with` block, then puts their states back."""

    def __enter__(self) -> Self:
        self._outer = capture()
        return self

    seed = staticmethod(seed)

    def __exit__(self, *error: object) -> None:
        restore(self._outer)


class SpareGenerators:
    """The same at a third of the cost, for a block that seeds them before it draws.

    Reading NumPy's state costs as much as a light batch, so its bit generator is swapped instead.
    """

    def __enter__(self) -> Self:
        self._torch = _torch_generator()
        with _SWAPPING:
            self._bits, normal = np.random.mtrand.get_bit_generator(), _kept_normal()
        self._outer = random.getstate(), self._torch and self._torch.get_state(), normal
        spare = _SPARE_BITS[kind := type(self._bits)]
        self._lent = spare.pop() if spare else kind()
        np.random.mtrand.set_bit_generator(self._lent)
        return self

    def missed_torch(self) -> bool:
        """Whether user code imported torch within the block, and so may have drawn unseeded."""
        return self._torch is None and _torch_generator() is not None

    def __exit__(self, *error: object) -> None:
        python, torch, normal = self._outer
        random.setstate(python)
        if self._torch:
            self._torch.set_state(torch)
        np.random.mtrand.set_bit_generator(self._bits)
        _SPARE_BITS[type(self._bits)].append(self._lent)
        if normal is not None:
            np.random.set_state({**self._bits.state, "has_gauss": 1, "gauss": normal})


def _kept_normal() -> float | None:
    """NumPy draws normals in pairs, and `set_bit_generator` drops the one that is left over.

    Only `get_state` tells of it. That also copies the bit generator's state, so it is shown a
    small one meanwhile.
    """
    owner = np.random.get_state.__self__  # type: ignore[attr-defined]
    bits, owner._bit_generator = owner._bit_generator, _small_bits()
    try:
        state = np.random.get_state(legacy=False)
    finally:
        owner._bit_generator = bits
    return state["gauss"] if state["has_gauss"] else None


@functools.cache
def _small_bits() -> Any:
    return np.random.PCG64(0)


class OwnGenerators:
    """Global generators that go on from one block to the next, as if in a process of their own."""

    def __init__(self) -> None:
        self._own: States | int | None = None
        """Their states. Until they are drawn from, the key that they were seeded with is enough."""
        self._spare, self._is_seeded = SpareGenerators(), False
        self.drawn_from = False
        self.drawn_from_later = False
        """Whether a draw came in a later block than the one that had seeded them."""

    def __enter__(self) -> Self:
        self._own, self._is_seeded = capture() if self._own is None else self._own, False
        self._spare.__enter__()
        self._set()
        return self

    def seed(self, key: int) -> None:
        if isinstance(self._own, int):
            self._note(drawn_since(self._own, not self._spare.missed_torch()))
        else:
            self.note_draws()
        self._own, self._is_seeded = key, True
        self._set()

    def __exit__(self, *error: object) -> None:
        self.note_draws()
        self._spare.__exit__()

    def note_draws(self) -> None:
        before, now = self._own, capture()
        if isinstance(before, int):
            has_drawn = drawn_since(before, not self._spare.missed_torch())
            restore(now)
        else:
            has_drawn = before is not None and any(before.changed(now))
        self._own = now if has_drawn else before
        self._note(has_drawn)

    def _note(self, has_drawn: bool) -> None:
        self.drawn_from |= has_drawn
        self.drawn_from_later |= has_drawn and not self._is_seeded

    def _set(self) -> None:
        if isinstance(self._own, int):
            seed(self._own)
        elif self._own:
            restore(self._own)
