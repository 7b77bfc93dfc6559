"""The rows of a stream that are read but not yet in a step."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.common.tensors import Ids
from feedline.execute.protocol import Executor
from feedline.plan.batching import EmptyEpoch
from feedline.plan.stream_position import RecordPosition, RowPosition
from feedline.plan.task import Skipped
from feedline.streams.filter_stage import Run, Sifter

_NO_KEYS: Ids = np.empty((3, 0), np.int64)


class Backlog:
    """Also knows the place of its first row, and where cycles end."""

    def __init__(self, sifter: Sifter) -> None:
        self._sifter = sifter
        self.records: list[Any] = []
        self.keys = _NO_KEYS
        """Three lines: each row's id, cycle and position."""
        self._runs: collections.deque[Run] = collections.deque()
        self._mark = RecordPosition(0)
        self._skip = 0
        """The rows from the mark on that are gone. After a seek, some may not be read yet."""
        self._unskipped = 0
        self._cycle_had_rows = True
        self.error: BaseException | None = None
        """What follows the last row."""

    def seek(self, place: RowPosition) -> None:
        self._sifter.seek(place.mark)
        self.records, self.keys = [], _NO_KEYS
        self._runs.clear()
        self._mark, self._skip, self._unskipped = place.mark, place.skip, place.skip
        self._cycle_had_rows, self.error = place.mark.index > 0, None

    def rows_in_cycle(self) -> int | None:
        """How many rows are left of the first row's cycle, if its end has been seen."""
        return next(self._cycle_ends(), None)

    def ends_at(self, count: int) -> bool:
        """Whether a cycle is known to end after that many rows."""
        return count in self._cycle_ends()

    def _cycle_ends(self) -> Iterator[int]:
        rows = -self._skip
        for run in self._runs:
            rows += len(run.rows.ids)
            if run.block.ends_cycle and run.error is None:
                yield rows

    def pull(self, executor: Executor, wait: bool, may_begin_cycle: bool) -> bool:
        """Adds one block's rows. False if there is none yet, or an error stands in the way."""
        run = None if self.error else self._sifter.next(executor, wait, may_begin_cycle)
        if run is None:
            return False
        self._runs.append(run)
        rows, first = run.rows, min(self._unskipped, len(run.rows.ids))
        self._unskipped -= first
        self.records += (rows.records or [])[first:]
        self.keys = np.concatenate([self.keys, np.array(rows[:3])[:, first:]], axis=1)
        self._cycle_had_rows = self._cycle_had_rows or bool(rows.records)
        self.error = run.error
        if run.block.ends_cycle and self.error is None:
            if not self._cycle_had_rows:
                self.error = EmptyEpoch(
                    f"the stream gave no rows on pass {run.block.mark.cycle}. If it is an iterator "
                    "that was already spent, pass fl.stream a function that makes a fresh one"
                )
                self._runs[-1] = run._replace(error=self.error)
            elif self._unskipped:
                self.error = RuntimeError("the stream now ends before the saved position")
                self._runs[-1] = run._replace(error=self.error)
            self._cycle_had_rows = False
        return True

    def drop(
        self, count: int, times: int, epoch_size: int | None
    ) -> list[tuple[RowPosition, list[Skipped]]]:
        """Removes `count` rows several times. Gives the place after each, and the records lost."""
        del self.records[: count * times]
        self.keys = self.keys[:, count * times :]
        places, runs = [], self._runs
        for _ in range(times):
            self._skip += count
            skipped: list[Skipped] = []
            while runs and runs[0].error is None and self._skip >= len(runs[0].rows.ids):
                run = runs.popleft()
                self._mark, self._skip = run.block.end, self._skip - len(run.rows.ids)
                skipped += run.skipped
            places.append((RowPosition(self._mark, self._skip, epoch_size), skipped))
        return places
