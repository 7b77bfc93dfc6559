"""Walks a batch and hands each field to the framework, on the device or on the host."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from feedline.batch.collate import Collate
from feedline.batch.field import Field, Options, Rule, root_rule
from feedline.batch.structure import RaggedBatch, is_list_of_fields, layout_of, leaves, map_leaves
from feedline.common import checks
from feedline.deliver.backend import Backend, Transfer, framework_of
from feedline.deliver.stage import TransferStage

_PACKAGES = {"torch": "torch", "jax": "jax", "paddle": "paddlepaddle", "cupy": "cupy-cuda12x"}


def _backend(framework: str, device: Any) -> Backend:
    if checks.one_of("framework", framework, ("numpy", *_PACKAGES)) == "numpy":
        return Backend(device)
    checks.needs(framework, f"framework={framework!r}", _PACKAGES[framework])
    module = importlib.import_module(f"feedline.deliver.{framework}")
    backend: Backend = module.backend_for(device)
    return backend


class Delivery:
    """Hands a loader's batches to its framework. Those for a device go through a stage."""

    def __init__(self, framework: str, device: Any, rule: Rule | None) -> None:
        if isinstance(framework, str) and framework == "numpy":
            framework = framework_of(device) or framework
        self._backend = self._bound = _backend(framework, device)
        self._arguments = framework, device, rule
        self._rule = rule or root_rule({}, None)
        self._stage: TransferStage | None = None
        self.transfers, self.shard = self._backend.transfers, self._backend.shard
        self.converts = type(self._backend) is not Backend

    def __reduce__(self) -> Any:
        return Delivery, self._arguments

    def __call__(self, batches: list[Any]) -> list[Any]:
        """Converts the batches now, on this thread."""
        backend = self._backend
        if not self.converts:
            return batches
        if self.transfers or self._rule.keeps_lists:
            return [_begin(backend.bound(False), self._rule, each).finish() for each in batches]
        return backend.outside_modes(lambda: [_on_host(backend.on_host, each) for each in batches])

    def bind(self) -> None:
        """Takes the device that is current now, for all batches until the next call."""
        bound = self._backend.bound(True)
        if bound.device != self._bound.device:
            self.close()
        self._bound = bound

    def transfer(self, batch: Any, upcoming: Sequence[Any]) -> Any:
        """The batch on the device. The transfers of the first upcoming ones are begun too."""
        if self._stage is None:
            begin = functools.partial(_begin, self._bound, self._rule)
            self._stage = TransferStage(begin, self._bound.in_background)
        return self._stage.take(batch, upcoming)

    def close(self) -> None:
        stage, self._stage = self._stage, None
        if stage:
            stage.close()


def _on_host(convert: Callable[[Any], Any], batch: Any) -> Any:
    kind = type(batch)
    if (kind is tuple or kind is list) and set(map(type, batch)) == {np.ndarray}:
        return kind(map(convert, batch))  # the usual batch, without the general walk
    return map_leaves(convert, batch)


def _begin(backend: Backend, rule: Rule, batch: Any) -> Transfer:
    def convert() -> Any:
        if is_list_of_fields(batch) and rule.stack is not False:
            return list(_walk(backend, tuple(batch), rule, True))
        return _walk(backend, batch, rule, True)

    return backend.begin(lambda: backend.outside_modes(convert))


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
    return _begin(_backend(framework, device).bound(False), rule, batch).finish()


def to_device(batch: Any, device: Any, framework: str | None = None) -> Any:
    """A nested batch with its numeric arrays on a device. Other values stay as they are.

    batch: any nesting of arrays.
    device: one of the framework's devices, its name, or a JAX sharding.
    framework: "numpy", "torch", "jax", "paddle" or "cupy". By default it is the device's, or else
        that of the batch's arrays.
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
    """One batch from a list of samples, without a loader.

    samples: the list. They must all have the same structure.
    fields, options: as for `Collate`.
    device, framework: as for `to_device`.
    """
    collator = Collate(fields=fields, **options)
    batch = collator(samples)
    if device is None and framework in (None, "numpy"):
        return batch
    return _move(batch, device, framework, collator._rule)
