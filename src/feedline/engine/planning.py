"""Chooses the plan that suits the data and the batch size."""

import functools
from typing import Any

import numpy as np

from feedline.common import checks
from feedline.common.argument_hints import require_samples
from feedline.common.tensors import Ids
from feedline.datasets.base import Source
from feedline.datasets.combine import as_source
from feedline.datasets.documents import column_of, lengths_of
from feedline.datasets.reading import Reading
from feedline.datasets.scan import MIX, chunks, require_steady
from feedline.datasets.streamed import origin_of
from feedline.engine.step import Step
from feedline.execute.tuning import ExecutorOptions
from feedline.plan.batching import Batching
from feedline.plan.blocks import SCATTERED_READS
from feedline.plan.budget import Budget, BudgetPlan
from feedline.plan.indexed import IndexedPlan
from feedline.plan.order import SHUFFLED_WITHIN, choose_order
from feedline.plan.protocol import Plan


def arrange(data: Any, batch_size: Any, shuffle: bool, order: Any) -> tuple[Source, Any]:
    """The source to read, and its order. Data that shuffles itself is then read in turn."""
    require_samples(data, batch_size)
    source = as_source(data)
    twin = source.shuffling() if shuffle and order is None else None
    return (source, order) if twin is None else (twin, SHUFFLED_WITHIN)


def choose_plan(
    step: Step,
    batch_size: Any,
    batching: Batching,
    order: Any,
    shuffle: bool,
    seed: int,
    choice: ExecutorOptions,
) -> Plan:
    source = step.source
    if origin := origin_of(source):
        from feedline.streams.plan import StreamPlan

        if order is not None or isinstance(batch_size, Budget):
            option = "Budget" if order is None else "order="
            raise ValueError(f"{option} needs indexable data. Call cache() on the stream first")
        # Ranks that read apart stay level only by counting. Otherwise each reads it all.
        apart = origin.epoch_size is not None and batching.world_size <= origin.most_ranks
        shard = (batching.rank, batching.world_size) if apart else (0, 1)
        reading = Reading(origin, seed, shuffle, shard, copies=batch_size is None)
        return StreamPlan(step, reading, batching, choice)
    if isinstance(batch_size, Budget):
        if order is not None and order is not SHUFFLED_WITHIN:
            raise ValueError("a Budget orders the rows by length, so it cannot take order=")

        def make() -> BudgetPlan:
            lengths = _lengths(source, batch_size)
            return BudgetPlan(batch_size, lengths, batching, source.describe(), seed, shuffle, make)

        return make()
    return IndexedPlan(
        lambda: choose_order(len(source), source.blocks(), seed, shuffle, order),
        batching,
        source.describe(),
    )


def _lengths(source: Source, budget: Budget) -> Ids:
    for node in source.walk():
        if node.varies == MIX:  # Its rows move, so not even given lengths would hold.
            require_steady(node, "Budget")
    if source.blocks():
        checks.warn(f"A Budget joins rows from anywhere. {SCATTERED_READS}")
    if budget._lengths is None:
        found = [
            lengths_of(column_of(columns, budget._field), functools.partial(source.name_row, rows))
            for rows, columns in chunks(source, "Budget", located=True)
        ]
        return np.concatenate([np.empty(0, np.int64), *found])
    if len(budget._lengths) != len(source):
        raise ValueError(
            f"there are {len(budget._lengths)} lengths for {len(source)} rows; give one each"
        )
    return budget._lengths
