"""How an epoch's rows are divided into steps and ranks, for any kind of data."""

from typing import Any, NamedTuple

from feedline.common import checks


class EmptyEpoch(ValueError):
    """An epoch would have no batch."""


class Batching(NamedTuple):
    """The batch size, the policy for the last batch, and this process's rank among all ranks."""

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

    @property
    def shard(self) -> tuple[int, int]:
        return self.rank, self.world_size

    def steps(self, rows: int) -> int:
        return rows // self.stride if self.last == "drop" else -(-rows // self.stride)

    def filler(self, have: int, rows: int) -> list[int]:
        """The rows of a short step that this rank repeats. Earlier steps' rows may be gone."""
        want = self.batch_size if self.last == "fill" else 1
        return [(self.rank + self.world_size * slot) % rows for slot in range(have, want)]

    def nothing_left_by_drop(self, rows: int) -> EmptyEpoch:
        return EmptyEpoch(
            f"last='drop' leaves no batch: an epoch has {rows} rows and a step takes "
            f"{self.stride}. Lower batch_size, or choose another policy"
        )
