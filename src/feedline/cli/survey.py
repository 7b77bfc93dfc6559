"""What the commands want to know of the data."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.batch.columns import samples_of
from feedline.datasets.dataset import Dataset
from feedline.formats.kinds import is_image
from feedline.formats.source import Files
from feedline.formats.table import Table, pick
from feedline.tensors import Ids


def files_of(data: Dataset) -> Files:
    assert isinstance(data._source, Files)
    return data._source


def sound_rows(ids: Ids, table: Table) -> Ids:
    codes = table.faults.codes
    return np.arange(len(ids), dtype=np.int64) if codes is None else np.flatnonzero(codes == 0)


def values(table: Table, name: str, rows: Ids) -> list[Any]:
    return list(samples_of(pick([table.columns[name]], np.zeros_like(rows), rows)))


def image_columns(files: Files) -> Iterator[str]:
    """Those that hold encoded images, going by their first values."""
    names = [name for name, kind in files.reader.schema.items() if "bytes" in kind]
    if files.format == "images" or not names:
        yield from names
        return
    for (ids, table), name in itertools.product(files.sweep(1), names):
        for value in values(table, name, sound_rows(ids, table)[:16]):
            data = value.get("bytes") if isinstance(value, dict) else value
            if isinstance(data, bytes) and is_image(data):
                yield name
                break
