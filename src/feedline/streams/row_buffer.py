"""The rows of a stream that are read, but not yet in a step."""

import collections
from typing import Any

import numpy as np

from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.plan.batching import EmptyEpoch
from feedline.plan.stream_position import RecordPosition, RowPosition
from feedline.plan.task import Skipped
from feedline.streams.filter_stage import BlockRows, FilterStage
from feedline.streams.reading import Reading


class RowBuffer:
    """It also knows the position of its first row, and where cycles end."""

    def __init__(self, stage: FilterStage, reading: Reading) -> None:
        self._stage, self._reading = stage, reading
        self._reset(RowPosition(RecordPosition(0), 0, None))

    def _reset(self, position: RowPosition) -> None:
        self._records: list[Any] = []
        self._keys: Ids = np.empty((3, 0), np.int64)
        """Each row's id, cycle and position, with room for more."""
        self._first = 0
        """The rows before this index are gone. They are cleared out only now and then."""
        self._blocks: collections.deque[BlockRows] = collections.deque()
        self._record, self._skip, _ = position
        self._unskipped = position.skip
        """After a seek, how many of the rows to skip have yet to be read."""
        self._dropped = 0
        self._cycle_ends: collections.deque[int] = collections.deque()
        """As counts of rows since the seek."""
        self._cycle_had_rows = position.record.index > 0
        self.error: BaseException | None = None
        """What follows the last row."""

    def seek(self, position: RowPosition) -> None:
        self._stage.seek(position.record)
        self._reset(position)

    def __len__(self) -> int:
        return len(self._records) - self._first

    def pick(self, start: int, stop: int, step: int = 1) -> tuple[list[Any], Ids]:
        """Some rows' records, and a view of their keys."""
        rows = slice(self._first + start, min(self._first + stop, len(self._records)), step)
        return self._records[rows], self._keys[:, rows]

    def rows_in_cycle(self) -> int | None:
        """How many rows are left of the first row's cycle, if its end has been seen."""
        return self._cycle_ends[0] - self._dropped if self._cycle_ends else None

    def ends_at(self, count: int) -> bool:
        """Whether a cycle is known to end after that many rows."""
        return self._dropped + count in self._cycle_ends

    def pull(self, wait: bool, may_begin_cycle: bool) -> bool:
        """Adds one block's rows. False if there is none yet, or an error stands in the way."""
        made = None if self.error else self._stage.next(wait, may_begin_cycle)
        if made is None:
            return False
        rows, first = made.rows, min(self._unskipped, len(made.rows.ids))
        self._unskipped -= first
        if rows.records:
            self._append(rows.records[first:], [keys[first:] for keys in rows[:3]])
            self._cycle_had_rows = True
        self.error = made.error
        if made.block.ends_cycle and self.error is None:
            if not self._cycle_had_rows:
                self.error = self._empty_cycle(made.block.start.cycle)
            elif self._unskipped:
                self.error = RuntimeError("the stream now ends before the saved position")
            else:
                self._cycle_ends.append(self._dropped + len(self))
            self._cycle_had_rows = False
        self._blocks.append(made._replace(error=self.error) if self.error else made)
        return True

    def _append(self, records: list[Any], keys: list[Ids]) -> None:
        if len(self._records) + len(records) > self._keys.shape[1]:
            kept = self._keys[:, self._first : len(self._records)]
            self._keys = np.empty((3, 2 * (len(self) + len(records))), np.int64)
            self._keys[:, : len(self)] = kept
            self._records, self._first = self._records[self._first :], 0
        self._keys[:, len(self._records) : len(self._records) + len(records)] = keys
        self._records += records

    def _empty_cycle(self, cycle: int) -> EmptyEpoch:
        reading = self._reading
        if reading.world_size == 1:
            return EmptyEpoch(
                f"the stream gave no rows on pass {cycle}. If it is an iterator that was already "
                "spent, pass fl.stream a function that makes a fresh one"
            )
        parts = next((p for n in reading.producer.walk() if (p := getattr(n, "parts", ()))), ())
        own = checks.brief(list(parts[reading.rank :: reading.world_size]))
        return EmptyEpoch(
            f"rank {reading.rank} of {reading.world_size} got no rows on pass {cycle} from its "
            f"parts {own}, so the other ranks would wait for it. Order the parts so that each "
            "rank gets some rows, or leave out epoch_size, and every rank reads them all"
        )

    def drop(
        self, count: int, times: int, epoch_size: int | None
    ) -> list[tuple[RowPosition, list[Skipped]]]:
        """Removes `count` rows, several times. Gives each new position, and the records skipped."""
        first, self._first = self._first, self._first + count * times
        self._records[first : self._first] = [None] * (count * times)
        self._dropped += count * times
        while self._cycle_ends and self._cycle_ends[0] <= self._dropped:
            self._cycle_ends.popleft()
        positions, blocks, block_end = [], self._blocks, 0
        for _ in range(times):
            self._skip += count
            skipped: list[Skipped] = []
            if self._skip >= block_end:
                skipped = self._drop_blocks(epoch_size)
                is_inside = self._skip and blocks
                record = blocks[0].block.start if is_inside else self._record
                block_end = len(blocks[0].rows.ids) if is_inside else 0
            positions.append((RowPosition(record, self._skip, epoch_size), skipped))
        return positions

    def _drop_blocks(self, epoch_size: int | None) -> list[Skipped]:
        """Removes the blocks whose rows are all gone. Gives the records that they skipped."""
        blocks, skipped = self._blocks, list[Skipped]()
        while blocks and blocks[0].error is None and self._skip >= len(blocks[0].rows.ids):
            if epoch_size and self._is_read_ahead(blocks[0]):
                break
            done = blocks.popleft()
            self._record, self._skip = done.block.end, self._skip - len(done.rows.ids)
            skipped += done.skipped
        return skipped

    def _is_read_ahead(self, first: BlockRows) -> bool:
        """Whether the block's end is known only by reading on, which a position must not show."""
        return self._skip == len(first.rows.ids) and (not self._skip or first.block.reads_past_end)
