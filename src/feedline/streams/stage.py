"""Runs a chain of maps and filters in the workers, ahead of what needs its results.

The step needs that for a filter, to cut its batches. A `pack`, a `Budget` and a cache need the
values themselves. Any other map waits for the step.
"""

import functools
import math
import time
from collections.abc import Iterator
from typing import Any

from feedline.batch.columns import samples_of
from feedline.common.tensors import Ids
from feedline.datasets.node import Node
from feedline.execute.queue import OrderedQueue
from feedline.execute.tuning import Tuner
from feedline.plan.records import Records, Values
from feedline.plan.stream_position import State, rows_behind
from feedline.plan.task import Rows
from feedline.streams.blocks import NOT_READY, Block, BlockIterator
from feedline.streams.context import JOINED_UNIT, Context
from feedline.streams.documents import Documents
from feedline.streams.filter import filters_of
from feedline.streams.leaving_out import LeavingOut
from feedline.streams.stage_task import Made, StageTask, filtered

# The global generators are seeded for each unit of records, so saved states depend on its size.
_FILTERED_UNIT, _BATCHED_UNIT = 16, 1024


def unit_of(node: Node, is_ahead_of_join: bool) -> int:
    """How many records the node's chain takes at a time."""
    if (filters := filters_of(node)) and all(each.is_batched for each in filters):
        return _BATCHED_UNIT
    return JOINED_UNIT if is_ahead_of_join else _FILTERED_UNIT


class Stage(LeavingOut[Rows]):
    """The rows that a chain makes of a pass's records. Bad ones are left out under `Skip`.

    A state points at the start of a unit, which is run again. It counts that unit's records that
    are done, so that no row is lost or repeated if the filter has changed.
    """

    def __init__(
        self,
        records: BlockIterator[Rows],
        context: Context,
        state: State | None,
        unit: int,
        workers: Tuner,
        number: int,
    ) -> None:
        """`number` is the chain's place among the `stages` of the workers' job."""
        super().__init__(state, context.runtime.skip_limit)
        self.inputs, self._records, self._runtime = [records], records, context.runtime
        self._unit, self._workers, self._number = unit, workers, number
        self._is_shared = workers is not context.runtime.workers
        """Whether the workers are the step's, which starts and times them."""
        self._queue = OrderedQueue[StageTask](workers)
        self._sent = _Sent()
        self._asked = self._index = state["index"] if state else 0
        """The index of the next record to submit, and of the next one to come back."""
        self._resumes_at = self._index + (state.get("done", 0) if state else 0)
        self._records_for_a_row = 1
        self.skipping(state["skip"] if state else 0)

    def _collect(self, rows: int, wait: bool) -> Block[Rows] | None:
        """The next task's rows, of which there may be none. None if no task is left."""
        queue, workers, runtime = self._queue, self._workers, self._runtime
        workers.start()
        self._submit(rows - (self._last.size if self._last else 0), wait)
        if not queue:
            self._failure = self._records.error
            return None if self._records.has_stopped else NOT_READY
        if not (wait or (queue.peek() if workers.workers else runtime.has_time)):
            return NOT_READY
        began = time.perf_counter()
        _, outcome = queue.take()
        if not self._is_shared:
            runtime.seconds["stream"] += (waited := time.perf_counter() - began)
            if workers.is_measuring and outcome.results:
                workers.observe(outcome, waited)
        self._failure = outcome.error
        made: Made | None = outcome.results[0] if outcome.results else None
        return self._block(made) if made and made.records else None

    def _submit(self, rows: int, wait: bool) -> None:
        queue, records, unit = self._queue, self._records, self._unit
        while queue.room > 0:
            first = unit - self._asked % unit
            if wait and not queue:
                records.ready(first)
            if wait:
                self._runtime.spare_time()
            units = queue.task_size
            if not self._workers.workers:  # Nothing is gained by making rows early.
                units = min(units, max(1, math.ceil(rows * self._records_for_a_row / unit)))
            most = first + (units - 1) * unit
            count = min(most, records.ready(most, False))
            if not records.has_stopped:  # Only a pass's last unit may be short.
                count -= (count - first) % unit
            if count <= 0:
                return
            self._sent.add(block := records.take(count))
            self._asked += count
            cuts = [0, *range(first, count, unit), count]
            queue.submit(StageTask(self._number, block.data, cuts))

    def _block(self, made: Made) -> Block[Rows]:
        raw, _, after_record = self._sent.take(made.records)
        index, origins = self._index, made.origins
        self._index += made.records
        self._records_for_a_row = max(1, round(made.records / max(len(origins), 0.5)))
        records = Records.of(Values(made.columns), len(origins))
        keys = raw.ids[origins], raw.epochs[origins], made.positions
        rows = Rows(*keys, raw.seed, records, salt=raw.salt)
        done = self._resumes_at - index  # The rows of so many records were delivered before.
        if self._limit is not None:
            self._note_all(records, raw, made, done)
        if done > 0:
            first = int(origins.searchsorted(done))
            rows, origins = rows.pick(slice(first, None)), origins[first:]
        after = functools.partial(_after, after_record, index, self._unit, origins)
        return Block(rows, len(origins), after)

    def _note_all(self, records: Records, raw: Rows, made: Made, done: int) -> None:
        """Notes the task's bad records, and those that were noted on its input."""
        earlier = raw.records.notes_by_row() if raw.records else {}
        skipped = [*((at, each) for at in earlier for each in earlier[at]), *made.skipped]

        def note_on_row_of(record: int) -> None:
            if (row := int(made.origins.searchsorted(record))) < len(records):
                self._note(records, row)

        note_on_row_of(done)
        for at, each in sorted(skipped, key=lambda pair: pair[0]):
            if at >= done:
                self._unnoted.append(each)
                note_on_row_of(at)

    def close(self) -> None:
        self._queue.cancel()
        super().close()


