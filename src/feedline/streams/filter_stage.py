"""A stream's rows in order. Whatever can change their count runs on the executor first."""

import collections
import time
from collections.abc import Sequence
from typing import NamedTuple

from feedline.datasets.reading import Block
from feedline.execute.protocol import Executor, Finished, Future, Outcome, next_run
from feedline.plan.stream_position import RecordPosition
from feedline.plan.task import RawBlocks, Rows, Skipped
from feedline.streams.read_ahead import Tape

_READING_SECONDS = 0.004


class Run(NamedTuple):
    """The rows that one block gave."""

    block: Block
    rows: Rows
    error: BaseException | None
    skipped: Sequence[Skipped] = ()


class Sifter:
    def __init__(self, tape: Tape, seed: int, sifts: bool, rank: int) -> None:
        self._tape, self._seed, self._sifts, self._rank = tape, seed, sifts, rank
        self._ring: collections.deque[tuple[list[Block], Future]] = collections.deque()
        self._ready: collections.deque[Run] = collections.deque()
        self._run = 1
        self._failed = False
        self.last_task: RawBlocks | None = None

    def seek(self, mark: RecordPosition) -> None:
        while self._ring:
            self._ring.pop()[1].cancel()
        self._ready.clear()
        self._failed = False
        self._tape.seek(mark)

    def next(self, executor: Executor, wait: bool, may_begin_cycle: bool) -> Run | None:
        if not self._sifts:
            block = self._tape.next(wait, may_begin_cycle)
            return block and Run(block, self._rows(block), block.error)
        if not self._ready:
            self._fill(executor, wait, may_begin_cycle)
            if not self._ring or not (wait or not executor.workers or self._ring[0][1].done()):
                return None
            self._collect(executor)
        return self._ready.popleft()

    def _rows(self, block: Block) -> Rows:
        return block.rows(self._seed, self._rank)

    def _fill(self, executor: Executor, wait: bool, may_begin_cycle: bool) -> None:
        while len(self._ring) <= 2 * executor.workers and not self._failed:
            blocks: list[Block] = []
            deadline = time.perf_counter() + _READING_SECONDS
            while len(blocks) < self._run and not self._failed:
                is_needed = not (blocks or self._ring)
                block = self._tape.next(wait and is_needed, may_begin_cycle and is_needed)
                if block is None:
                    break
                blocks.append(block)
                self._failed = block.error is not None
                if time.perf_counter() > deadline:
                    break
            if not blocks:
                return
            self._ring.append((blocks, self._submit(executor, blocks)))

    def _submit(self, executor: Executor, blocks: list[Block]) -> Future:
        task = RawBlocks([self._rows(block) for block in blocks])
        if blocks[0].records:
            self.last_task = RawBlocks(task.blocks[:1])
        return executor.submit(task)

    def _collect(self, executor: Executor) -> None:
        outcome = self._ring[0][1].result()
        blocks, _ = self._ring.popleft()
        if outcome.halted_at and outcome.halted_at.batch:  # The blocks before it are made again.
            good, rest = blocks[: outcome.halted_at.batch], blocks[outcome.halted_at.batch :]
            self._ring.appendleft((rest, Finished(Outcome([], outcome.error))))
            self._ring.appendleft((good, self._submit(executor, good)))
            self._collect(executor)
            return
        for block, (rows, skipped) in zip(blocks, outcome.batches):
            self._ready.append(Run(block, rows, block.error, skipped))
        done = len(outcome.batches)
        if outcome.error is not None:
            if done and outcome.cut_short:
                self._ready[-1] = self._ready[-1]._replace(error=outcome.error)
            else:
                nothing = self._rows(blocks[done]).pick(slice(0))
                self._ready.append(Run(blocks[done], nothing, outcome.error))
            return
        self._run = next_run(self._run, outcome)
        if done < len(blocks):
            self._ring.appendleft((blocks[done:], self._submit(executor, blocks[done:])))
