"""Feedline's loop, set up to run one of PyTorch's loaders."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data as torch_data

from feedline.batch.collate import Collate
from feedline.compat.torch.collation import DefaultCollate
from feedline.compat.torch.inherited import module_settings
from feedline.compat.torch.sampler_plan import SamplerPlan
from feedline.compat.torch.sources import Iterated, MapStyle, Workers, as_columns
from feedline.datasets.base import Source
from feedline.deliver.transfer import Delivery
from feedline.engine.engine import Pipeline
from feedline.engine.position import Feed, Pass
from feedline.engine.step import Step
from feedline.execute.buffers import Pool
from feedline.execute.tuning import ExecutorOptions
from feedline.plan.protocol import Exhausted
from feedline.plan.task import Cursor

_DEFAULT_PREFETCH = 2


class Engine:
    """Makes the batches for one iterator of lists of keys at a time."""

    def __init__(
        self,
        loader: Any,
        source: Source,
        collate: Any,
        workers: int | None,
        unbatched: bool = False,
    ) -> None:
        self.plan = SamplerPlan()
        step = Step(loader.dataset, source, (0, 1), collate, unbatched, seeds=bool(workers))
        executor = "auto" if workers is None else "process" if workers else "inline"
        factor = loader.prefetch_factor
        ahead = factor * workers if workers and factor != _DEFAULT_PREFETCH else "auto"
        if workers == 0:  # The loop may change the dataset or the sampler at any step.
            ahead = 0
        # An iterator cannot go back, and the rest of a longer task could be run after later ones.
        in_turn = loader.worker_init_fn is not None or isinstance(source, Iterated)
        choice = ExecutorOptions.checked(
            executor, "auto" if workers is None else workers, ahead, loader.timeout or None
        )._replace(in_turn=in_turn)
        delivery = Delivery("numpy" if step.rule is None else "torch", None, None)
        plan: Any = self.plan
        self.pipeline = Pipeline(step, choice)
        self.feed = Feed(plan, self.pipeline, delivery)

    def batches_from(self, position: int) -> Iterator[Any]:
        self.feed.start_afresh(Cursor(0, position, position))
        batches = Pass(self.feed, None)
        with contextlib.suppress(Exhausted):
            yield from batches


class Unbuffered(Engine):
    """Without workers nothing may be made ahead, so the ring and its bookkeeping are left out."""

    def batches_from(self, position: int) -> Iterator[Any]:
        plan, source, tally = self.plan, self.pipeline.step.source, self.pipeline.tally
        assert isinstance(source, MapStyle)
        alloc = Pool().alloc
        collate, rule = DefaultCollate._collate_columns, Collate()._rule
        tally.executor, ended = ("inline", 0, "as asked, with num_workers=0"), time.perf_counter()
        while True:
            began = time.perf_counter()
            if (keys := plan.take(position)) is None:
                return
            samples = source.read(keys)
            (batch,) = collate(samples, (0, len(keys)), rule, alloc, torch.from_numpy)
            now, position = time.perf_counter(), position + 1
            tally.rows, tally.batches = tally.rows + len(keys), tally.batches + 1
            tally.stages["read"] += now - began
            tally.waited += now - began
            tally.seconds, ended = tally.seconds + now - ended, now
            yield batch


def engines_for(loader: Any) -> list[Engine]:
    dataset, collate, count = loader.dataset, loader.collate_fn, loader.num_workers
    workers = Workers(
        count,
        loader.worker_init_fn,
        loader.persistent_workers,
        module_settings(loader) if count else {},
    )
    if isinstance(dataset, torch_data.IterableDataset):
        # Each worker has an iterator of its own, and so an engine.
        how = loader.batch_size, loader.drop_last, collate
        return [
            Engine(loader, Iterated(dataset, workers, number, *how), _as_it_is, min(count, 1), True)
            for number in range(max(count, 1))
        ]
    if loader.batch_sampler is None:
        return [Engine(loader, MapStyle(dataset, workers, False), collate, count, True)]
    is_default = collate is torch_data.default_collate
    if is_default and (columns := as_columns(loader)):
        return [Engine(loader, columns, None, None)]
    kind = Unbuffered if is_default and not count else Engine
    return [
        kind(
            loader,
            MapStyle(dataset, workers, True),
            DefaultCollate() if is_default else collate,
            count,
        )
    ]


def _as_it_is(batch: Any) -> Any:
    return batch
