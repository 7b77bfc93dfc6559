"""Hands batches to a framework."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from feedline import checks

FRAMEWORKS = ("numpy", "torch")


def choose_delivery(framework: str) -> Callable[[list[Any]], list[Any]]:
    if checks.one_of("framework", framework, FRAMEWORKS) == "numpy":
        return list
    try:
        importlib.import_module(framework)
    except ImportError as error:
        raise ImportError(
            f"framework={framework!r} needs that package: pip install torch"
        ) from error
    from feedline.batch.structure import map_leaves
    from feedline.deliver.torch import convert

    return functools.partial(map_leaves, convert)