def _after(after_record: Any, index: int, unit: int, origins: Ids, rows: int) -> State:
    """`index` is that of the block's first record."""
    done = skip = 0
    if rows:
        done = origins.item(rows - 1) + 1
        if rows < len(origins) and origins[rows] < done:  # That record has more rows.
            done, skip = done - 1, rows - int(origins.searchsorted(done - 1))
    start = max(0, done - (index + done) % unit)
    state: State = after_record(start) | {"skip": skip}
    return state | {"done": done - start} if done > start else state


class _Sent(BlockIterator[Rows]):
    """The records that are with the workers. A task may come back in several parts."""

    def __init__(self) -> None:
        super().__init__(None)

    def add(self, block: Block[Rows]) -> None:
        self._add(block)

    def _more(self, rows: int, wait: bool) -> None:
        return None


class StageInOrder(BlockIterator[Rows]):
    """For `Context.in_order`: runs the chain here, on each row only when that is asked for."""

    def __init__(self, records: BlockIterator[Rows], node: Node, state: State | None) -> None:
        super().__init__(state)
        self.inputs, self._records, self._node = [records], records, node
        self._coming: Iterator[Block[Rows]] = iter(())
        self.skipping(rows_behind(state) if state else 0)

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        while not (block := next(self._coming, None)):
            if not (raw := self._records.next(JOINED_UNIT)):
                return None
            self._coming = _singly(self._node, raw)
        return block


def _singly(node: Node, raw: Block[Rows]) -> Iterator[Block[Rows]]:
    rows, origins = filtered(node, raw.data)
    # A pack checks its documents a block at a time, which would run the maps before it too soon.
    chain = node.inputs[0] if isinstance(node, Documents) else node
    for row, sample in enumerate(samples_of(chain.take(rows)) if len(origins) else ()):
        one = rows.pick(slice(row, row + 1))
        columns = node.checked([sample], one) if isinstance(node, Documents) else [sample]
        after = functools.partial(_after_skipping, raw.after, row)
        yield Block(one._replace(records=Records.of(Values(columns), 1)), 1, after)


def _after_skipping(after_record: Any, row: int, rows: int) -> State:
    state: State = after_record(0) | {"skip": row + rows}
    return state
