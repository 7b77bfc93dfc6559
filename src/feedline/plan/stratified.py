"""Random parts that each have the labels in the proportions of the whole."""

from typing import Any

import numpy as np

from feedline import _native
from feedline.common.tensors import Array, Ids


def stratified(labels: Any, counts: Ids, key: int) -> list[Ids]:
    """The ids of each part, in random order. Part p has exactly `counts[p]` of them."""
    labels, length = np.asarray(labels), int(counts.sum())
    if labels.shape[:1] != (length,):
        raise ValueError(
            f"stratify needs a field, or a label for each of the {length} rows, "
            f"not an array of shape {labels.shape}"
        )
    if not length:
        return [np.empty(0, np.int64) for _ in counts]
    ids = _native.permute(key, length, np.arange(length, dtype=np.int64))
    # The rows stand in a line, label by label, and the parts take evenly spaced turns along it.
    line = _first_places(labels[ids]).argsort(kind="stable")
    turns = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    parts = np.empty(length, np.int64)
    parts[line] = np.arange(len(counts)).repeat(counts)[turns.argsort(kind="stable")]
    return [ids[parts == part] for part in range(len(counts))]


def _first_places(labels: Array) -> Ids:
    """Where each row's label first occurs, so that what the labels are called plays no part."""
    if labels.dtype.hasobject:
        firsts: dict[str, int] = {}
        keys = (repr(each.tolist() if hasattr(each, "tolist") else each) for each in labels)
        return np.array([firsts.setdefault(key, n) for n, key in enumerate(keys)], np.int64)
    axis = 0 if labels.ndim > 1 else None
    _, places, which = np.unique(labels, return_index=True, return_inverse=True, axis=axis)
    return places[which.reshape(-1)].astype(np.int64)
