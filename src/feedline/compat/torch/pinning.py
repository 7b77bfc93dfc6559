"""`pin_memory=True`: where it applies, and how it runs ahead of the loop."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.deliver.backend import Transfer
from feedline.deliver.stage import TransferStage


def is_possible() -> bool:
    """As in PyTorch, nothing is pinned for MPS."""
    return bool(torch.accelerator.is_available() and not torch.backends.mps.is_available())


def stage(convert: Callable[[list[Any]], list[Any]]) -> TransferStage:
    """Converts and pins batches on a thread of its own, for the current CUDA device."""
    return TransferStage(functools.partial(_pin, convert, torch.cuda.current_device()), True)


def _pin(convert: Callable[[list[Any]], list[Any]], device: int, batch: Any) -> Transfer:
    torch.cuda.set_device(device)  # A new thread would open a context on GPU 0.
    pinned = pin_memory(convert([batch])[0])
    return Transfer(lambda: pinned)
