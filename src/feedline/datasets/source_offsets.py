"""Saves each source's epoch and offset, so that a changed mix or appended files can resume.

The offsets are part of the saved state. docs/reference/stored-formats.md lists their keys.
"""

import base64
import copy
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.common.tensors import Ids
from feedline.datasets.appended import Grown
from feedline.datasets.source import NO_IDS, Mapped, Source
from feedline.plan.state import fingerprint, other_change

_MOST_EXTENTS = 16  # Of one dataset, so that the state stays small.
_FACTS: "weakref.WeakKeyDictionary[Source, tuple[str, list[Any]]]" = weakref.WeakKeyDictionary()


class Continued(NamedTuple):
    """A dataset that resumes from saved offsets, and the epoch and position that it resumes at."""

    node: Source
    epoch: int
    position: int
    delivered: Ids = NO_IDS


def mix_under_maps(node: Source) -> bool:
    return node.traits.shuffles_itself


def can_grow(node: Source) -> bool:
    return not mix_under_maps(node) and bool(_facts(node)[1])


def offsets(
    node: Source, seed: int, epoch: int, position: int, delivered: Ids = NO_IDS
) -> dict[str, Any]:
    """`delivered` lists the later rows that a `Budget` has delivered, counted from the position."""
    if mix_under_maps(node):
        return node.offsets(seed, epoch, position, delivered) | {"maps": _maps(node)}
    until = int(node.places(epoch, position + delivered[-1:])[0][0]) if len(delivered) else epoch
    if isinstance(node, Grown):
        until = until if epoch > node.until else node.until
        node = node.inputs[epoch > node.until]
    name, extents = _facts(node)
    optional = {
        "files": copy.deepcopy(extents),
        "until": until if until > epoch else 0,
        "delivered": _to_bits(delivered),
    }
    saved = {"at": [epoch, position], "is": name} | node.offsets(seed, epoch, position, delivered)
    return saved | {key: value for key, value in optional.items() if value}


def continued(node: Source, saved: Mapping[str, Any], seed: int, name: str) -> Continued:
    """Refuses any change but those of a mix, and appended files."""
    epoch, position = saved["at"]
    if "sources" in saved:
        if not mix_under_maps(node) or _maps(node) != saved["maps"]:
            raise other_change(f"{name} is no longer a mix with the same maps after it")
        at = (epoch, position) if position < len(node) else (epoch + 1, 0)
        return Continued(node.resume_from({**saved, "at": at}, seed), *at)
    before, delivered = None, _from_bits(saved.get("delivered", ""))
    if identity(node) != saved["is"]:
        before = node.earlier(list(saved.get("files", ())))
        if before is None or identity(before.node) != saved["is"]:
            raise _refusal(name, saved)
        before = before if position or len(delivered) else None
    if "inputs" in saved:  # Its mixes may have been read in any order, so they end their epoch.
        if before:
            before = before._replace(node=before.node.resume_from(saved, seed))
        later = before.node.offsets(seed, epoch + 1, 0, NO_IDS) if before else saved
        node = node.resume_from(later, seed)
    node = Grown(before, node, saved.get("until", epoch)) if before else node
    return Continued(node, epoch, position, delivered)


def _refusal(name: str, saved: Mapping[str, Any]) -> ValueError:
    what = f"{name} has changed otherwise than by files added after its last"
    if "inputs" in saved:
        what += ". To drop a source of a mix, let only maps follow it"
    elif any(len(each) == 3 for each in saved.get("files", ())):
        what += (
            ". An earlier release saved the state, without the files' folders. If only those tell "
            "the files apart, first load it with the data as it was, and save it again"
        )
    return other_change(what)


def _maps(node: Source) -> str:
    names = []
    while isinstance(node, Mapped):
        names.append(node.transform.name)
        node = node.inputs[0]
    return fingerprint(*names)


def identity(node: Source) -> str:
    return _facts(node)[0]


def _facts(node: Source) -> tuple[str, list[Any]]:
    """What identifies the rows and their shuffle, and the extents of their reads and mixes."""
    if node not in _FACTS:
        blocks, extents = node.traits.blocks, node.extents()
        text = fingerprint(len(node), node.describe(), blocks and blocks.name)
        _FACTS[node] = text, extents if len(extents) <= _MOST_EXTENTS else []
    return _FACTS[node]


def _to_bits(rows: Ids) -> str:
    marks = np.zeros(rows.max(initial=-1) + 1, np.bool_)
    marks[rows] = True
    return base64.b64encode(np.packbits(marks).tobytes()).decode()


def _from_bits(bits: str) -> Ids:
    marks = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8))
    return np.flatnonzero(marks).astype(np.int64)
