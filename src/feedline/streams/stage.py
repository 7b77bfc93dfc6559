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
from feedline.common.skip import too_many
from feedline.common.tensors import Ids
from feedline.datasets.node import Node
from feedline.execute.queue import OrderedQueue
from feedline.execute.tuning import Tuner
from feedline.plan.records import Records, Values
from feedline.plan.stream_position import State
from feedline.plan.task import Rows, Skipped
from feedline.streams.blocks import NOT_READY, Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.filter import filters_of
from feedline.streams.stage_task import Made, StageTask, filtered

# The global generators are seeded for each unit of records, so saved states depend on its size.
_FILTERED_UNIT, _MAPPED_UNIT, _BATCHED_UNIT = 16, 32, 1024


def unit_of(node: Node, is_ahead_of_join: bool) -> int:
    """How many records the node's chain takes at a time."""
    if (filters := filters_of(node)) and all(each.is_batched for each in filters):
        return _BATCHED_UNIT
    return _MAPPED_UNIT if is_ahead_of_join else _FILTERED_UNIT


class Stage(BlockIterator[Rows]):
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
        super().__init__(state)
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
        self._failure: BaseException | None = None
        self.skipped: list[Skipped] = []
        """Since the latest row. They are noted on the next, or on the pass's last."""
        self._last: Block[Rows] | None = None
        """Under `Skip`, the latest rows wait here until it is known that more will follow."""
        self.skipping(state["skip"] if state else 0)

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        limit = self._runtime.skip_limit
        while block := None if self._failure else self._collect(rows, wait):
            if block is NOT_READY or (block.size and limit is None):
                return block
            if block.size:
                last, self._last = self._last, block
                if last:
                    return last
            elif limit is not None and len(self.skipped) > limit:
                self._failure = too_many(limit, self.skipped[-1])
        last, self._last = self._last, None
        if last:
            self._note(last.data.records, last.size - 1)
        elif self._failure:
            raise self._failure
        return last

    def _note(self, records: Records, row: int) -> None:
        if self.skipped:
            ref, skipped, self.skipped = records.refs.item(row), self.skipped, []
            records.notes = {**records.notes, ref: [*records.notes.get(ref, ()), *skipped]}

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
            # Without workers, nothing is gained by making rows early.
            units, wanted = queue.task_size, rows * self._records_for_a_row
            units = units if self._workers.workers else min(units, max(1, math.ceil(wanted / unit)))
            most = first + (units - 1) * unit
            count = min(most, records.ready(most, False))
            count -= 0 if records.has_stopped and count < most else (count - first) % unit
            if count <= 0:
                return
            self._sent.add(block := records.take(count))
            self._asked += count
            queue.submit(
                StageTask(self._number, block.data, [0, *range(first, count, unit), count])
            )

    def _block(self, made: Made) -> Block[Rows]:
        raw, _, after = self._sent.take(made.records)
        index, self._index = self._index, self._index + made.records
        done, origins = self._resumes_at - index, made.origins
        keys, count = (raw.ids[origins], raw.epochs[origins], made.positions), len(origins)
        records = Records.of(Values(made.columns), count)
        self._records_for_a_row = max(1, round(made.records / max(count, 0.5)))
        earlier = raw.records.notes_by_row() if raw.records else {}
        skipped = [*((at, each) for at in earlier for each in earlier[at]), *made.skipped]
        if self.skipped and count:
            self._note(records, min(int(origins.searchsorted(done)), count - 1))
        for at, each in sorted(skipped, key=lambda pair: pair[0]):
            self.skipped += [each] * (at >= done)
            if (row := int(origins.searchsorted(at))) < count:
                self._note(records, row)
        rows = Rows(*keys, raw.seed, records, salt=raw.salt)
        if done > 0:
            first = int(origins.searchsorted(done))
            rows, origins = rows.pick(slice(first, None)), origins[first:]
        return Block(
            rows, len(origins), functools.partial(_after, after, index, self._unit, origins)
        )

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
        self.skipping(state["skip"] + state.get("done", 0) if state else 0)

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        while not (block := next(self._coming, None)):
            if not (raw := self._records.next(_MAPPED_UNIT)):
                return None
            self._coming = _singly(self._node, raw)
        return block


def _singly(node: Node, raw: Block[Rows]) -> Iterator[Block[Rows]]:
    rows, origins = filtered(node, raw.data)
    # A pack checks its documents a block at a time, which would run the maps before it too soon.
    check = getattr(getattr(node, "transform", None), "checked", None)
    chain = node.inputs[0] if check else node
    for row, sample in enumerate(samples_of(chain.take(rows)) if len(origins) else ()):
        one = rows.pick(slice(row, row + 1))
        made = Records.of(Values(check([sample], chain, one) if check else [sample]), 1)
        yield Block(
            one._replace(records=made), 1, functools.partial(_after_skipping, raw.after, row)
        )


def _after_skipping(after_record: Any, row: int, rows: int) -> State:
    state: State = after_record(0) | {"skip": row + rows}
    return state
