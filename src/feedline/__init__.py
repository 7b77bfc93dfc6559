"""Fast, exactly resumable training batches for any array framework.

The names below and those of `feedline.compat` are the public API. All else is private.
"""

from feedline.batch.collate import Collate
from feedline.batch.field import Field
from feedline.batch.split import split
from feedline.datasets.combine import concat, zip
from feedline.datasets.dataset import arrays, source, windows
from feedline.datasets.ragged import Ragged
from feedline.datasets.stream import stream
from feedline.deliver.transfer import collate, to_device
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
    "stream",
    "to_device",
    "windows",
    "worker_info",
    "zip",
]
