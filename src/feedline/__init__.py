"""Fast, exactly resumable training batches for any array framework.

The names below and those of `feedline.compat` are the public API. All else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.batch.collate import Collate
from feedline.batch.field import Field
from feedline.batch.split import split
from feedline.datasets.combine import concat, mix, zip
from feedline.datasets.dataset import arrays, source, windows
from feedline.datasets.ragged import Ragged
from feedline.datasets.stream import stream
from feedline.deliver.transfer import collate, to_device
from feedline.execute.context import worker_info
from feedline.loader import Loader
from feedline.plan.budget import Budget
from feedline.plan.order import Weighted
from feedline.skipping import Skip

if TYPE_CHECKING:
    from feedline import vision
    from feedline.formats.read import read
else:

    def __getattr__(name: str) -> Any:
        # Imported on first use, so that programs which need neither don't wait for them.
        if name == "vision":
            return importlib.import_module("feedline.vision")
        if name == "read":
            return importlib.import_module("feedline.formats.read").read
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")


__all__ = [
    "Budget",
    "Collate",
    "Field",
    "Loader",
    "Ragged",
    "Skip",
    "Weighted",
    "arrays",
    "collate",
    "concat",
    "mix",
    "read",
    "source",
    "split",
    "stream",
    "to_device",
    "vision",
    "windows",
    "worker_info",
    "zip",
]
