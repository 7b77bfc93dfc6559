"""Where one epoch of a DataLoader stands, and how it is drawn again."""

import contextlib
import copy
import itertools
from collections.abc import Mapping
from typing import Any

from feedline.compat.torch import replay
from feedline.compat.torch.keys import Keys, batches_of_keys
from feedline.compat.torch.sources import EpochSetup


class Progress:
    """It holds all that a state needs to resume within the epoch."""

    def __init__(
        self,
        settings: Any,
        setup: EpochSetup,
        workers: dict[str, Any],
        loaded: Mapping[str, Any] | None,
    ) -> None:
        self.setup, self.workers = setup, workers
        """`workers` is for an IterableDataset: whose turn it is, and where each stands."""
        self.given: int = loaded["given"] if loaded else 0
        """How many batches had been delivered when this iterator began."""
        if loaded:
            replay.restore_own(settings, loaded["samplers"], epochs_too=True)
        self._samplers = replay.own_states(settings)
        with replay.with_globals(loaded["at the start"]) if loaded else contextlib.nullcontext():
            self.at_start = replay.global_states()
            keys = batches_of_keys(settings)
            # The first is drawn now, while the generators are as they were.
            drawn = list(itertools.islice(keys, 1))
            self.keys = itertools.chain(drawn, keys)
            self._latest: Keys = []
            for skipped in itertools.islice(self.keys, self.given):
                self._latest = skipped
        if loaded and loaded["latest keys"] not in (None, replay.checksum(self._latest)):
            raise RuntimeError(
                "the sampler now gives another order than when the state was saved, so samples "
                "would repeat or be missed. Give it a seed, a torch.Generator or a state_dict. "
                "Each rank needs its own state"
            )

    def saved(self, given: int, latest: Keys | None) -> dict[str, Any]:
        return {
            "given": given,
            "epoch": self.setup.number,
            "seed": self.setup.seed,
            "pipe seed": self.setup.pipes and self.setup.pipes.seed,
            "latest keys": replay.checksum(self._latest if latest is None else latest),
            **copy.deepcopy({"workers": self.workers, "samplers": self._samplers}),
            "at the start": self.at_start,
        }
