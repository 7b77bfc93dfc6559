"""Feedline's engine, built from the settings of one of PyTorch's loaders."""

from typing import Any

from torch.utils import data as torch_data

from feedline.compat.torch.collation import DefaultCollate
from feedline.compat.torch.inherited import module_settings
from feedline.compat.torch.sources import TorchSource, Workers, as_columns
from feedline.deliver.transfer import Delivery
from feedline.engine.engine import EngineOptions, LoaderEngine, build_engine
from feedline.engine.step import StepOptions
from feedline.execute.context import UserCode
from feedline.execute.options import ExecutorOptions

_DEFAULT_PREFETCH = 2


def engine_for(loader: Any) -> LoaderEngine:
    count, timeout, collate = loader.num_workers, loader.timeout or None, loader.collate_fn
    is_batched = loader.batch_sampler is not None
    is_default = is_batched and collate is torch_data.default_collate
    if is_default and (node := as_columns(loader)):
        step, where = StepOptions(), ExecutorOptions(timeout=timeout)
    else:
        settings = module_settings(loader) if count else {}
        workers = Workers(count, loader.worker_init_fn, loader.persistent_workers, settings)
        node = TorchSource(loader.dataset, workers, is_batched)
        is_iterable = isinstance(loader.dataset, torch_data.IterableDataset)
        collate = DefaultCollate() if is_default and not is_iterable else collate
        step = StepOptions(collate, ready_batches=not is_batched)
        # Without workers nothing is made ahead, as the loop may change the dataset or the sampler.
        factor = loader.prefetch_factor if count else 0
        ahead = None if factor == _DEFAULT_PREFETCH else factor * count
        where = ExecutorOptions("process" if count else "inline", count, ahead, timeout)
    # Without workers, PyTorch's datasets draw from the caller's generators.
    code = UserCode(getattr(node, "dataset", None), (0, 1), is_seeded=bool(count))
    delivery = Delivery("torch" if step.collator else "numpy", None, None)
    return build_engine(node, EngineOptions(step, code, where, delivery))
