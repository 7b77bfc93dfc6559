"""Finds the image columns and the readable rows of a dataset, for the commands."""

import re
from typing import Any

import numpy as np

from feedline.batch.columns import samples_of
from feedline.common.tensors import Ids
from feedline.datasets.dataset import Dataset
from feedline.formats.core.detection import by_name
from feedline.formats.core.source import Files
from feedline.formats.core.table import Table, pick
from feedline.formats.media.images import is_image

_PIXELS = re.compile(r"uint8\[\d+,\d+(,[134])?\]")


def files_of(data: Dataset) -> Files:
    assert isinstance(data._node, Files)
    return data._node


def readable_rows(ids: Ids, table: Table) -> Ids:
    codes = table.faults.codes
    return np.arange(len(ids), dtype=np.int64) if codes is None else np.flatnonzero(codes == 0)


def without_advice(problem: str) -> str:
    return problem.partition(". Give ")[0]


def values(table: Table, name: str, rows: Ids) -> list[Any]:
    return list(samples_of(pick([table.columns[name]], np.zeros_like(rows), rows)))


def encoded_columns(files: Files) -> list[str]:
    """Those of bytes, or of Hugging Face's structs."""
    schema = files.reader.schema
    return [name for name, kind in schema.items() if re.match(r"bytes$|\{.*\bbytes: bytes", kind)]


def first_heads(files: Files, name: str) -> list[bytes]:
    """How the first few values of an encoded column begin."""
    narrow = files.narrowed(name)
    assert isinstance(narrow, Files)
    first = [
        value
        for ids, table in narrow.sweep(1)
        for value in values(table, name, readable_rows(ids, table)[:16])
    ]
    return [((each["bytes"] if isinstance(each, dict) else each) or b"")[:512] for each in first]


def image_columns(files: Files, decoded_too: bool = False) -> list[str]:
    """The columns that hold images, judged by their names or their first values."""
    schema = files.reader.schema
    found = {name for name, kind in schema.items() if decoded_too and _PIXELS.fullmatch(kind)}
    for name in encoded_columns(files):
        is_named = name == "image" or by_name(f".{name}") == "images"
        is_other = by_name(f"a.{name}", last_resorts=True)
        if is_named or (not is_other and any(map(is_image, first_heads(files, name)))):
            found.add(name)
    return [name for name in schema if name in found]
