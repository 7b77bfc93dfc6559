"""Records what a sampler's order depends on, so that an epoch can be drawn again."""

import base64
import contextlib
import copy
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from feedline.common.generators import BorrowedGenerators
from feedline.streams.iterables import has_state


def holders(loader: Any) -> list[Any]:
    """The loader, and its samplers from the outside in."""
    found = [loader]
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None and not any(sampler is each for each in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def has_epoch(holder: Any) -> bool:
    return type(getattr(holder, "epoch", None)) is int


def has_generator(holder: Any) -> bool:
    return isinstance(getattr(holder, "generator", None), torch.Generator)


def _text(state: Any) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _set(generator: Any, text: str) -> None:
    generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))


def own_states(loader: Any) -> list[dict[str, Any]]:
    states = []
    for holder in holders(loader):
        state: dict[str, Any] = {"type": type(holder).__name__}
        if has_generator(holder):
            state["generator"] = _text(holder.generator.get_state())
        if has_epoch(holder):
            state["epoch"] = holder.epoch
        if has_state(holder) and holder is not loader:
            state["own"] = copy.deepcopy(holder.state_dict())
        states.append(state)
    return states


def restore_own(loader: Any, states: list[dict[str, Any]], epochs_too: bool) -> None:
    for holder, state in zip(holders(loader), states):
        if "generator" in state:
            _set(holder.generator, state["generator"])
        if "epoch" in state and epochs_too:
            holder.epoch = state["epoch"]
        if "own" in state:
            holder.load_state_dict(copy.deepcopy(state["own"]))


def capture() -> tuple[Any, Any, Any]:
    """The global generators, as `as_saved` takes them. Few epochs are saved, so that can wait."""
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def as_saved(captured: tuple[Any, Any, Any]) -> dict[str, Any]:
    of_torch, (name, words, *rest), (version, state, spare) = captured
    return {
        "torch": _text(of_torch),
        "numpy": [name, np.asarray(words).tolist(), *rest],
        "random": [version, list(state), spare],
    }


def global_states() -> dict[str, Any]:
    return as_saved(capture())


def set_globals(states: dict[str, Any]) -> None:
    _set(torch.default_generator, states["torch"])
    np.random.set_state(tuple(states["numpy"]))
    version, state, spare = states["random"]
    random.setstate((version, tuple(state), spare))


@contextlib.contextmanager
def with_globals(states: dict[str, Any]) -> Iterator[None]:
    """Sets the global generators for a `with` block, and then puts the caller's states back."""
    with BorrowedGenerators():
        set_globals(states)
        yield


def checksum(keys: Any) -> int:
    plain = (key.tolist() if hasattr(key, "tolist") else key for key in keys)
    return zlib.crc32(
        ascii([key for key in plain if isinstance(key, int | str | list | tuple)]).encode()
    )
