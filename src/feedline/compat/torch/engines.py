"""Feedline's loop, set up to run one of PyTorch's loaders."""

import itertools
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch.utils import data as torch_data

from feedline.batch.compare import array_checksum
from feedline.compat.torch.collation import DefaultCollate
from feedline.compat.torch.sampler_plan import SamplerPlan
from feedline.compat.torch.sources import Iterated, MapStyle, Workers, tensor_rows
from feedline.datasets.base import Source
from feedline.deliver.transfer import Delivery
from feedline.execute.pickling import pickle_job
from feedline.execute.tuning import Choice
from feedline.passes import Feed, Pass
from feedline.pipeline import Pipeline
from feedline.plan.task import Cursor
from feedline.stats import Tally
from feedline.step import Step

_DEFAULT_PREFETCH = 2
_INTEGER_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)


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
        self.plan, tally, self.source = SamplerPlan(), Tally(), source
        step = Step(loader.dataset, source, (0, 1), collate, unbatched, None, None, None, False)
        executor = "auto" if workers is None else "process" if workers else "inline"
        factor = loader.prefetch_factor
        ahead = factor * workers if workers and factor != _DEFAULT_PREFETCH else None
        choice = Choice.checked(
            executor, "auto" if workers is None else workers, ahead, loader.timeout or None
        )
        delivery = Delivery("numpy" if step.rule is None else "torch", None, None)
        plan: Any = self.plan
        self.feed = Feed(
            source,
            0,
            plan,
            Pipeline(step, choice, ahead, tally),
            delivery,
            with_info=False,
            marks_filler=True,
            progress=False,
            tally=tally,
            skip_limit=None,
        )

    def batches_from(self, position: int) -> Iterator[Any]:
        if not self.plan.has(position):
            return iter(())
        self.feed.start_afresh(Cursor(0, position, position))
        return Pass(self.feed, None)


def engines_for(loader: Any) -> list[Engine]:
    dataset, collate, count = loader.dataset, loader.collate_fn, loader.num_workers
    workers = Workers(count, loader.worker_init_fn, loader.persistent_workers)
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
    if is_default and (columns := _as_columns(loader)):
        return [Engine(loader, columns, None, None)]
    return [
        Engine(
            loader,
            MapStyle(dataset, workers, True),
            DefaultCollate() if is_default else collate,
            count,
        )
    ]


def _as_it_is(batch: Any) -> Any:
    return batch


def _as_columns(loader: Any) -> Source | None:
    batches = loader.batch_sampler
    is_usual = (
        type(batches) is torch_data.BatchSampler and type(batches.sampler) in _INTEGER_SAMPLERS
    )
    return tensor_rows(loader.dataset) if is_usual and not loader.worker_init_fn else None


def fingerprint(loader: Any) -> object:
    """Differs whenever PyTorch's next epoch would see something that running engines would not."""
    names = ("dataset", "collate_fn", "worker_init_fn", "num_workers", "timeout", "prefetch_factor")
    settings = [
        value if isinstance(value, int | float) else id(value)
        for value in map(vars(loader).get, names)
    ]
    if loader.batch_sampler is not None and (columns := _as_columns(loader)):
        places = (
            node.array.__array_interface__ for node in columns.walk() if hasattr(node, "array")
        )
        return settings, columns.describe(), list(places)
    if not loader.num_workers or loader.persistent_workers:
        return settings
    pickler = pickle_job((loader.dataset, loader.collate_fn, loader.worker_init_fn), None)
    return settings, zlib.crc32(pickler.file.getvalue()), list(map(array_checksum, pickler.arrays))


class Turns:
    """The batches of an IterableDataset's workers, one from each in turn until all have ended."""

    def __init__(self, engines: list[Engine], seed: int, given: list[int], turn: int) -> None:
        self._engines, self.given, self.turn = engines, given, turn
        for engine, position in zip(engines, given):
            engine.plan.begin(([index] for index in itertools.count(position)), seed, position)
        self._running = {n: each.batches_from(given[n]) for n, each in enumerate(engines)}
        if len(engines) > 1:  # so that the workers start side by side
            with ThreadPoolExecutor(len(engines)) as pool:
                for engine in engines:
                    pool.submit(engine.feed.peek)

    def __next__(self) -> Any:
        while self._running:
            number, self.turn = self.turn, (self.turn + 1) % len(self._engines)
            if number not in self._running:
                continue
            self.given[number] += 1
            try:
                boxed = next(self._running[number])
            except Exception:
                self._running[number] = self._engines[number].batches_from(self.given[number])
                raise
            if boxed:
                return boxed[0]
            del self._running[number]
        raise StopIteration
