"""Checksums of a few rows at the data's leaves, by which a state notices re-sorted data.

Saved states hold them, so what is sampled must never change. None of the user's maps and no
`__getitem__` of theirs is run, and paths count without their folders, as data moves.
"""

import collections
import contextlib
import dataclasses
import os
import re
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, samples_of
from feedline.batch.compare import checksum
from feedline.batch.structure import layout_of
from feedline.common.objects import is_a
from feedline.common.tensors import from_tensor, is_tensor
from feedline.datasets.epochs import FollowsEpochs, has_own_set_epoch
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.datasets.stored import Dense, Fields, Objects, RaggedRows, Windows
from feedline.datasets.user import UserSource
from feedline.plan import state
from feedline.plan.task import Rows
from feedline.streams.factory import Factory

_LEAVES, _KEYS, _WRAPPERS = 32, 5, 4
_MAPPED_ROWS, _LISTED_ROWS, _READ_ROWS = 32, 16, 4
_VALUES_IN_A_ROW, _VALUES_OF_ROWS, _CHARACTERS = 64, 2**18, 4096
_FILES, _BYTES_AT_AN_END = 4, 2**16
_Mapped = Dense | RaggedRows | Windows
_TEXT = (str, bytes, os.PathLike)
_OF_FILES: "weakref.WeakKeyDictionary[Node, str | None]" = weakref.WeakKeyDictionary()


