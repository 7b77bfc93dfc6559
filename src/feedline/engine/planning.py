"""Chooses the plan that suits the data and the batch size."""

from typing import Any, NamedTuple

from feedline.common import checks
from feedline.datasets.indexing import Zip
from feedline.datasets.lengths import Lengths
from feedline.datasets.mixed import Mix
from feedline.datasets.source import Source, order_of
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
from feedline.streams.filter import last_filter
from feedline.streams.filter_stage import FILTERED_BLOCK
from feedline.streams.map_stage import MapWorkers
from feedline.streams.node import PassOptions, StreamNode
from feedline.streams.plan import StreamPlan
from feedline.streams.read_ahead import BlockSizes, ReadAhead
from feedline.streams.reading import Reading

_MOST_UNITS = 32
_MOST_RECORDS = 1024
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
    change: Change | None = None

    @property
    def can_drift(self) -> bool:
        """Whether ranks that disagree on the epoch would read the same rows."""
        return self.batching.world_size > 1 and (self.shuffle or self.order is not None)


def choose_plan(node: Source | StreamNode, options: PlanOptions, engine: LoaderEngine) -> EpochPlan:
    batching, budget, seed, shuffle, order, lengths, change = options
    if isinstance(node, StreamNode):
        if order is not None:
            raise ValueError("order= needs indexable data. Call cache() on the stream first")
        return _stream_plan(node, options, engine)
    _warn_of_repeated_decoding(node, options)
    first, _, recut = change or Change(START)
    if budget is None or lengths is None:
        where = engine.options.executor
        is_wanted = order is None and where.executor != "inline" and where.prefetch != 0
        ahead = node.traits.reads_ahead if is_wanted else None
        ordered = order_of(node, seed, shuffle, order)
        return IndexedPlan(ordered, batching, node.describe(), ahead, first)
    windows: Windows
    if order is None and not node.traits.moves_rows:
        if node.traits.blocks:
            checks.warn(f"A Budget joins rows from anywhere. {SCATTERED_READS}")
        windows = WholeEpoch(*lengths.of_ids(node), seed, shuffle)
    else:
        size = budget._window or _SORTED_ROWS
        windows = OrderWindows(order_of(node, seed, shuffle, order), size, *lengths.of_rows(node))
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
    producer, batching = node.producer, options.batching
    step, code, executor, _ = engine.options
    tally, has_filter = engine.tally, last_filter(node) is not None
    # Ranks that read apart stay level only by counting. Otherwise each reads it all.
    apart = producer.epoch_size is not None and batching.world_size <= producer.most_ranks
    shard = batching.shard if apart else (0, 1)
    how = PassOptions(options.seed, 0, options.shuffle, shard)
    reading = Reading(producer, how, copies=step.ready_batches)
    unit = batching.batch_size if apart else batching.stride
    if has_filter:
        sizes = BlockSizes(FILTERED_BLOCK)
    elif options.budget or (unit == 1 and not step.ready_batches):
        # Another Budget can go on only from a state that is taken at each batch.
        sizes = BlockSizes(1)
    else:
        allowed = _MOST_UNITS if executor.prefetch is None else executor.prefetch // 4
        most = max(1, min(allowed, _MOST_UNITS, _MOST_RECORDS // unit))
        stacks = node is producer and step.collator is not None and not step.ready_batches
        sizes = BlockSizes(unit, most, stacks)

    def new_workers() -> MapWorkers | None:
        if workers := MapWorkers.needed(producer, code, executor):
            tally.executors.append(workers.executor)
        return workers

    def new_reader() -> ReadAhead:
        return ReadAhead(reading, sizes, executor, new_workers, tally.stages, code)

    if options.budget:
        return BudgetedPlan(reading, batching, node.describe(), new_reader, None, False)
    filters_on = engine.executor if has_filter else None
    return StreamPlan(reading, batching, node.describe(), new_reader, filters_on, engine.step.skips)
