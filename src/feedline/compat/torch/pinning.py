"""`pin_memory=True`: where it applies, and how it runs ahead of the loop."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.deliver.backend import Transfer
from feedline.deliver.stage import TransferStage
from feedline.deliver.transfer import Delivery


def is_possible() -> bool:
    """As in PyTorch, nothing is pinned for MPS. Before 2.6 it has no `accelerator`."""
    devices = getattr(torch, "accelerator", torch.cuda)
    return bool(devices.is_available() and not torch.backends.mps.is_available())


class Pinning(Delivery):
    """With workers and CUDA it pins batches ahead, on a thread. Otherwise the loop's does."""

    def __init__(self, framework: str, has_workers: bool) -> None:
        super().__init__(framework, None, None)
        self._convert, self.transfers = Delivery(framework, None, None), True
        self._runs_ahead = has_workers and torch.cuda.is_available()

    def transfer(self, batch: Any, upcoming: Sequence[Any]) -> Any:
        if not self._runs_ahead:
            return pin_memory(self._convert([batch])[0])
        if self._stage is None:
            begin = functools.partial(_pin, self._convert, torch.cuda.current_device())
            self._stage = TransferStage(begin, True)
        return self._stage.take(batch, upcoming)


def _pin(convert: Delivery, device: int, batch: Any) -> Transfer:
    torch.cuda.set_device(device)  # A new thread would open a context on GPU 0.
    pinned = pin_memory(convert([batch])[0])
    return Transfer(lambda: pinned)
