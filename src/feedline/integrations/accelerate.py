"""Feedline's loaders in an Accelerate loop."""

import sys
from typing import Any

from feedline.common import checks
from feedline.integrations._prepared import PreparedLoader
from feedline.loader import Loader

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Any) -> Any:
    """The loader as `accelerator` must see it. Loop over the result, which has its methods.

    `accumulate` then steps at an epoch's end, and `save_state` holds every rank's position. For
    an `fl.Loader`, `gather_for_metrics` gives each sample once and in order.

    accelerator: the `Accelerator`.
    loader: an `fl.Loader`, with `shard="auto"` and the accelerator's device. Or the stand-in
        `DataLoader`, whose sampler or dataset must split the data among the ranks.
    """
    if not hasattr(accelerator.gradient_state, "_add_dataloader"):
        raise ImportError(
            "this version of Accelerate lacks a part that Feedline needs. Version 1.16 has it"
        )
    stand_in = sys.modules.get("feedline.compat.torch.dataloader")
    if stand_in and isinstance(loader, stand_in.DataLoader):
        from feedline.integrations._prepared_stand_in import PreparedStandIn

        return PreparedStandIn(accelerator, loader)
    if not isinstance(loader, Loader):
        raise TypeError(
            f"prepare takes an fl.Loader or Feedline's DataLoader, not {checks.brief(loader)}. "
            "Pass other loaders to accelerator.prepare"
        )
    prepared = PreparedLoader(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared
