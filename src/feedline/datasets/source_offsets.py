"""Saves each source's epoch and offset, so that a changed mix or appended files can resume.

The offsets are part of the saved state. docs/architecture.md lists their keys.
"""

import base64
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.common.tensors import Ids
from feedline.datasets.appended import Grown, earlier, leaves
from feedline.datasets.mixed import Mix, Start
from feedline.datasets.source import Mapped, Source
from feedline.plan.state import fingerprint, other_change
from feedline.plan.task import Rows

_MOST_READS = 8  # Of one dataset, so that the state stays small.
_NONE = np.empty(0, np.int64)
_FACTS: "weakref.WeakKeyDictionary[Source, tuple[str, list[Any]]]" = weakref.WeakKeyDictionary()


class Continued(NamedTuple):
    """A dataset that resumes from saved offsets, and the epoch and position that it resumes at."""

    node: Source
    epoch: int
    position: int
    delivered: Ids = _NONE


def mix_under_maps(node: Source) -> Mix | None:
    while isinstance(node, Mapped):
        node = node.inputs[0]
    return node if isinstance(node, Mix) else None


def can_grow(node: Source) -> bool:
    return bool(_facts(node.inputs[1] if isinstance(node, Grown) else node)[1])


def offsets(
    node: Source, seed: int, epoch: int, position: int, delivered: Ids = _NONE
) -> dict[str, Any]:
    """`delivered` lists the later rows that a `Budget` has delivered, counted from the position."""
    saved: dict[str, Any] = {"at": [epoch, position]}
    if mix := mix_under_maps(node):
        sources = _of_sources(mix, seed, epoch, position, delivered)
        return {**saved, "maps": _maps(node), "sources": {**mix.left_out, **sources}}
    until = int(node.places(epoch, position + delivered[-1:])[0][0]) if len(delivered) else epoch
    if isinstance(node, Grown):
        until = until if epoch > node.until else node.until
        node = node.inputs[epoch > node.until]
    saved["is"], extents = _facts(node)
    until = until if until > epoch else 0
    optional = {"files": extents, "until": until, "delivered": _to_bits(delivered)}
    return saved | {key: value for key, value in optional.items() if value}


def _of_sources(mix: Mix, seed: int, epoch: int, position: int, delivered: Ids) -> dict[str, Any]:
    epochs, ids = mix.places(epoch, position + delivered)
    which, counts = mix.counts(Rows(ids, epochs, ids, seed))
    given, sources = mix.given(seed, epoch, position), {}
    for index, (name, part, start) in enumerate(zip(mix.names, mix.inputs, mix.starts)):
        offset = start.offsets(given[index : index + 1])
        (cycle,), (at,) = part.places(start.cycle, start.position + offset)
        later = np.concatenate([start.delivered, start.offsets(counts[which == index])]) - offset
        own = offsets(part, start.seed(seed), int(cycle), int(at), np.sort(later[later >= 0]))
        sources[name] = {"number": start.number, **own}
    return sources


def continued(node: Source, saved: Mapping[str, Any], seed: int, name: str) -> Continued:
    """Refuses any change but those of a mix, and appended files."""
    epoch, position = saved["at"]
    if "sources" in saved:
        if not (mix := mix_under_maps(node)) or _maps(node) != saved["maps"]:
            raise other_change(f"{name} is no longer a mix with the same maps after it")
        if position >= len(mix):
            epoch, position = epoch + 1, 0
        mix = _continued_mix(mix, saved["sources"], seed, epoch, position)
        return Continued(_under_maps(node, mix), epoch, position)
    delivered = _from_bits(saved.get("delivered", ""))
    if identity(node) != saved["is"]:
        extents = iter(saved.get("files", ()))

        def shorten(leaf: Source) -> Source | None:
            extent = leaf.extent() and next(extents, None)
            return leaf.at_extent(extent) if extent else leaf

        before = earlier(node, shorten)
        if before is None or identity(before.node) != saved["is"]:
            raise other_change(f"{name} has changed otherwise than by files added after its last")
        if position or len(delivered):
            node = Grown(before, node, saved.get("until", epoch))
    return Continued(node, epoch, position, delivered)


def _continued_mix(mix: Mix, saved: Mapping[str, Any], seed: int, epoch: int, position: int) -> Mix:
    unused = max(each["number"] for each in saved.values()) + 1
    parts, starts = [], []
    for name, part, given in zip(mix.names, mix.inputs, mix.given(seed, epoch, position).tolist()):
        if name in saved:
            start = Start(saved[name]["number"], given)
            part, cycle, at, delivered = continued(part, saved[name], start.seed(seed), repr(name))
            starts.append(start._replace(cycle=cycle, position=at, delivered=delivered))
        else:
            starts.append(Start(unused, given))
            unused += 1
        parts.append(part)
    return mix.continued(parts, starts, {k: v for k, v in saved.items() if k not in mix.names})


def _under_maps(node: Source, mix: Mix) -> Source:
    if isinstance(node, Mapped):
        return Mapped(_under_maps(node.inputs[0], mix), node.transform)
    return mix


def _maps(node: Source) -> str:
    names = []
    while isinstance(node, Mapped):
        names.append(node.transform.name)
        node = node.inputs[0]
    return fingerprint(*names)


def identity(node: Source) -> str:
    return _facts(node)[0]


def _facts(node: Source) -> tuple[str, list[Any]]:
    """What identifies the rows and their shuffle, and the extent of each `read` in them."""
    if node not in _FACTS:
        blocks = node.traits.blocks
        extents = list(filter(None, (leaf.extent() for leaf in leaves(node))))
        text = fingerprint(len(node), node.describe(), blocks and blocks.name)
        _FACTS[node] = text, extents if len(extents) <= _MOST_READS else []
    text, extents = _FACTS[node]
    return text, [list(each) for each in extents]


def _to_bits(rows: Ids) -> str:
    marks = np.zeros(rows.max(initial=-1) + 1, np.bool_)
    marks[rows] = True
    return base64.b64encode(np.packbits(marks).tobytes()).decode()


def _from_bits(bits: str) -> Ids:
    marks = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8))
    return np.flatnonzero(marks).astype(np.int64)
