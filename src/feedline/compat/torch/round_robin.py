"""Takes an IterableDataset's batches from its workers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from feedline.common import checks
from feedline.compat.torch.engines import Engine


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
