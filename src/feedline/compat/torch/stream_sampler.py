"""LibTorch's stream sampler."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from feedline.common import checks

_KEY = "examples_retrieved_so_far"


class BatchSize(int):
    """How many examples to take from the stream."""

    def size(self) -> int:
        """The same number, as LibTorch asks for it."""
        return int(self)


class StreamSampler:
    """Counts out an epoch of a stream in batch sizes, as `fl.stream(epoch_size=...)` does.

    epoch_size: the examples in an epoch.
    """

    def __init__(self, epoch_size: int) -> None:
        self._epoch_size = checks.whole("epoch_size", epoch_size)
        self._retrieved = 0

    def next(self, batch_size: int) -> BatchSize | None:
        """The size of the next batch, or None when the epoch is spent.

        batch_size: the most examples to take.
        """
        wanted, left = checks.whole("batch_size", batch_size), self._epoch_size - self._retrieved
        if left < 0:
            raise RuntimeError(
                f"{self._retrieved} examples are retrieved of an epoch of {self._epoch_size}. "
                "Load the archive into a sampler of the size that saved it, or call reset()"
            )
        if left == 0:
            return None
        size = BatchSize(min(wanted, left))
        self._retrieved += size
        return size

    def reset(self, new_size: int | None = None) -> None:
        """Begins another epoch.

        new_size: the examples in an epoch from now on. By default it is unchanged.
        """
        if new_size is not None:
            self._epoch_size = checks.whole("new_size", new_size)
        self._retrieved = 0

    def save(self, archive: MutableMapping[str, Any]) -> None:
        """Writes the count so far. As in LibTorch, the epoch size is not saved.

        archive: any mapping that can be written to.
        """
        archive[_KEY] = self._retrieved

    def load(self, archive: Mapping[str, Any]) -> None:
        """Goes on from the count that `save` wrote.

        archive: the mapping that `save` wrote to.
        """
        if _KEY not in archive:
            raise ValueError(f"the archive has no {_KEY!r}, so no StreamSampler saved it")
        self._retrieved = checks.whole(_KEY, archive[_KEY])
