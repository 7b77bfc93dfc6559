"""Replaces the samples that raise with filler."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline.batch.columns import samples_of
from feedline.common import checks
from feedline.datasets.base import Source
from feedline.datasets.streamed import Sift, Sifted
from feedline.plan.task import Rows, Skipped, joined

_ROUNDS = 3
_NEIGHBOURS = 64


class Skip:
    """`on_error=Skip(limit)` puts marked filler in place of a sample that raises.

    It is an error once more than `limit` different samples have been skipped.
    """

    def __init__(self, limit: int) -> None:
        self._limit = checks.whole("limit", limit)


def skip_limit(on_error: Any) -> int | None:
    if isinstance(on_error, Skip):
        return on_error._limit
    if not isinstance(on_error, str) or on_error != "raise":
        raise ValueError(
            f"on_error must be 'raise' or fl.Skip(limit), not {checks.brief(on_error)}"
        )
    return None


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


def _entry(source: Source, row: Rows, error: BaseException) -> Skipped:
    text = f"{type(error).__name__}: {error}"
    return Skipped(int(row.ids[0]), int(row.epochs[0]), source.locate(row), text)


def _singly(rows: Rows) -> Iterator[Rows]:
    return (rows.pick(slice(index, index + 1)) for index in range(len(rows.ids)))


def _error_of(source: Source, row: Rows) -> Exception | None:
    try:
        list(samples_of(source.take(row)))
    except (ImportError, MemoryError):  # These are not the sample's fault.
        raise
    except Exception as error:
        return error
    return None


def collated_without_bad_rows(
    source: Source,
    rows: Rows,
    spares: Rows | None,
    collate: Callable[[Rows], Any],
    error: Exception,
) -> tuple[Any, dict[int, Skipped]]:
    """For rows that raised `error`. Gives their batch, and the skipped sample of each bad row.

    The filler is the batch's first good row. Failing that it is a later id, or one of `spares`.
    """
    skipped: dict[int, Skipped] = {}
    each = list(_singly(rows))
    for _ in range(_ROUNDS):  # A failure may come and go.
        for index, row in enumerate(each):
            if index not in skipped and (failure := _error_of(source, row)):
                skipped[index] = _entry(source, row, failure)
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


def _others(source: Source, row: Rows, spares: Rows | None) -> Iterator[Rows]:
    if spares is not None:
        return _singly(spares)
    steps = range(1, min(_NEIGHBOURS, len(source)))
    return (row.at((row.ids + step) % len(source)) for step in steps)


def sifted_without_bad_rows(sift: Sift, raw: Rows) -> Sifted:
    """Here a bad record is just left out: no batch is cut yet, and all ranks drop the same."""
    kept, skipped = [], []
    for row in _singly(raw):
        rows, error, _ = sift.sift(row)
        if error is None:
            kept.append(rows)
        else:
            skipped.append(_entry(sift, row, error))
    return Sifted(joined(kept or [raw.pick(slice(0))]), None, skipped)
