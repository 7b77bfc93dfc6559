"""Walks a batch and hands each field to the framework, on the device or on the host."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

import numpy as np

from feedline.batch.collate import Collate
from feedline.batch.field import Field, Options, Rule, root_rule
from feedline.batch.structure import RaggedBatch, is_list_of_fields, layout_of, leaves, map_leaves
from feedline.common import checks
from feedline.deliver.backend import Backend, framework_of

_PACKAGES = {"torch": "torch", "jax": "jax", "paddle": "paddlepaddle", "cupy": "cupy-cuda12x"}


def _backend(framework: str, device: Any) -> Backend:
    if checks.one_of("framework", framework, ("numpy", *_PACKAGES)) == "numpy":
        return Backend(device)
    checks.needs(framework, f"framework={framework!r}", _PACKAGES[framework])
    module = importlib.import_module(f"feedline.deliver.{framework}")
    backend: Backend = getattr(module, framework.capitalize())(device)
    return backend


class Delivery:
    """A loader's batches to its framework, with the next one's transfer begun a step early."""

    def __init__(self, framework: str, device: Any, rule: Rule | None) -> None:
        self._backend = _backend(framework, device)
        self._rule = rule or root_rule({}, None)
        self._staged: tuple[Any, Callable[[], Any]] | None = None
        self.transfers, self.shard = self._backend.transfers, self._backend.shard

    def __call__(self, batches: list[Any]) -> list[Any]:
        if type(self._backend) is Backend:
            return batches
        if not self.transfers and not self._rule.keeps_lists:
            return [_on_host(self._backend.on_host, batch) for batch in batches]
        return list(map(self._finish, batches))

    def stage(self, upcoming: list[Any]) -> None:
        """Begins the transfer of the first of these, if there is one."""
        # An error comes again when the batch is due.
        with contextlib.suppress(Exception):
            self._staged = upcoming[0], _begin(self._backend, upcoming[0], self._rule)

    def drop_staged(self) -> None:
        self._staged = None

    def _finish(self, batch: Any) -> Any:
        staged = self._staged
        if staged is None or staged[0] is not batch:
            return _begin(self._backend, batch, self._rule)()
        self._staged = None
        return staged[1]()


def _on_host(convert: Callable[[Any], Any], batch: Any) -> Any:
    kind = type(batch)
    if (kind is tuple or kind is list) and set(map(type, batch)) == {np.ndarray}:
        return kind(map(convert, batch))  # the usual batch, without the general walk
    return map_leaves(convert, batch)


def _begin(backend: Backend, batch: Any, rule: Rule) -> Callable[[], Any]:
    def convert() -> Any:
        if is_list_of_fields(batch) and rule.stack is not False:
            return list(_walk(backend, tuple(batch), rule, True))
        return _walk(backend, batch, rule, True)

    return backend.begin(convert)


def _walk(backend: Backend, node: Any, rule: Rule, has_rows: bool) -> Any:
    if type(node) is list:
        if rule.stack is False and has_rows and rule.to_device:
            node = list(map(_numbers_as_array, node))
        return [_walk(backend, item, rule, False) for item in node]
    layout = layout_of(node)
    if layout is None:
        return backend.on_device(node, rule, has_rows) if rule.to_device else backend.on_host(node)
    if layout.kind is RaggedBatch:
        return RaggedBatch(*(_walk(backend, part, rule, False) for part in node))
    fields = zip(rule.children(layout), layout.values(node))
    return layout.rebuild(node, [_walk(backend, value, child, has_rows) for child, value in fields])


def _numbers_as_array(row: Any) -> Any:
    """An unstacked row that is a list of numbers must be an array to go to a device."""
    numbers = type(row) is list and row and all(type(v) in (int, float, bool) for v in leaves(row))
    return Collate()([(row,)])[0][0] if numbers else row


def _move(batch: Any, device: Any, framework: str | None, rule: Rule) -> Any:
    if framework is None:
        found = map(framework_of, [device, *leaves(batch)])
        framework = next(filter(None, found), "numpy")
    return _begin(_backend(framework, device), batch, rule)()


def to_device(batch: Any, device: Any, framework: str | None = None) -> Any:
    """The nested batch with its arrays as `framework`'s, on `device`. Other values stay.

    By default the framework is the device's, or else that of the batch's arrays.
    """
    return _move(batch, device, framework, root_rule({}, None))


def collate(
    samples: Iterable[Any],
    *,
    fields: Mapping[Any, Field] | None = None,
    device: Any = None,
    framework: str | None = None,
    **options: Unpack[Options],
) -> Any:
    """One batch from a list of samples, with the options of `Collate`, optionally on a device."""
    collator = Collate(fields=fields, **options)
    batch = collator(samples)
    if device is None and framework in (None, "numpy"):
        return batch
    return _move(batch, device, framework, collator._rule)
