"""Rejects arguments that belong to other libraries, and says what to write instead."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from feedline.common import checks
from feedline.common.objects import is_a

P = ParamSpec("P")
T = TypeVar("T")

_STAND_IN = "feedline.compat.torch.DataLoader"
LOADER_HINTS = {
    "dataset": "pass it first, without a name",
    "num_workers": "use workers=, or leave the choice to Feedline",
    "drop_last": "use last='drop'",
    "collate_fn": "use collate=",
    "pin_memory": "use framework='torch', device='cuda'",
    "sampler": f"use shard='auto', order=fl.Weighted(weights) or {_STAND_IN}",
    "batch_sampler": f"use fl.Budget or {_STAND_IN}",
    "generator": "use seed=",
    "worker_init_fn": "use worker_init=",
    "prefetch_factor": "use prefetch=",
    "persistent_workers": "leave it out, as workers always persist",
}
READ_HINTS = {
    "transform": "call .map(fn) or fl.vision.decode on the result",
    "sep": "use delimiter=",
    "usecols": "use columns=",
}


def with_hints(hints: Mapping[str, str]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that rejects the keywords in `hints`, with one error that gives each hint."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            if fixes := [f"for {name}=, {hints[name]}" for name in keywords if name in hints]:
                raise TypeError(f"Feedline has other arguments: {'; '.join(fixes)}")
            return function(*arguments, **keywords)

        return checked

    return decorate


def require_samples(data: Any, batch_size: Any) -> None:
    is_loader = is_a(data, "DataLoader")
    if is_loader and batch_size is not None and getattr(data, "batch_sampler", None) is not None:
        raise TypeError(
            f"this {checks.name_of(data)} gives batches already, which would be batched again. "
            "Pass its .dataset, or batch_size=None"
        )
