"""How many rows of each source an epoch of a mix holds, and where. Saved states depend on it."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from feedline import _native
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.plan.randomness import derive

_ONE = 2**64
_GOLDEN = 0x9E3779B97F4A7C15


def checked_weights(names: Sequence[str], weights: Any) -> list[Fraction]:
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"weights must be a dict by name, as the datasets are, not {checks.brief(weights)}"
        )
    known = set(names)
    for name in weights:
        if name not in known:
            raise ValueError(f"there is a weight for {name!r}, but the datasets are {list(names)}")
    exact = []
    for name in names:
        if name not in weights:
            raise ValueError(f"{name!r} has no weight. Give it one, or 0 to leave it out")
        weight = weights[name].item() if hasattr(weights[name], "item") else weights[name]
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {name!r} is {weight!r}; use a finite number from 0 up")
        exact.append(Fraction(str(float(weight))))  # 0.1 is then a tenth
    if not any(exact):
        raise ValueError("all weights are 0; at least one must be positive")
    return exact


def describe_mix(
    names: Iterable[str], shares: Sequence[Fraction], sources: Iterable[str], run_length: int
) -> str:
    """`sources` has each one's size and description."""
    each = (f"{name!r}: {share} of {text}" for name, share, text in zip(names, shares, sources))
    return f"mix({', '.join(each)})" + (f" in runs of {run_length}" if run_length > 1 else "")


class Schedule:
    """Says which source each position belongs to. A quota is a source's share, rounded.

    It is rounded up in some epochs and down in others, so that over time even a share of less
    than one row is met.
    """

    def __init__(self, weights: Sequence[Fraction], size: int) -> None:
        self.weights, self.size, total = weights, size, sum(weights)
        edges = itertools.accumulate(weights, initial=Fraction(0))
        self._edges = tuple(math.floor(edge / total * size * _ONE) for edge in edges)

    def before(self, epoch: int) -> tuple[int, ...]:
        """How many rows each source has given in earlier epochs."""
        return _rows_before(self._edges, epoch)

    def places(self, seed: int, epoch: int, positions: Ids) -> tuple[Ids, Ids]:
        """The source at each position, and how many rows it has given earlier in the epoch."""
        return _native.mix_places(derive(seed, "mix", epoch), self._quotas(epoch), positions)

    def sources(self, seed: int, epoch: int, positions: Ids) -> Ids:
        """The first half of `places`, in a third of the time."""
        return _native.mix_sources(derive(seed, "mix", epoch), self._quotas(epoch), positions)

    def given(self, seed: int, epoch: int, position: int) -> Ids:
        """How many rows each source has given before a position, in all epochs."""
        within = _native.mix_counts(derive(seed, "mix", epoch), self._quotas(epoch), position)
        return within + self.before(epoch)

    def _quotas(self, epoch: int) -> list[int]:
        return [after - before for before, after in zip(self.before(epoch), self.before(epoch + 1))]


@functools.lru_cache(maxsize=64)
def _rows_before(edges: tuple[int, ...], epoch: int) -> tuple[int, ...]:
    """Epoch e rounds every edge down after adding 1/2 + e times the golden ratio."""
    sums = [_floor_sum(epoch, _GOLDEN, edge + _ONE // 2, _ONE) for edge in edges]
    return tuple(high - low for low, high in itertools.pairwise(sums))


def _floor_sum(count: int, step: int, start: int, divisor: int) -> int:
    """The sum of (start + i * step) // divisor for i below `count`, in logarithmic time."""
    total = 0
    while count:
        total += step // divisor * count * (count - 1) // 2 + start // divisor * count
        step, start = step % divisor, start % divisor
        # What is left counts the points under a line, and they can be counted along the other axis.
        count, start = divmod(step * count + start, divisor)
        step, divisor = divisor, step
    return total
