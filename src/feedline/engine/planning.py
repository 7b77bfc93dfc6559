"""Chooses the plan that suits the data and the batch size."""

from typing import Any, NamedTuple

from feedline.common import checks
from feedline.datasets.indexing import Zip
from feedline.datasets.lengths import Lengths
from feedline.datasets.mixed import Mix
from feedline.datasets.source import Source
from feedline.engine.changes import Change
from feedline.engine.engine import LoaderEngine
from feedline.plan.batching import Batching
from feedline.plan.blocks import SCATTERED_READS
from feedline.plan.budget import Budget
from feedline.plan.budget.plan import BudgetPlan
from feedline.plan.budget.windows import OrderWindows, WholeEpoch, Windows
from feedline.plan.indexed import IndexedPlan
from feedline.plan.protocol import EpochPlan
from feedline.plan.task import START
from feedline.streams.budgeted import BudgetedPlan
from feedline.streams.context import Context
from feedline.streams.node import StreamNode
from feedline.streams.plan import StreamPlan
from feedline.streams.samples import new_runtime, staged_nodes

_SORTED_ROWS = 8192  # Saved states depend on it.


class PlanOptions(NamedTuple):
    """What decides which rows each step holds."""

    batching: Batching
    budget: Budget | None
    seed: int
    shuffle: bool
    order: Any
    lengths: Lengths | None = None
    """The budget's."""
    lanes: int | None = None
    change: Change | None = None
    loaded_lanes: int | None = None
    """Those of the latest state, which a stream keeps on any number of ranks."""

    @property
    def can_drift(self) -> bool:
        """Whether ranks that disagree on the epoch would read the same rows."""
        return self.batching.world_size > 1 and (self.shuffle or self.order is not None)


def choose_plan(node: Source | StreamNode, options: PlanOptions, engine: LoaderEngine) -> EpochPlan:
    batching, budget, seed, shuffle, order, lengths, lanes, change, _ = options
    if isinstance(node, StreamNode):
        if order is not None:
            raise ValueError("order= needs indexable data. Call cache() on the stream first")
        return _stream_plan(node, options, engine)
    if lanes is not None:
        raise ValueError(f"{lanes=} is for streams. Indexable data resumes on any number of ranks")
    _warn_of_repeated_decoding(node, options)
    first, _, recut = change or Change(START)
    if budget is None or lengths is None:
        where = engine.options.executor
        is_wanted = order is None and where.executor != "inline" and where.prefetch != 0
        ahead = node.traits.reads_ahead if is_wanted else None
        ordered = node.order(seed, shuffle, order)
        return IndexedPlan(ordered, batching, node.describe(), ahead, first)
    windows: Windows
    if order is None and not node.traits.moves_rows:
        if node.traits.blocks:
            checks.warn(f"A Budget joins rows from anywhere. {SCATTERED_READS}")
        windows = WholeEpoch(*lengths.of_ids(node), seed, shuffle)
    else:
        size = budget._window or _SORTED_ROWS
        windows = OrderWindows(node.order(seed, shuffle, order), size, *lengths.of_rows(node))
    return BudgetPlan(windows, budget._bounds, batching, node.describe(), first, recut)


def _warn_of_repeated_decoding(source: Source, options: PlanOptions) -> None:
    """The remedies change the order, so they are not the default."""
    ranks = options.batching.world_size
    for node in source.walk() if source.traits.reads_ahead and options.shuffle else ():
        if isinstance(node, Zip) and node.is_misaligned:
            checks.warn(
                "The files in this zip have different blocks, so a shuffle may decode some many "
                "times over. Pass align=True to fl.zip, unless a saved state must still load"
            )
        is_shared = isinstance(node, Mix) and node.run_length % ranks
        if is_shared and any(each.traits.blocks for each in node.inputs):
            checks.warn(
                f"Within this mix each of the {ranks} ranks decodes every block. Pass "
                f"run_length={ranks} to fl.mix, unless a saved state must still load"
            )


def _stream_plan(node: StreamNode, options: PlanOptions, engine: LoaderEngine) -> StreamPlan:
    step, code, executor, _ = engine.options
    runtime = new_runtime(staged_nodes(node), code, executor, step.skip_limit)
    runtime.seconds = engine.tally.stages
    engine.tally.executors += filter(None, [runtime.workers])
    stacks = step.collator is not None and not step.ready_batches
    context = Context(runtime, options.seed, shuffle=options.shuffle, stacks=stacks)
    plan = BudgetedPlan if options.budget else StreamPlan
    return plan(node, context, options.batching, _lanes(node, options), engine.executor)


def _lanes(node: StreamNode, options: PlanOptions) -> int:
    producer, ranks, lanes = node.producer, options.batching.world_size, options.lanes
    # Lanes are read apart, so ranks stay level only by counting.
    most = producer.most_lanes if producer.epoch_size else 1
    if lanes and lanes > most:
        need = f"{lanes} files or parts, and has {most}" if producer.epoch_size else "an epoch_size"
        raise ValueError(f"for {lanes=} the stream needs {need}")
    return options.loaded_lanes or lanes or (ranks if ranks <= most else 1)
