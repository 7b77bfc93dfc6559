"""Under `fl.Skip`, notes each bad record that is left out on a row that is delivered."""

import abc
from typing import Any

from feedline.common.skip import too_many
from feedline.plan.records import Records
from feedline.plan.task import Skipped
from feedline.streams.blocks import NOT_READY, Block, BlockIterator, T


class LeavingOut(BlockIterator[T]):
    """A bad record is noted on the next row, or on the last if no row follows.

    So the latest rows are held back until it is known whether more will come.
    """

    def __init__(self, state: Any, limit: int | None) -> None:
        super().__init__(state)
        self._limit = limit
        self._unnoted: list[Skipped] = []
        self._last: Block[T] | None = None
        self._failure: BaseException | None = None

    @abc.abstractmethod
    def _collect(self, rows: int, wait: bool) -> Block[T] | None:
        """As `_more`, but a block may be empty, and an error is kept in `_failure`."""

    def unnoted(self) -> list[Skipped]:
        return self._unnoted

    def _more(self, rows: int, wait: bool) -> Block[T] | None:
        while block := None if self._failure else self._collect(rows, wait):
            if block is NOT_READY or (block.size and self._limit is None):
                return block
            if block.size:
                last, self._last = self._last, block
                if last:
                    return last
            elif self._limit is not None and len(self._unnoted) > self._limit:
                self._failure = too_many(self._limit, self._unnoted[-1])
        last, self._last = self._last, None
        if last:
            records = last.data if isinstance(last.data, Records) else last.data.records
            self._note(records, last.size - 1)
        elif self._failure:
            raise self._failure
        return last

    def _note(self, records: Records, row: int) -> None:
        if self._unnoted:
            ref: int = records.refs.item(row)
            records.notes = {**records.notes, ref: [*records.notes.get(ref, ()), *self._unnoted]}
            self._unnoted = []
