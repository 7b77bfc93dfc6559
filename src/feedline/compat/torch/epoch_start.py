"""How one epoch of a DataLoader began, from which its keys can be drawn again."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from feedline.compat.torch import replay
from feedline.compat.torch.keys import Keys, batches_of_keys
from feedline.compat.torch.sources import EpochSetup
from feedline.streams.iterables import has_state


class EpochStart(NamedTuple):
    """The epoch's seeds, and the samplers and global generators before its first draw."""

    setup: EpochSetup
    samplers: list[dict[str, Any]]
    generators: Callable[[], dict[str, Any]]

    def saved(self) -> dict[str, Any]:
        return {
            "epoch": self.setup.number,
            "seed": self.setup.seed,
            "pipe seed": self.setup.pipes and self.setup.pipes.seed,
            "samplers": self.samplers,
            "at the start": self.generators(),
        }


def first_keys(loader: Any) -> Iterator[Keys]:
    """Each batch's keys. The first are drawn at once, while the generators are as they were."""
    keys = batches_of_keys(loader)
    drawn = list(itertools.islice(keys, 1))
    # A sampler whose own state is from the end of a pass gives nothing, and then starts over.
    if not drawn and any(map(has_state, replay.holders(loader)[1:])):
        keys = batches_of_keys(loader)
        drawn += itertools.islice(keys, 1)
    return itertools.chain(drawn, keys)


def resumed_keys(loader: Any, state: Mapping[str, Any]) -> Iterator[Keys]:
    """The keys from the state's latest batch on, that one included."""
    samplers = state["samplers"]
    # A sampler's own state may still have told how far it had come in the pass before.
    without_own = [{key: each[key] for key in each.keys() - {"own"}} for each in samplers]
    for states in [samplers] if samplers == without_own else [samplers, without_own]:
        replay.restore_own(loader, states, epochs_too=True)
        with replay.with_globals(state["at the start"]):
            keys = itertools.islice(first_keys(loader), state["given"] - 1, None)
            latest = next(keys, [])
        if state["latest keys"] in (None, replay.checksum(latest)):
            return itertools.chain([latest], keys)
    raise RuntimeError(
        "the sampler now gives another order than when the state was saved, so samples "
        "would repeat or be missed. Give it a seed, a torch.Generator or a state_dict. "
        "Each rank needs its own state"
    )
