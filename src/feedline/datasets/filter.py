"""The rows of a dataset that a predicate keeps."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.batch.columns import Columns
from feedline.common.tensors import Ids
from feedline.datasets.indexing import Selected
from feedline.datasets.maps import mask_of
from feedline.datasets.scan import integers_of, scan, seeded
from feedline.datasets.source import NO_IDS, Source
from feedline.plan.task import Rows


def filtered(pred: Callable[[Any], Any], batched: bool, workers: Any, parent: Source) -> Selected:
    if batched:
        finish = functools.partial(_kept, pred, parent)
        found = scan(parent, "filter", finish, workers, is_located=True, is_users=True)
        ids = np.concatenate([NO_IDS, *found])
    else:
        mask = integers_of(parent, "filter", lambda sample: bool(pred(sample)), pred, workers)
        ids = np.flatnonzero(mask).astype(np.int64)
    return Selected(parent, ids, functools.partial(filtered, pred, batched, workers))


def _kept(pred: Callable[[Any], Any], parent: Source, rows: Rows, columns: Columns) -> Ids:
    with seeded(-1 - int(rows.ids[0])):
        return rows.ids.compress(mask_of(pred, parent, rows, columns))
