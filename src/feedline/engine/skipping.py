"""Replaces the samples that raise with filler."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from feedline.batch.columns import samples_of
from feedline.common.errors import is_unskippable
from feedline.common.skip import is_samples_fault, too_many
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.plan import state
from feedline.plan.task import Rows, Skipped

_ROUNDS = 3
_NEIGHBOURS = 64
_NAMED = 48


class SkipCount:
    """How many different samples a run has skipped. One that fails in every epoch counts once.

    A state has room to name only the first of them. So after a resume, a sample that fails past
    the first epoch is taken for one of the others, for as long as any of those is left.
    """

    def __init__(self, saved: Mapping[str, Any]) -> None:
        count, names = 0, ""
        if "skipped" in saved:
            count, names = state.count(saved, "skipped"), str(state.entry(saved, "skipped names"))
        self._names = dict.fromkeys(names[n : n + 6] for n in range(0, len(names), 6))
        self._unnamed = max(0, count - len(self._names))
        self._count, self._met = count, set[str | int]()

    def note(self, skipped: Iterable[Skipped], limit: int) -> dict[str | int, Skipped]:
        """Returns the samples by their keys. Past the limit it raises, and counts none."""
        found = {each.path or each.id: each for each in skipped}
        names = {key: state.fingerprint(key)[:6] for key in found if key not in self._met}
        count, unnamed = self._count, self._unnamed
        for key, name in names.items():
            if name in self._names:
                continue
            if unnamed and found[key].epoch:
                unnamed -= 1
            elif (count := count + 1) > limit:
                raise too_many(limit, found[key])
        self._count, self._unnamed = count, unnamed
        self._met.update(names)
        new = (name for name in names.values() if name not in self._names)
        self._names |= dict.fromkeys(itertools.islice(new, max(0, _NAMED - len(self._names))))
        return found

    def saved(self) -> dict[str, Any]:
        saved = {"skipped": self._count, "skipped names": "".join(self._names)}
        return saved if self._count else {}


def _error_of(source: Node, row: Rows) -> Exception | None:
    try:
        list(samples_of(source.take(row)))
    except Exception as error:
        if not is_samples_fault(error):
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
                Rows.joined([filler if n in skipped else row for n, row in enumerate(each)])
            ), skipped
        except Exception as again:
            error = again
    raise error


def _others(source: Node, row: Rows, spares: Rows | None) -> Iterator[Rows]:
    if spares is not None:
        return spares.singly()
    length = len(source) if isinstance(source, Source) else 0
    return (row.at((row.ids + step) % length) for step in range(1, min(_NEIGHBOURS, length)))
