"""Notices a change to the user's code whose results a plan holds. The executor follows the rest."""

from feedline.datasets.epochs import is_told_the_epoch
from feedline.datasets.node import Node
from feedline.engine.planning import PlanOptions
from feedline.execute.inventory import Inventory
from feedline.execute.reach import reach
from feedline.streams.filter import filters_of
from feedline.streams.node import StreamNode, for_workers
from feedline.streams.samples import staged_nodes


class PlannedCode:
    """A stream's filters, the maps ahead of its packs, or a dataset that a `Budget` measures."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes, self._changes_itself = nodes, False
        self._inventory = Inventory(reach(*nodes, as_pickled=True))

    @classmethod
    def of(cls, root: Node, options: PlanOptions) -> "PlannedCode | None":
        nodes = []
        if isinstance(root, StreamNode):
            nodes = [*staged_nodes(root), *filters_of(root)[-1:]]
        elif options.budget and options.budget._field is not None:
            # The loader's own calls of a dataset's `set_epoch` are no change.
            nodes = [] if is_told_the_epoch(root) else [root]
        code = list(map(for_workers, nodes))
        return cls(code) if any(each.traits.user_code for each in code) else None

    def note_first_task(self) -> None:
        """Code that counts its calls or fills a cache would seem changed in every epoch."""
        self._changes_itself = self._inventory.has_changed()

    def take_change(self) -> bool:
        """Whether the user has changed it since the last call."""
        if not self._inventory.has_changed():
            return False
        self._inventory = Inventory(reach(*self._nodes, as_pickled=True))
        return not self._changes_itself
