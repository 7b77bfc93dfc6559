"""Feedline's loop, set up to run one of PyTorch's loaders."""

import contextlib
import itertools
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils import data as torch_data

from feedline import checks
from feedline.batch.collate import Collate
from feedline.batch.compare import array_checksum, checksum
from feedline.compat.torch.collation import DefaultCollate
from feedline.compat.torch.sampler_plan import SamplerPlan
from feedline.compat.torch.sources import Iterated, MapStyle, Workers, module_settings, tensor_rows
from feedline.datasets.base import Source
from feedline.deliver.transfer import Delivery
from feedline.execute.buffers import Pool
from feedline.execute.pickling import pickle_job
from feedline.execute.tuning import Choice
from feedline.passes import Feed, Pass
from feedline.pipeline import Pipeline
from feedline.plan.protocol import Exhausted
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
        self.tally = tally
        step = Step(
            loader.dataset,
            source,
            (0, 1),
            collate,
            unbatched,
            None,
            None,
            None,
            False,
            seeds=bool(workers),
        )
        executor = "auto" if workers is None else "process" if workers else "inline"
        factor = loader.prefetch_factor
        ahead = factor * workers if workers and factor != _DEFAULT_PREFETCH else None
        if workers == 0:  # The loop may change the dataset or the sampler at any step.
            ahead = 0
        choice = Choice.checked(
            executor, "auto" if workers is None else workers, ahead, loader.timeout or None
        )
        delivery = Delivery("numpy" if step.rule is None else "torch", None, None)
        plan: Any = self.plan
        self.pipeline = Pipeline(step, choice, ahead, tally)
        self.feed = Feed(
            source,
            0,
            plan,
            self.pipeline,
            delivery,
            with_info=False,
            marks_filler=True,
            progress=False,
            tally=tally,
            skip_limit=None,
        )

    def batches_from(self, position: int) -> Iterator[Any]:
        self.feed.start_afresh(Cursor(0, position, position))
        batches = Pass(self.feed, None)
        with contextlib.suppress(Exhausted):
            yield from batches


class Unbuffered(Engine):
    """Without workers nothing may be made ahead, so the ring and its bookkeeping are left out."""

    def batches_from(self, position: int) -> Iterator[Any]:
        assert isinstance(self.source, MapStyle)
        plan, tally, alloc = self.plan, self.tally, Pool().alloc
        collate, rule, to_tensor = (
            DefaultCollate._collate_columns,
            Collate()._rule,
            torch.from_numpy,
        )
        tally.executor, ended = ("inline", 0, "as asked, with num_workers=0"), time.perf_counter()
        while True:
            began = time.perf_counter()
            if (keys := plan.take(position)) is None:
                return
            batch = collate(self.source.read(keys), (0, len(keys)), rule, alloc, to_tensor)[0]
            now, position = time.perf_counter(), position + 1
            tally.rows, tally.batches = tally.rows + len(keys), tally.batches + 1
            tally.stages["read"] += now - began
            tally.waited, tally.seconds, ended = (
                tally.waited + now - began,
                tally.seconds + now - ended,
                now,
            )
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
    if is_default and (columns := _as_columns(loader)):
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


def _as_columns(loader: Any) -> Source | None:
    batches = loader.batch_sampler
    is_usual = (
        type(batches) is torch_data.BatchSampler and type(batches.sampler) in _INTEGER_SAMPLERS
    )
    return tensor_rows(loader.dataset) if is_usual and not loader.worker_init_fn else None


def fingerprint(loader: Any) -> object:
    """Differs whenever PyTorch's next epoch would see something that running engines would not."""
    names = ("dataset", "collate_fn", "worker_init_fn", "num_workers", "timeout", "prefetch_factor")
    settings: list[Any] = [
        value if isinstance(value, int | float) else id(value)
        for value in map(vars(loader).get, names)
    ]
    if loader.batch_sampler is not None and (columns := _as_columns(loader)):
        places = (
            node.array.__array_interface__ for node in columns.walk() if hasattr(node, "array")
        )
        return settings, columns.describe(), list(places)
    if not loader.num_workers:
        return settings
    if loader.persistent_workers:
        return settings, _shared_values(loader.dataset)
    settings.append(module_settings(loader))
    pickler = pickle_job((loader.dataset, loader.collate_fn, loader.worker_init_fn), None)
    return settings, zlib.crc32(pickler.file.getvalue()), list(map(array_checksum, pickler.arrays))


def _shared_values(dataset: Any) -> list[Any]:
    """Forked workers would see changes to these."""
    attributes = getattr(dataset, "__dict__", {})
    inner = [attributes["dataset"]] if "dataset" in attributes else attributes.get("datasets", ())
    shared = (
        v for v in attributes.values() if isinstance(v, torch.Tensor) and v.is_cpu and v.is_shared()
    )
    return [*map(checksum, shared), *map(_shared_values, inner)]


class Turns:
    """The batches of an IterableDataset's workers, one from each in turn until all have ended."""

    def __init__(
        self, engines: list[Engine], seed: int, state: dict[str, Any], before: Any
    ) -> None:
        """`state` is kept up to date. `before` has the generators for reading up to it inline."""
        state.setdefault("turn", 0)
        places = state.setdefault(
            "places", [{"given": 0, "first": None, "own": None} for _ in engines]
        )
        self._engines, self._state, self._places = engines, state, places
        for engine, place in zip(engines, places):
            base = itertools.repeat((place["given"], place["own"], before))
            keys = zip(zip(itertools.count(place["given"]), base))
            engine.plan.begin(keys, seed, place["given"])
        self._running = {n: each.batches_from(places[n]["given"]) for n, each in enumerate(engines)}
        if len(engines) > 1:  # so that the workers start side by side
            with ThreadPoolExecutor(len(engines)) as pool:
                for engine in engines:
                    pool.submit(engine.pipeline.start)

    def __next__(self) -> Any:
        while self._running:
            number = self._state["turn"]
            self._state["turn"] = (number + 1) % len(self._engines)
            if number not in self._running:
                continue
            place = self._places[number]
            place["given"] += 1
            try:
                made = next(self._running[number])
            except Exception:
                self._running[number] = self._engines[number].batches_from(place["given"])
                raise
            if not made:
                place["given"] -= 1
                del self._running[number]
                continue
            batch, first, place["own"] = made
            if None not in (first, place["first"]) and first != place["first"]:
                checks.warn(
                    "The IterableDataset began with another record when it was read again, so "
                    "records may repeat or be missed. Give it a fixed seed, or a state_dict"
                )
            place["first"] = first
            return batch
        raise StopIteration
