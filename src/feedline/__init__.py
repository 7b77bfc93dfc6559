"""Fast, exactly resumable training batches for any array framework.

The names below are the public API. Every submodule is private.
"""

from feedline.batch.collate import Collate, collate
from feedline.batch.field import Field
from feedline.batch.split import split
from feedline.datasets.dataset import arrays, concat, source, windows, zip
from feedline.datasets.ragged import Ragged
from feedline.execute.context import worker_info
from feedline.loader import Loader
from feedline.plan.order import Weighted

__all__ = [
    "Collate",
    "Field",
    "Loader",
    "Ragged",
    "Weighted",
    "arrays",
    "collate",
    "concat",
    "source",
    "split",
    "windows",
    "worker_info",
    "zip",
]
