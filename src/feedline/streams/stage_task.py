"""The part of a stream's stage that runs in the workers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from feedline.batch.columns import Columns, copied, interleave, samples_of, settled
from feedline.common import generators
from feedline.common.errors import unskippable
from feedline.common.skip import is_samples_fault
from feedline.common.tensors import Ids
from feedline.datasets import frozen_draws
from feedline.datasets.draws import Draws
from feedline.datasets.node import Node
from feedline.datasets.scan import require_steady
from feedline.execute.context import Seed, UserCode, current
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.tasks import IDEAL_SECONDS, Incomplete, run_items
from feedline.plan.randomness import derive
from feedline.plan.task import Rows, Skipped
from feedline.streams.filter import filters_of
from feedline.streams.node import StreamNode

_NATIVE_SECONDS = 0.01


class StageJob:
    """The chains that a set of workers runs."""

    def __init__(
        self,
        stages: Sequence[Node],
        code: UserCode | None,
        skips: bool = False,
        is_scan: bool = False,
        draws: Draws | None = None,
    ) -> None:
        """`code` is a loader's. A scan's results must not depend on random draws."""
        self.stages, self.code, self.skips = stages, code, skips
        self.draws = draws or Draws(stages)
        self.kept = list(map(frozen_draws.KeptGenerators, stages)) if is_scan else None

    @property
    def staging(self) -> "StageJob":
        """As for a `Step`, whose workers run the loader's own filters too."""
        return self

    def run(self, context: WorkerContext, epoch: int, work: Callable[[Seed], Outcome]) -> Outcome:
        if self.code:
            return self.draws.run(self.code, context, epoch, work)
        if self.kept is None:
            return work(None)
        with generators.BorrowedGenerators():
            return work(generators.seed)


class Made(NamedTuple):
    """What the first `records` records of a task have become."""

    records: int
    origins: Ids
    """For each row, the place of its record in the task."""
    positions: Ids
    columns: Columns
    skipped: list[tuple[int, Skipped]]


def filtered(node: Node, raw: Rows) -> tuple[Rows, Ids]:
    rows, origins = raw, np.arange(len(raw.ids), dtype=np.int64)
    for each in filters_of(node):
        if len(origins):
            rows, kept = each.run(rows)
            origins = origins[kept]
    return rows, origins


def _made(node: Node, raw: Rows) -> Made:
    rows, origins = filtered(node, raw)
    columns = settled(node.take(rows)) if len(origins) else []
    if node.traits.user_code:  # It may have given views of a buffer that it fills again.
        columns = copied(columns)
    return Made(len(raw.ids), origins, rows.positions, columns, [])


def _merged(parts: Sequence[Made]) -> Made:
    if len(parts) == 1:
        return parts[0]
    firsts = list(itertools.accumulate((part.records for part in parts), initial=0))
    origins = np.concatenate([part.origins + first for part, first in zip(parts, firsts)])
    filled = [part for part in parts if len(part.origins)]
    ends = itertools.accumulate((len(part.origins) for part in filled), initial=0)
    slots = [np.arange(*span, dtype=np.int64) for span in itertools.pairwise(ends)]
    columns = interleave([part.columns for part in filled], slots, len(origins)) if filled else []
    skipped = [(at + first, s) for part, first in zip(parts, firsts) for at, s in part.skipped]
    positions = np.concatenate([part.positions for part in parts])
    return Made(firsts[-1], origins, positions, settled(columns), skipped)


def _nothing(records: int, *skipped: tuple[int, Skipped]) -> Made:
    return Made(records, np.empty(0, np.int64), np.empty(0, np.int64), [], list(skipped))


def _around_errors(node: Node, raw: Rows, skips: bool) -> Iterator[Made]:
    """For records of which one has raised. The user's code gets them singly, as its draws need."""
    count = len(raw.ids)
    size = 1 if node.traits.user_code else -(-count // 2)
    for rows in (raw.pick(slice(first, first + size)) for first in range(0, count, size)):
        try:
            yield _made(node, rows)
        except Exception as error:
            if size > 1:
                yield from _around_errors(node, rows, skips)
            elif skips and is_samples_fault(error):
                origin = node.producer if isinstance(node, StreamNode) else node
                yield _nothing(1, (0, origin.skipped(rows, error)))
            else:
                raise


@dataclasses.dataclass(slots=True)
class StageTask:
    """Units of records, for one of the job's `stages`. Its first result covers all that it made."""

    stage: int
    rows: Rows
    cuts: list[int]
    worker: int | None = None

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def part(self, first: int, last: int) -> Self:
        base, cuts = self.cuts[first], self.cuts[first : last + 1]
        rows = self.rows.pick(slice(base, cuts[-1]))
        return dataclasses.replace(self, rows=rows, cuts=[cut - base for cut in cuts])

    def run(self, context: WorkerContext) -> Outcome:
        job: StageJob = context.job.staging
        node = job.stages[self.stage]

        def every(cuts: Sequence[int], seed: Seed) -> Outcome:
            units = [self.rows.pick(slice(*span)) for span in itertools.pairwise(cuts)]
            outcome = run_items(context, len(units), lambda n: self._unit(context, units[n], seed))
            if made := outcome.results:
                count = len(made) if cuts is self.cuts else len(self)
                whole = _merged(made)
                if context.executor not in ("inline", "thread"):
                    whole = whole._replace(columns=copied(whole.columns))
                outcome.results = [whole, *[None] * (count - 1)]
            outcome.cut_short = True
            return outcome

        if node.traits.user_code:
            return job.run(context, self.rows.epochs.item(0), functools.partial(every, self.cuts))
        outcome = every((0, self.cuts[-1]), None)
        outcome.load *= IDEAL_SECONDS[context.executor] / _NATIVE_SECONDS
        return outcome

    def _unit(self, context: WorkerContext, raw: Rows, seed: Seed) -> Made:
        job: StageJob = context.job.staging
        node = job.stages[self.stage]
        if job.code:
            job.code.initialise(context)
        # Not by rank, as all ranks that share a stream must make the same of it.
        key = derive(raw.draw_seed, "sift", raw.epochs.item(0), raw.positions.item(0))
        if seed:
            seed(key)
        try:
            if seed and job.kept:
                return _steady(node, raw, key, job.kept[self.stage])
            return _made(node, raw)
        except Exception as first_error:
            error, parts = first_error, [_nothing(0)]
        if seed and not job.skips:
            seed(key)
        try:
            for part in _around_errors(node, raw, job.skips):
                parts.append(part)
        except Exception as found:
            raise Incomplete(_merged(parts), found) from None
        if not (job.skips and is_samples_fault(error)):  # No record fails by itself, or no longer.
            raise Incomplete(parts[0], error)
        return _merged(parts)


def _steady(node: Node, raw: Rows, key: int, kept: frozen_draws.KeptGenerators) -> Made:
    """For a scan. If the code has drawn since it was seeded with `key`, other draws must agree."""
    states, current.state.varied = kept.states(), None
    made = _made(node, raw)
    try:
        require_steady(current.state.varied, "cache")
        if generators.drawn_since(key) or states != kept.states():
            generators.seed(derive(key, "again"))
            both = ((e.origins, list(samples_of(e.columns))) for e in (made, _made(node, raw)))
            if len(set(map(frozen_draws.outline, both))) > 1:
                raise frozen_draws.refusal("cache")
    except ValueError as refusal:
        raise unskippable(refusal) from None
    return made
