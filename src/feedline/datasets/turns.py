"""The turns in which one stage of the user's code makes a batch's rows."""

from feedline.datasets.node import Node
from feedline.execute.context import Turn, current
from feedline.plan.task import Rows


class RowTurns(Turn):
    """A wrapped dataset draws by the row that is being made, however the batches are cut."""

    __slots__ = ("_dealt", "_parent", "_rows", "row")

    def __init__(self, rows: Rows, parent: Node | None = None) -> None:
        """`parent` is the node that a map follows. Its depth keeps the stages' draws apart."""
        outer = current.state.turn
        self._rows, self._parent, self._spot, self._dealt = rows, parent, None, 0
        self.by_index = outer is not None and outer.by_index
        self.row: int | None = None
        """None if the code makes all rows in one call. Its reads then go to the rows in order."""

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return int(self._rows.epochs[self.row or 0])

    def next_read(self, is_pass: bool) -> tuple[int, int]:
        rows, row, laps = self._rows, self.row, 0
        if row is None:
            (laps, row), self._dealt = divmod(self._dealt, len(rows.ids)), self._dealt + 1
        node, depth, self.seed = self._parent, 0, rows.draw_seed
        while node is not None:
            node, depth = next(iter(node.row_inputs), None), depth + 1
        return self.epoch, self._salt((row, laps), rows.positions.item(row), laps, depth)
