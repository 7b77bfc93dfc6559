"""The parts of PyTorch's loader through which training code steers one."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from feedline.common import checks
from feedline.engine.epochs import Epochs
from feedline.engine.passes import Pass


class Sampler:
    """All that training code asks of a sampler."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


class StepSampler:
    """Lets code skip steps of a loader in the way that it skips those of PyTorch's.

    Such code builds one of PyTorch's loaders from `batch_sampler` and `collate_fn`, and drops the
    sampler's first lists of keys. These lists are empty, so PyTorch reads nothing. `next_batch`
    serves as the `collate_fn`, and begins the loader's own pass at the step that has been reached.
    """

    def __init__(self, position: Callable[[], Epochs], for_pass: Callable[[], Epochs]) -> None:
        self._position, self._for_pass, self._step = position, for_pass, 0
        self._pass: Pass | None = None

    def __len__(self) -> int:
        return self._position().length()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[list[Any]]:
        position, self._pass = self._position(), None
        length = position.plan.length(position.cursor)
        for step in itertools.islice(itertools.count(), length):
            self._step = step
            yield []
        if self._pass is None and length:  # Every step was skipped.
            position.skip_to(position.cursor.epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        position = self._position()
        if (stream := position.cursor.stream) and stream.epoch_size:
            position.skip_to(epoch, 0)  # Its epochs go on from each other.
        position.set_epoch(epoch, None)

    def next_batch(self, samples: Any) -> Any:
        if not isinstance(samples, list) or samples:
            raise TypeError(
                f"a Loader collates only its own rows, not {checks.brief(samples)}. To skip "
                "batches of an IterableDataset, wrap it as fl.stream(lambda: dataset)"
            )
        self._pass = self._pass or Pass(self._for_pass, None, self._step)
        return next(self._pass)
