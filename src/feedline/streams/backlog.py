"""The rows of a stream that are read but not yet in a step."""

import collections
from collections.abc import Iterator
from typing import Any

from feedline.execute.protocol import Executor
from feedline.plan.batching import EmptyEpoch
from feedline.plan.marks import Mark, Place
from feedline.streams.sifting import Run, Sifter


class Backlog:
    """Rows as four lists. It also knows the place of its first row, and where cycles end."""

    def __init__(self, sifter: Sifter) -> None:
        self._sifter = sifter
        self.records: list[Any] = []
        self.ids: list[int] = []
        self.cycles: list[int] = []
        self.positions: list[int] = []
        self._runs: collections.deque[Run] = collections.deque()
        self._mark = Mark(0)
        self._skip = 0
        """The rows from the mark on that are gone. After a seek, some may not be read yet."""
        self._unskipped = 0
        self._cycle_had_rows = True
        self.error: BaseException | None = None
        """What follows the last row."""

    def seek(self, place: Place) -> None:
        self._sifter.seek(place.mark)
        for column in self.columns():
            column.clear()
        self._runs.clear()
        self._mark, self._skip, self._unskipped = place.mark, place.skip, place.skip
        self._cycle_had_rows, self.error = place.mark.index > 0, None

    def columns(self) -> tuple[list[Any], list[int], list[int], list[int]]:
        return self.records, self.ids, self.cycles, self.positions

    def rows_in_cycle(self) -> int | None:
        """How many rows are left of the first row's cycle, if its end has been seen."""
        return next(self._cycle_ends(), None)

    def ends_at(self, count: int) -> bool:
        """Whether a cycle is known to end after that many rows."""
        return count in self._cycle_ends()

    def _cycle_ends(self) -> Iterator[int]:
        rows = -self._skip
        for run in self._runs:
            rows += len(run.records)
            if run.block.ends_cycle and run.error is None:
                yield rows

    def pull(self, executor: Executor, wait: bool, may_begin_cycle: bool) -> bool:
        """Adds one block's rows. False if there is none yet, or an error stands in the way."""
        run = None if self.error else self._sifter.next(executor, wait, may_begin_cycle)
        if run is None:
            return False
        self._runs.append(run)
        first = min(self._unskipped, len(run.records))
        self._unskipped -= first
        self.records += run.records[first:]
        self.ids += run.ids[first:]
        self.positions += run.positions[first:]
        self.cycles += [run.block.mark.cycle] * (len(run.records) - first)
        self._cycle_had_rows = self._cycle_had_rows or bool(run.records)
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

    def drop(self, count: int, epoch_size: int | None) -> Place:
        """Removes the first rows, and gives the place of the next."""
        for column in self.columns():
            del column[:count]
        self._skip += count
        runs = self._runs
        while runs and runs[0].error is None and self._skip >= len(runs[0].records):
            run = runs.popleft()
            self._mark, self._skip = run.block.end, self._skip - len(run.records)
        return Place(self._mark, self._skip, epoch_size)
