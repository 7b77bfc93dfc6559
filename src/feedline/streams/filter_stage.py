"""A stream's rows in order. Whatever can change their number runs on the executor first."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from feedline.execute.context import Seed, UserCode
from feedline.execute.protocol import Executor, Outcome, WorkerContext
from feedline.execute.queue import OrderedQueue
from feedline.execute.tasks import Incomplete, run_items
from feedline.plan.randomness import derive
from feedline.plan.stream_position import RecordPosition
from feedline.plan.task import Rows, Skipped
from feedline.streams.filter import last_filter
from feedline.streams.read_ahead import ReadAhead
from feedline.streams.reading import Block

FILTERED_BLOCK = 16
"""The global generators are seeded for each block, so its size is fixed."""
_READING_SECONDS = 0.004


class BlockRows(NamedTuple):
    """The rows that one block gave."""

    block: Block
    rows: Rows
    error: BaseException | None
    skipped: Sequence[Skipped] = ()


@dataclasses.dataclass(slots=True)
class _FilterTask:
    """Blocks of records, to pass through the filters of the loader's step."""

    blocks: list[Rows]
    worker: int | None = None

    def __len__(self) -> int:
        return len(self.blocks)

    def part(self, first: int, last: int) -> Self:
        return dataclasses.replace(self, blocks=self.blocks[first:last])

    def run(self, context: WorkerContext) -> Outcome:
        code: UserCode = context.job.code
        node = last_filter(context.job.node)
        assert node is not None

        def one(rows: Rows, seed: Seed) -> tuple[Rows, Sequence[Skipped]]:
            code.initialise(context)
            if seed and rows.records:  # Not by rank: all ranks must keep the same records.
                seed(derive(rows.seed, "sift", int(rows.epochs[0]), int(rows.positions[0])))
            kept, error, skipped = node.run(rows)
            if error is not None and context.job.skips:
                kept, error, skipped = node.run_skipping(rows)
            if error is not None:
                raise Incomplete((kept, skipped), error)
            return kept, skipped

        def every(seed: Seed) -> Outcome:
            return run_items(context, len(self), lambda n: one(self.blocks[n], seed), _where)

        epoch = int(self.blocks[0].epochs[:1].sum())
        outcome: Outcome = context.job.draws.run(code, context, epoch, every)
        return outcome


def _where(index: int) -> str:
    return "before filtering a stream"


class FilterStage:
    """Without an executor there is no filter, and each block's records are its rows."""

    def __init__(self, reader: ReadAhead, executor: Executor | None) -> None:
        self._reader = reader
        self._queue = None if executor is None else OrderedQueue[_FilterTask](executor)
        self._sent: collections.deque[Block] = collections.deque()
        self._ready: collections.deque[BlockRows] = collections.deque()
        self._has_failed = False

    def seek(self, position: RecordPosition) -> None:
        if self._queue is not None:
            self._queue.cancel()
        self._sent.clear()
        self._ready.clear()
        self._has_failed = False
        self._reader.seek(position)

    def next(self, wait: bool, may_begin_cycle: bool) -> BlockRows | None:
        if (queue := self._queue) is None:
            block = self._reader.next(wait, may_begin_cycle)
            return block and BlockRows(block, block.rows, block.error)
        if not self._ready:
            self._fill(queue, wait, may_begin_cycle)
            if not (queue and (wait or not queue.executor.workers or queue.peek())):
                return None
            self._collect(queue.take()[1])
        return self._ready.popleft()

    def _fill(self, queue: OrderedQueue[_FilterTask], wait: bool, may_begin_cycle: bool) -> None:
        while queue.room > 0 and not self._has_failed:
            blocks: list[Block] = []
            deadline = time.perf_counter() + _READING_SECONDS
            while len(blocks) < queue.task_size and not self._has_failed:
                is_needed = not (blocks or queue)
                block = self._reader.next(wait and is_needed, may_begin_cycle and is_needed)
                if block is None:
                    break
                blocks.append(block)
                self._has_failed = block.error is not None
                if time.perf_counter() > deadline:
                    break
            if not blocks:
                return
            self._sent += blocks
            queue.submit(_FilterTask([block.rows for block in blocks]))

    def _collect(self, outcome: Outcome) -> None:
        for rows, skipped in outcome.results or [(self._sent[0].rows.pick(slice(0)), ())]:
            block = self._sent.popleft()
            self._ready.append(BlockRows(block, rows, block.error, skipped))
        if outcome.error is not None:
            self._ready[-1] = self._ready[-1]._replace(error=outcome.error)
