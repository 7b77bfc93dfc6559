"""Replaces the samples that raise with filler."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline.batch.columns import samples_of
from feedline.common.errors import is_unskippable
from feedline.common.skip import Skip as Skip  # Older pickles look for it here.
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.plan.task import Rows, Skipped, joined

_ROUNDS = 3
_NEIGHBOURS = 64


def note_skipped(known: dict[str | int, Skipped], skipped: Iterable[Skipped], limit: int) -> None:
    """A sample that fails in every epoch counts once."""
    new = {key: each for each in skipped if (key := each.path or each.id) not in known}
    if len(known) + len(new) > limit:
        last = [*new.values()][limit - len(known)]
        raise RuntimeError(
            f"more samples are bad than fl.Skip({limit}) allows. The latest is "
            f"sample {last.id}{f' ({last.path})' * bool(last.path)}, with {last.error}. "
            "The others are in loader.stats().skipped"
        )
    known.update(new)


def _error_of(source: Node, row: Rows) -> Exception | None:
    try:
        list(samples_of(source.take(row)))
    except (ImportError, MemoryError):  # These are not the sample's fault.
        raise
    except Exception as error:
        if is_unskippable(error):
            raise
        return error
    return None


def collated_without_bad_rows(
    source: Node,
    rows: Rows,
    spares: Rows | None,
    collate: Callable[[Rows], Any],
    error: Exception,
) -> tuple[Any, dict[int, Skipped]]:
    """The batch of rows that raised `error`, with filler for the bad ones, and those by row.

    The filler is the batch's first good row. Failing that it is a later id, or one of `spares`.
    """
    if is_unskippable(error):
        raise error
    skipped: dict[int, Skipped] = {}
    each = list(rows.singly())
    for _ in range(_ROUNDS):  # A failure may come and go.
        for index, row in enumerate(each):
            if index not in skipped and (failure := _error_of(source, row)):
                skipped[index] = source.skipped(row, failure)
        good = (row for index, row in enumerate(each) if index not in skipped)
        others = (row for row in _others(source, each[0], spares) if not _error_of(source, row))
        if (filler := next(itertools.chain(good, others), None)) is None:
            error.add_note("It cannot be skipped, as no good sample is at hand to stand in for it")
            break
        try:
            return collate(
                joined([filler if n in skipped else row for n, row in enumerate(each)])
            ), skipped
        except Exception as again:
            error = again
    raise error


def _others(source: Node, row: Rows, spares: Rows | None) -> Iterator[Rows]:
    if spares is not None:
        return spares.singly()
    length = len(source) if isinstance(source, Source) else 0
    return (row.at((row.ids + step) % length) for step in range(1, min(_NEIGHBOURS, length)))
