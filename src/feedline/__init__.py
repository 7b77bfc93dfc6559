"""Fast, exactly resumable training batches for any array framework.

The names below and those of `feedline.compat` are the public API. All else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Each is imported on first use, so that a program pays only for what it needs.
_HOMES = {
    "Budget": "plan.budget",
    "CausalLM": "batch.causal_lm",
    "Collate": "batch.collate",
    "Field": "batch.field",
    "Loader": "loader",
    "Ragged": "datasets.ragged",
    "Skip": "common.skip",
    "Weighted": "plan.order",
    "read": "formats.core.read",
    "split": "batch.split",
    "table": "formats.tables.frames",
    "tokenize": "text.transform",
    "worker_info": "execute.context",
    **{name: name for name in ("audio", "video", "vision")},
    **dict.fromkeys(("Stream", "stream"), "streams.stream"),
    **dict.fromkeys(("Dataset", "arrays", "source", "windows"), "datasets.dataset"),
    **dict.fromkeys(("collate", "to_device"), "deliver.transfer"),
    **dict.fromkeys(("concat", "mix", "zip"), "streams.combine"),
}

if TYPE_CHECKING:
    from feedline import audio, video, vision
    from feedline.batch.causal_lm import CausalLM
    from feedline.batch.collate import Collate
    from feedline.batch.field import Field
    from feedline.batch.split import split
    from feedline.common.skip import Skip
    from feedline.datasets.dataset import Dataset, arrays, source, windows
    from feedline.datasets.ragged import Ragged
    from feedline.deliver.transfer import collate, to_device
    from feedline.execute.context import worker_info
    from feedline.formats.core.read import read
    from feedline.formats.tables.frames import table
    from feedline.loader import Loader
    from feedline.plan.budget import Budget
    from feedline.plan.order import Weighted
    from feedline.streams.combine import concat, mix, zip
    from feedline.streams.stream import Stream, stream
    from feedline.text.transform import tokenize
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            hint = ". Use Loader, or feedline.compat.torch.DataLoader" * (name == "DataLoader")
            raise AttributeError(f"module 'feedline' has no attribute {name!r}{hint}")
        home = importlib.import_module(f"feedline.{_HOMES[name]}")
        globals()[name] = home if name == _HOMES[name] else getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__all__ = [
    "Budget",
    "CausalLM",
    "Collate",
    "Dataset",
    "Field",
    "Loader",
    "Ragged",
    "Skip",
    "Stream",
    "Weighted",
    "arrays",
    "audio",
    "collate",
    "concat",
    "mix",
    "read",
    "source",
    "split",
    "stream",
    "table",
    "to_device",
    "tokenize",
    "video",
    "vision",
    "windows",
    "worker_info",
    "zip",
]
