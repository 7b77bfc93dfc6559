"""The turns in which one stage of the user's code makes a batch's rows."""

import operator
from collections.abc import Iterator

from feedline.datasets.node import Node
from feedline.execute.context import Turn
from feedline.plan.task import Rows


class RowTurns(Turn):
    """A wrapped dataset draws by the row that is being made, however the batches are cut.

    One is made for every batch and few are ever asked, so it works everything out when it is.
    """

    _dealt, _depth = 0, -1

    def __init__(
        self, outer: Turn | None, rows: Rows, parent: Node | None, left: Iterator[int] | None
    ) -> None:
        """`parent` is the node that a map follows. Its depth keeps the stages' draws apart.

        `left` is the list iterator that the stage takes one item from for each row. It is None if
        the code makes all rows in one call, whose reads then go to the rows in order.
        """
        self.by_index = outer is not None and outer.by_index
        self._rows, self._parent, self._left = rows, parent, left

    @property
    def row(self) -> int:
        return (
            0 if self._left is None else len(self._rows.ids) - 1 - operator.length_hint(self._left)
        )

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self._rows.epochs.item(self.row)

    def next_read(self, is_pass: bool) -> tuple[int, int]:
        rows, row, laps = self._rows, self.row, 0
        epoch = rows.epochs.item(row)
        if self._depth < 0:
            node, self._depth, self.seed = self._parent, 0, rows.draw_seed
            while node is not None:
                node, self._depth = next(iter(node.row_inputs), None), self._depth + 1
        if self._left is None:
            (laps, row), self._dealt = divmod(self._dealt, len(rows.ids)), self._dealt + 1
        return epoch, self._salt(
            self._dealt or row, rows.positions.item(row), laps << 16 | self._depth
        )
