"""What PyTorch's forked workers would inherit in each epoch, and fresh ones must be given."""

import inspect
import sys
import zlib
from typing import Any

import torch

from feedline.batch.compare import array_checksum, checksum
from feedline.compat.torch.datapipes import unwrapped
from feedline.compat.torch.sources import as_columns
from feedline.execute.process.pickling import pickle_job


def fingerprint(loader: Any) -> object:
    """Differs whenever PyTorch's next epoch would see something that running engines would not."""
    names = ("dataset", "collate_fn", "worker_init_fn", "num_workers", "timeout", "prefetch_factor")
    settings: list[Any] = [
        value if isinstance(value, int | float) else id(value)
        for value in map(vars(loader).get, names)
    ]
    if loader.batch_sampler is not None and (columns := as_columns(loader)):
        places = (
            node.array.__array_interface__ for node in columns.walk() if hasattr(node, "array")
        )
        return settings, columns.describe(), list(places)
    if not loader.num_workers:
        return settings
    if loader.persistent_workers:
        return settings, _shared_values(loader.dataset)
    settings.append(module_settings(loader))
    pickler = pickle_job(
        (unwrapped(loader.dataset), loader.collate_fn, loader.worker_init_fn), None
    )
    return settings, zlib.crc32(pickler.file.getvalue()), list(map(array_checksum, pickler.arrays))


def _shared_values(dataset: Any) -> list[Any]:
    """Checksums of the dataset's shared tensors, as forked workers would see those change."""
    attributes = getattr(dataset, "__dict__", {})
    inner = [attributes["dataset"]] if "dataset" in attributes else attributes.get("datasets", ())
    shared = (
        v for v in attributes.values() if isinstance(v, torch.Tensor) and v.is_cpu and v.is_shared()
    )
    return [*map(checksum, shared), *map(_shared_values, inner)]


def module_settings(loader: Any) -> dict[str, dict[str, Any]]:
    """The plain variables of the user's modules around the dataset, which a fork would inherit."""
    dataset, names = loader.dataset, {getattr(loader.collate_fn, "__module__", None)}
    while dataset is not None:
        names.update(kind.__module__ for kind in type(dataset).__mro__)
        dataset = getattr(dataset, "__dict__", {}).get("dataset")
    near = [sys.modules[name] for name in names if name in sys.modules]
    near += [v for m in filter(_is_users, near) for v in vars(m).values() if inspect.ismodule(v)]
    return {
        module.__name__: {
            name: value
            for name, value in vars(module).items()
            if type(value) in (int, float, bool, str) and not name.startswith("__")
        }
        for module in near
        if _is_users(module) and module.__name__ != "__main__"
    }


def _is_users(module: Any) -> bool:
    path = getattr(module, "__file__", None) or sys.prefix
    is_installed = path.startswith((sys.prefix, sys.base_prefix)) or "-packages" in path
    return module.__name__ == "__main__" or not (
        is_installed or module.__name__.startswith("feedline")
    )
