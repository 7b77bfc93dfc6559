"""Refuses a scan that would keep one draw of something random for every epoch.

That code has drawn is no proof: a filter by label does not depend on the crop. So such rows are
read a second time, with other draws, and the results are compared.
"""

import functools
import pickle
import zlib
from typing import Any

from feedline.batch.structure import leaves
from feedline.common.generators import state_of
from feedline.common.tensors import from_tensor, is_tensor
from feedline.datasets.node import Node
from feedline.datasets.user import opened
from feedline.execute.reach import is_generator, reach
from feedline.execute.seed_hooks import generators_of, has_seed_hook


class KeptGenerators:
    """Those that a node's user code holds, Albumentations' and MONAI's among them."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __reduce__(self) -> Any:
        return KeptGenerators, (self._node,)

    @functools.cached_property
    def _found(self) -> list[Any]:
        values = [part.value for part in reach(opened(self._node))]
        hooked = (each for owner in filter(has_seed_hook, values) for each in generators_of(owner))
        return [*filter(is_generator, values), *hooked]

    def states(self) -> list[bytes]:
        return list(map(state_of, self._found))


def outline(result: Any) -> int:
    """A checksum that, unlike `compare.checksum`, also covers objects such as Pillow's images."""
    total = 0
    for value in leaves(result):
        try:
            data = pickle.dumps(from_tensor(value) if is_tensor(value) else value)
        except Exception:  # What cannot be pickled cannot be compared.
            data = type(value).__name__.encode()
        total = zlib.crc32(data, total)
    return total


def refusal(operation: str) -> ValueError:
    return ValueError(
        f"{operation} reads the rows once, but its result depends on random draws that your code "
        "makes, from the global generators or from one that it keeps. Every epoch would get the "
        f"same draw. Put the random part after {operation}. If one draw is meant, take it from a "
        "generator that is made for each sample, as in np.random.default_rng(sample['id'])"
    )
