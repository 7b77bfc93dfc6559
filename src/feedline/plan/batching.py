"""How an epoch's rows fall into steps and ranks, whatever they are read from."""

from typing import Any, NamedTuple

from feedline.common import checks


class EmptyEpoch(ValueError):
    """An epoch would have no batch."""


class Batching(NamedTuple):
    batch_size: int
    last: str
    rank: int
    world_size: int

    @classmethod
    def checked(cls, batch_size: Any, last: str, shard: tuple[int, int]) -> "Batching":
        # Ready batches are planned as batches of one record.
        size = 1 if batch_size is None else checks.whole("batch_size", batch_size, 1)
        checks.one_of("last", last, ("keep", "drop", "fill", "wrap"))
        return cls(size, last, *shard)

    @property
    def stride(self) -> int:
        return self.batch_size * self.world_size

    def steps(self, rows: int) -> int:
        return rows // self.stride if self.last == "drop" else -(-rows // self.stride)

    def filler(self, have: int, rows: int) -> list[int]:
        """Which of a short step's `rows` this rank copies. Never earlier ones: they may be gone."""
        want = self.batch_size if self.last == "fill" else 1
        return [(self.rank + self.world_size * slot) % rows for slot in range(have, want)]

    def nothing_left_by_drop(self, rows: int) -> EmptyEpoch:
        return EmptyEpoch(
            f"last='drop' leaves no batch: an epoch has {rows} rows and a step takes "
            f"{self.stride}. Lower batch_size, or choose another policy"
        )
