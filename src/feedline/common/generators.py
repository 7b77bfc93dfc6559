"""The global random generators of `random`, NumPy and torch, lent to the user's code."""

import functools
import hashlib
import pickle
import random
import sys
from typing import Any, NamedTuple, Self

import numpy as np

_EMPTY_HASH = hashlib.blake2b(digest_size=8)  # Copying one is quicker than making one.


class States(NamedTuple):
    """A snapshot of the global generators. `torch` is None until it is imported."""

    python: Any
    numpy: Any
    torch: Any

    def changed(self, now: "States") -> list[bool]:
        """For each generator, whether it has been seeded or drawn from since this snapshot."""
        torch_moved = self.torch is not None and _bytes(self.torch) != _bytes(now.torch)
        return [self.python != now.python, self.numpy != now.numpy, torch_moved]

    def are_outdated(self) -> bool:
        return any(self.changed(capture()))


def _bytes(tensor: Any) -> bytes:
    return bytes(tensor.numpy().tobytes())


def _torch_generator() -> Any:
    # torch.manual_seed would be 100 times slower, and would reseed CUDA as well.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def torch_state() -> bytes | None:
    """That of torch's global generator, in a form that compares. None until it is imported."""
    torch = _torch_generator()
    return _bytes(torch.get_state()) if torch else None


def capture() -> States:
    numpy, torch = np.random.get_state(legacy=False), _torch_generator()
    if "key" in numpy["state"]:
        numpy["state"]["key"] = _words(numpy["state"]["key"].tobytes())
    return States(random.getstate(), numpy, torch and torch.get_state())


@functools.lru_cache(maxsize=2)
def _words(key: bytes) -> list[int]:
    """A list can be compared, and NumPy restores from one 20 times faster than from an array."""
    return memoryview(key).cast("I").tolist()


def restore(states: States) -> None:
    random.setstate(states.python)
    np.random.set_state(states.numpy)
    if states.torch is not None:
        _torch_generator().set_state(states.torch)


def state_of(generator: Any) -> bytes:
    """A hash of the state of any generator of `random`, NumPy or torch."""
    if isinstance(generator := getattr(generator, "bit_generator", generator), random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    elif isinstance(generator, np.random.BitGenerator):
        state = generator.state
    else:
        state = _bytes(generator.get_state())
    return hashlib.blake2b(pickle.dumps(state), digest_size=16).digest()


def derive(seed: int, purpose: str, *numbers: int) -> int:
    """A 64-bit key. It is a hash, so neighbouring seeds and epochs share nothing."""
    hashed = _EMPTY_HASH.copy()
    hashed.update((f"{seed} {purpose}" + " %d" * len(numbers) % numbers).encode())
    return int.from_bytes(hashed.digest(), "little")


def seed(key: int) -> None:
    # The three are the same Mersenne Twister, so each gets other bits.
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := _torch_generator():
        torch.manual_seed(key & 0xFFFFFFFF)


def drawn_since(key: int, with_torch: bool = True) -> bool:
    """Whether any was drawn from since `seed(key)`. This is quicker than `capture`, but draws."""

    def following() -> object:
        return random.random(), np.random.random(), with_torch and torch_state()

    found = following()
    seed(key)
    return found != following()


class BorrowedGenerators:
    """Lends the global generators for a `with` block, then puts their states back."""

    def __enter__(self) -> Self:
        self._outer = capture()
        return self

    def seed(self, key: int) -> None:
        seed(key)

    def missed_torch(self) -> bool:
        """Whether user code imported torch within the block, and so may have drawn unseeded."""
        return self._outer.torch is None and _torch_generator() is not None

    def __exit__(self, *error: object) -> None:
        restore(self._outer)


class OwnGenerators(BorrowedGenerators):
    """Global generators that go on from one block to the next, as if in a process of their own."""

    def __init__(self) -> None:
        self._own: States | int | None = None
        """Their states. Until they are drawn from, the key that they were seeded with is enough."""
        self._is_seeded = self.drawn_from = False
        self.drawn_from_later = False
        """Whether a draw came in a later block than the one that had seeded them."""

    def __enter__(self) -> Self:
        super().__enter__()
        self._is_seeded = False
        if isinstance(self._own, int):
            seed(self._own)
        elif self._own:
            restore(self._own)
        return self

    def seed(self, key: int) -> None:
        self.forget()
        self._own, self._is_seeded = key, True
        seed(key)

    def __exit__(self, *error: object) -> None:
        self.note_draws()
        super().__exit__()

    def forget(self) -> None:
        """Notes any draws but keeps no state, for when the next draw follows a `seed`."""
        self._has_drawn()
        self._own = None

    def note_draws(self) -> None:
        if self._own is not None:
            now = capture()
            self._own = now if self._has_drawn(now) else self._own
            restore(now)

    def _has_drawn(self, now: States | None = None) -> bool:
        """Since they were last set. The test may move them."""
        if isinstance(self._own, int):
            has_drawn = drawn_since(self._own, not self.missed_torch())
        else:
            has_drawn = self._own is not None and any(self._own.changed(now or capture()))
        self.drawn_from |= has_drawn
        self.drawn_from_later |= has_drawn and not self._is_seeded
        return has_drawn
