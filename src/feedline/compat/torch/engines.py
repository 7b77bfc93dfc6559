"""Feedline's engines, built from the settings of one of PyTorch's loaders."""

from typing import Any

from torch.utils import data as torch_data

from feedline.compat.torch import pinning
from feedline.compat.torch.collation import DefaultCollate
from feedline.compat.torch.epoch import Epoch
from feedline.compat.torch.sources import TorchSource, Workers, as_columns
from feedline.datasets.stored import Dense
from feedline.deliver.transfer import Delivery
from feedline.engine.engine import EngineOptions, LoaderEngine, build_engine
from feedline.engine.stats import Stats
from feedline.engine.step import StepOptions
from feedline.execute.context import UserCode
from feedline.execute.options import ExecutorOptions
from feedline.execute.tuning import has_processes

_DEFAULT_PREFETCH = 2


class Engines:
    """One loader's engines. An epoch that is over leaves its engine and workers to the next."""

    def __init__(self) -> None:
        self._lent: list[tuple[object, Epoch]] = []
        """Each engine's latest epoch, with the settings that the engine was built from."""
        self._built_from: object = None

    def idle_for(self, loader: Any) -> LoaderEngine:
        """An engine for the loader as it is now. Pass its epoch to `lend`."""
        self._built_from = now = _settings(loader)
        idle = [each for each in self._lent if each[1].has_left_engine]
        self._lent = [each for each in self._lent if not each[1].has_left_engine]
        fitting = [each for each in idle if each[0] == now]
        self._lent += fitting[:-1]
        engine = fitting[-1][1].engine if fitting else _engine_for(loader)
        engine.discard()
        engine.take_up_changes(holds_batches=False)
        engine.delivery.close()
        return engine

    def lend(self, epoch: Epoch) -> Epoch:
        self._lent.append((self._built_from, epoch))
        return epoch

    def stats(self, loader: Any) -> Stats:
        if not self._lent:
            return _engine_for(loader).tally.stats()
        _, epoch = self._lent[-1]
        if is_direct(epoch.engine):  # All of the wait is reading, which spares each batch a clock.
            stages, waited = epoch.engine.tally.stages, epoch.engine.tally.waited
            stages["read"] = waited - stages["deliver"]
        return epoch.stats()

    def close(self) -> None:
        for _, epoch in self._lent:
            epoch.engine.close()


def worker_count(loader: Any) -> int:
    """Where there are no worker processes, the loader's own process is the one worker."""
    return int(loader.num_workers if has_processes() else min(loader.num_workers, 1))


def is_direct(engine: LoaderEngine) -> bool:
    """Whether the user's dataset is read without workers."""
    return isinstance(node := engine.step.node, TorchSource) and not node.workers.total


def _settings(loader: Any) -> object:
    """What an engine is built from, and does not follow by itself."""
    objects = loader.dataset, loader.collate_fn, loader.worker_init_fn
    numbers = loader.num_workers, loader.timeout, loader.prefetch_factor, _pins(loader)
    if not (columns := as_columns(loader)):
        return list(map(id, objects)), numbers
    places = [node.array.__array_interface__ for node in columns.walk() if isinstance(node, Dense)]
    return list(map(id, objects)), numbers, columns.describe(), places


def _pins(loader: Any) -> bool:
    return bool(loader.pin_memory and pinning.is_possible())


def _engine_for(loader: Any) -> LoaderEngine:
    count, timeout, collate = worker_count(loader), loader.timeout or None, loader.collate_fn
    is_batched = loader.batch_sampler is not None
    is_default = is_batched and collate is torch_data.default_collate
    if is_default and (node := as_columns(loader)):
        step, where = StepOptions(), ExecutorOptions(timeout=timeout)
    else:
        workers = Workers(count, loader.worker_init_fn, loader.persistent_workers)
        node = TorchSource(loader.dataset, workers, is_batched)
        step = StepOptions(
            DefaultCollate() if is_default else collate, ready_batches=not is_batched
        )
        # Without workers nothing is made ahead, as the loop may change the dataset or the sampler.
        factor = loader.prefetch_factor if count else 0
        ahead = None if factor == _DEFAULT_PREFETCH else factor * count
        where = ExecutorOptions("process" if count else "inline", count, ahead, timeout)
    # Without workers, PyTorch's datasets draw from the caller's generators.
    code = UserCode(getattr(node, "dataset", None), (0, 1), is_seeded=bool(count))
    # Only the step leaves NumPy arrays, and it reads neither iterables nor data without workers.
    is_iterable = isinstance(loader.dataset, torch_data.IterableDataset)
    is_stepped = not isinstance(node, TorchSource) or (count and not is_iterable)
    framework = "torch" if step.collator and is_stepped else "numpy"
    delivery = (
        pinning.Pinning(framework, bool(count))
        if _pins(loader)
        else Delivery(framework, None, None)
    )
    engine = build_engine(node, EngineOptions(step, code, where, delivery))
    if isinstance(node, TorchSource) and not loader.persistent_workers:
        # PyTorch would fork new workers for each epoch, and they would see every change.
        engine.executor.checked_whole = node.dataset, collate, loader.worker_init_fn
    return engine
