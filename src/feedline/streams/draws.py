"""Lends the global generators to the user's iterable, and notes whether it draws from them."""

from feedline.common.generators import OwnGenerators
from feedline.execute.seed_hooks import SeedHooks


class StreamDraws:
    """What one pass over the user's iterable has to do with the global generators."""

    def __init__(self, hooks: SeedHooks, has_drawn: bool, is_unknown: bool) -> None:
        self._generators, self._hooks = OwnGenerators(), hooks
        self.has_drawn = has_drawn or bool(hooks.found)
        self.draws_on = bool(hooks.found)
        """Whether it draws also after it has opened a part."""
        self._are_lent = False
        self._is_unknown = is_unknown
        """Whether a loaded state does not say if it drew."""

    def __enter__(self) -> None:
        self._generators.__enter__()
        self._are_lent = True

    def __exit__(self, *error: object) -> None:
        self._are_lent = self._is_unknown = False
        self._generators.__exit__()
        self.has_drawn |= self._generators.drawn_from
        self.draws_on |= self._generators.drawn_from_later

    def seed(self, key: int) -> None:
        if self._are_lent:
            self._generators.seed(key)
            self._hooks.seed(key)

    def end(self) -> None:
        """Spares keeping the generators' states, as no draw will follow."""
        self._generators.forget()

    def close(self) -> None:
        self._hooks.restore()

    def check_replay(self) -> None:
        """Draws that only a replay shows were made on the thread, where nothing seeds them."""
        if self._are_lent and not (self.has_drawn or self._is_unknown):
            self._generators.note_draws()
            if self._generators.drawn_from:
                raise RuntimeError(
                    "the stream began to draw from the global random generators while it was read "
                    "ahead, so its records cannot be made again. Give it a generator of its own, "
                    "as in random.Random(0), or pass prefetch=0 from the start. To go on although "
                    "records may repeat or be missed, use load_state_dict(state, changed=True)"
                )