def fingerprint(data: Any) -> dict[str, str]:
    """A checksum for each kind of leaf, under a key that also says how many it covers.

    data: a node, or a dataset of the user's.
    """
    each_leaf = _leaves(data) if isinstance(data, Node) else _held_by(data, _WRAPPERS)
    found = _spread(list(each_leaf), _LEAVES)
    reads = sum(kind == "files" for kind, _ in found)
    by_kind = collections.defaultdict(list)
    for kind, leaf in found:
        # Bad data fails at its own step, and must not keep a checkpoint from being saved.
        with contextlib.suppress(Exception):
            if text := _checksum(kind, leaf, max(1, _FILES // max(reads, 1))):
                by_kind[kind].append(text)
    kinds = sorted(by_kind, key=lambda kind: (kind.startswith("."), kind))[:_KEYS]
    return {f"{len(by_kind[kind])} {kind}": state.fingerprint(by_kind[kind]) for kind in kinds}


def changed_kinds(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Only equal keys are compared, so data that could be sampled only once is not refused."""
    return [key.partition(" ")[2] for key in now if saved.get(key, now[key]) != now[key]]


def refuse_changed(changed: Sequence[str]) -> None:
    if changed:
        where = " and ".join(f"attribute {k[1:]!r}" if k[0] == "." else k for k in changed)
        raise ValueError(
            f"the data has changed since the state was saved: the dataset's {where} gave other "
            "values. If the rows were sorted or split again, going on would repeat some and miss "
            "others, so build the data as it was. If each row is still in its place, go on with "
            "load_state_dict(state, changed=True)"
        )


def _leaves(root: Node) -> Iterator[tuple[str, Any]]:
    """Each leaf with its kind. A dataset's cache stands for what it was made from."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Fields):  # As in its description, the order of names does not count.
            named = sorted(zip(map(str, node.layout.keys), node.inputs), key=lambda pair: pair[0])
            waiting += [each for _, each in named]
        elif node.inputs:
            waiting += node.built_on if isinstance(node, Source) else node.inputs
        elif isinstance(node, UserSource):
            yield from _held_by(node.data, _WRAPPERS)
        elif isinstance(node, Objects):
            yield "lists", node.values
        # By name, so that a loader of data in memory need not import the readers of files.
        elif is_a(node, "Files") or is_a(node, "StreamedFiles"):
            yield "files", node
        elif isinstance(node, Source):
            yield "arrays" if isinstance(node, _Mapped) else "tables", node
        elif isinstance(node, Factory):
            yield "parts", node


def _held_by(data: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """In a user's dataset and those that it wraps, the attributes with a value for each row."""
    with contextlib.suppress(Exception):  # It is the user's object, and may raise at any look.
        if isinstance(data, FollowsEpochs):
            yield from _leaves(data._node)
        elif _is_column(data):
            yield "lists", data
        elif depth and hasattr(type(data), "__getitem__") and not has_own_set_epoch(data):
            attributes, rows = sorted(vars(data).items()), len(data)
            columns = []
            for name, each in ((n, e) for n, value in attributes for e in _with_items(value, rows)):
                if not _is_column(each):
                    yield from _held_by(each, depth - 1)
                elif getattr(each, "ndim", 1) and len(each) == rows and _tells_rows_apart(each):
                    columns.append((f".{name[:16]}", each))
            # Beside the names of its rows, an array may be a cache that began with any values.
            yield from [pair for pair in columns if _names_rows(_listed(pair[1]))] or columns


def _with_items(value: Any, rows: int) -> list[Any]:
    """A short list or a dict may hold several columns, or several datasets."""
    items = value.values() if type(value) is dict else value
    is_group = type(value) in (dict, list, tuple) and rows != len(value) <= _LEAVES
    return list(items) if is_group else [value]


def _is_column(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or is_tensor(value) or hasattr(type(value), "iloc")
    return is_array or type(value) in (list, tuple, range) or _is_arrow_dataset(value)


def _is_arrow_dataset(value: Any) -> bool:
    """Hugging Face's."""
    return is_a(value, "Dataset") and type(value).__module__.startswith("datasets.")


def _tells_rows_apart(column: Any) -> bool:
    """A dataset's own cache, flags and counters change as it is read, and have equal values."""
    rows = _listed(column)
    return all(row is not None for row in rows) and _are_distinct(rows)


def _names_rows(rows: list[Any]) -> bool:
    return _are_distinct(list(map(_name_of, rows)))


def _are_distinct(rows: list[Any]) -> bool:
    return len(set(map(_of_value, rows))) > max(1, 0.75 * len(rows))


def _checksum(kind: str, leaf: Any, files: int) -> str | None:
    if kind == "files":
        if leaf not in _OF_FILES:
            _OF_FILES[leaf] = None  # After a failure, the files are not asked again.
            _OF_FILES[leaf] = _of_files(leaf, files)
        return _OF_FILES[leaf]
    if isinstance(leaf, Factory):
        # Only the order of the names counts, which a listing of a folder may give otherwise.
        names = [os.fsdecode(each) for each in leaf.parts or () if isinstance(each, _TEXT)]
        return checksum(sorted(range(len(names)), key=names.__getitem__)) if names else None
    if isinstance(leaf, Source):
        return _of_rows(leaf, _MAPPED_ROWS if isinstance(leaf, _Mapped) else _READ_ROWS)
    rows = _listed(leaf)
    return _of_value(list(map(_name_of, rows)) if _names_rows(rows) else rows)


def _name_of(row: Any) -> list[Any]:
    """The text and numbers of a row with text. Its dataset may keep what it loads beside them."""
    fields = [each for each in _fields(row) if not isinstance(each, bytes)] or [row]
    has_text = any(isinstance(each, _TEXT) for each in fields)
    return [each for each in fields if has_text and isinstance(each, (*_TEXT, int, float))]


def _of_files(leaf: Any, count: int) -> str | None:
    """The stored bytes at both ends of a few files, so that nothing is decoded."""
    from feedline.formats.core.source import Files
    from feedline.io.file import File, read_many

    files = leaf.reader.files if isinstance(leaf, Files) else leaf.files
    if isinstance(leaf, Files) and not files:  # Each row is a file, whose name `describe` covers.
        return None if "file" in leaf.reader.schema.values() else _of_rows(leaf, _READ_ROWS)
    # Each end of a remote file costs a page, or the whole file if its server ignores ranges.
    files = _spread(files, 1 if files[0].remote else count)
    starts = [(file, 0) for file in files]
    # A zip member would have to be inflated up to its end.
    starts += [(file, file.size - _BYTES_AT_AN_END) for file in files if type(file) is File]
    pieces = read_many((file, start, _BYTES_AT_AN_END) for file, start in starts if start >= 0)
    return checksum(list(map(zlib.crc32, pieces)))


def _of_rows(leaf: Source, count: int) -> str:
    ids = np.array(_spread(range(len(leaf)), count), np.int64)
    return _of_columns(leaf.take(Rows.by_hand(ids)))


def _of_columns(columns: Columns) -> str:
    if isinstance(columns, Record):
        return checksum(sorted(map(_of_columns, columns.fields)))
    if not isinstance(columns, Slices) or columns.form == "str" or columns.dtype.kind == "U":
        return _of_value(list(samples_of(columns)))
    width, lengths = max(columns.arrays[0][:1].size, 1), columns.lengths
    if lengths is not None:
        most = max(1, _VALUES_IN_A_ROW // width)
        columns = dataclasses.replace(columns, lengths=np.minimum(lengths, most))
    few = columns.pick(slice(None, None, 1 + len(columns) * width // _VALUES_OF_ROWS))
    return checksum([few.joined(), lengths])


def _listed(column: Any) -> list[Any]:
    ids = _spread(range(len(column)), _LISTED_ROWS)
    if _is_arrow_dataset(column):  # In this format it decodes nothing, and runs no transform.
        return list(column.with_format("arrow")[ids].to_pylist())
    if hasattr(column, "iloc"):
        return list(np.asarray(column.iloc[ids]).tolist())
    return [column[index] for index in ids]


def _of_value(value: Any) -> str:
    return checksum(list(_abridged(value)))


def _abridged(value: Any) -> Iterator[Any]:
    """A row's text, numbers and arrays, with only a sample of what is long."""
    value = from_tensor(value.detach().cpu()) if is_tensor(value) else value
    if isinstance(value, np.ndarray):
        value = value.flat[np.array(_spread(range(value.size), _VALUES_IN_A_ROW), np.int64)]
        value = value.tolist() if value.dtype.kind in "OSU" else value
    if isinstance(value, _TEXT):
        text = os.fsdecode(value)[:_CHARACTERS]
        text = re.sub(r"^(\w+://\S*?)\?\S*$", r"\1", text)  # A URL's signature expires.
        yield os.path.basename(text) if os.path.isabs(text) else re.sub(r"^\S*/", "", text)
    elif fields := _fields(value):
        for each in fields:
            yield from _abridged(each)
    else:
        yield value


def _fields(value: Any) -> list[Any]:
    layout = layout_of(value)
    fields = layout.values(value) if layout else value if isinstance(value, list) else ()
    return _spread(fields, _VALUES_IN_A_ROW)


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    """At most so many, evenly spaced from the first to the last."""
    count = min(len(items), most)
    return [items[n * (len(items) - 1) // max(count - 1, 1)] for n in range(count)]
