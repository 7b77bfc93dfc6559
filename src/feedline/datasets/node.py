"""What the nodes of both trees, datasets and streams, have in common."""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from feedline.batch.columns import Columns
from feedline.execute.options import Cost
from feedline.plan.blocks import Blocks
from feedline.plan.task import Rows, Skipped

Origin = tuple[str | None, int]
"""A record's file, or None in memory, and its row there."""

# A node's attributes that follow from the others, serve only messages, or change as it is read.
_DERIVED = frozenset({"traits", "name", "producer", "history", "claimed_length", "most_lanes"})


class InputFile(Protocol):
    """A file that a node reads. `io.file.File` is one."""

    @property
    def path(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def version(self) -> str: ...
    @property
    def on_disk(self) -> str | None: ...
    def chunks(self) -> Iterable[bytes]: ...


class Traits(NamedTuple):
    """What is known of a node together with all that it reads from."""

    user_code: bool = False
    cost: Cost = Cost.COPYING
    decodes: bool = False
    """Whether single rows are decoded, without the GIL."""
    varies: str | None = None
    """Names what makes the rows change from epoch to epoch, if anything does."""
    moves_rows: bool = False
    """Whether an id stands for another record in each epoch, as in a mix."""
    shuffles_itself: bool = False
    """Whether to shuffle by setting `Rows.shuffled`, since permuting the ids would do harm."""
    blocks: Blocks | None = None
    """Set if the rows are decoded in blocks, and there are too many to keep them all."""
    reads_ahead: float | None = None
    """If blocks are worth reading ahead, for what share of an epoch there is room."""
    classes: frozenset[tuple[str, ...]] = frozenset()
    """The label names of each image folder."""

    @classmethod
    def inherited(cls, inputs: Sequence["Node"]) -> "Traits":
        each = [node.traits for node in inputs]
        return cls(
            user_code=any(traits.user_code for traits in each),
            cost=max((traits.cost for traits in each), default=Cost.COPYING),
            decodes=any(traits.decodes for traits in each),
            varies=next(filter(None, (traits.varies for traits in each)), None),
            moves_rows=any(traits.moves_rows for traits in each),
            blocks=next(filter(None, (traits.blocks for traits in each)), None),
            reads_ahead=min(filter(None, (traits.reads_ahead for traits in each)), default=None),
            classes=frozenset().union(*(traits.classes for traits in each)),
        )


class Node(abc.ABC):
    """One step of a pipeline. The data lies at the leaves of the tree."""

    def __init__(self, *inputs: "Node", **traits: Any) -> None:
        """`traits` are those in which this node differs from its inputs."""
        self.inputs = inputs
        self.traits = Traits.inherited(inputs)._replace(**traits)

    @abc.abstractmethod
    def take(self, rows: Rows) -> Columns:
        """Locates the rows' values. Collation does the copying."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The structure, as saved states record it. It names no code, and is never reworded."""

    @abc.abstractmethod
    def transformed(self, transform: "Transform") -> "Node":
        """A node of the same tree, with the transform applied to each row."""

    @property
    def row_inputs(self) -> Sequence["Node"]:
        """The inputs that `take` reads from. A stream's join reads its inputs earlier."""
        return self.inputs

    def arguments(self) -> Any:
        """All that decides its rows, besides the bytes of its input files. Caches hash it."""
        state: Any = self.__getstate__()
        return {name: value for name, value in state.items() if name not in _DERIVED}

    def input_files(self) -> Iterable[InputFile] | None:
        """The files that this node itself reads, if it reads any."""
        transform: Transform | None = getattr(self, "transform", None)
        return transform.input_files(self.inputs[0]) if transform else None

    def routes(self, rows: Rows) -> Iterable[tuple["Node", Rows]]:
        """The inputs that these rows are made from, each with the rows that it is asked for."""
        return ((each, rows) for each in self.row_inputs)

    def locate(self, row: Rows) -> str | None:
        """The file that one row comes from, and its place there."""
        return next(filter(None, (each.locate(own) for each, own in self.routes(row))), None)

    def origin(self, row: Rows) -> list[Origin]:
        """The records that one row is made from."""
        found = [one for each, own in self.routes(row) for one in each.origin(own)]
        # The fields of one record in memory are several inputs.
        found = found if len(self.inputs) == 1 else list(dict.fromkeys(found))
        return found or [(None, int(row.ids[0]))]

    def read_ahead(self, rows: Rows) -> None:
        """Begins to fetch and decode the blocks of these rows, and returns at once."""
        for each, own in self.routes(rows):
            if each.traits.reads_ahead:
                each.read_ahead(own)

    def stop_reading_ahead(self) -> None:  # noqa: B027
        """Ends what `read_ahead` began in this node itself."""

    def reopen(self) -> None:  # noqa: B027
        """Forgets what this node itself has opened or kept."""

    def cut_documents(self) -> Mapping[str, int]:
        """How many documents this node found too long for a row, by the `too_long` that applied."""
        return {}

    def name_row(self, rows: Rows, index: int) -> str:
        place = self.locate(rows.pick(slice(index, index + 1)))
        return f"sample {rows.ids[index]}" + (f" ({place})" if place else "")

    def skipped(self, row: Rows, error: BaseException) -> Skipped:
        text = f"{type(error).__name__}: {error}"
        return Skipped(int(row.ids[0]), int(row.epochs[0]), self.locate(row), text)

    def walk(self, across_joins: bool = True) -> Iterator["Node"]:
        """This node and all below it, each before its inputs."""
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.inputs if across_joins else node.row_inputs)

    def transforms(self) -> Iterator["Transform"]:
        """Those that a row passes through within one `take`."""
        return filter(None, (getattr(node, "transform", None) for node in self.walk(False)))


class Transform(abc.ABC):
    """Makes each row from one row of its parent. Datasets and streams share these."""

    name: str
    """What it adds to the description."""
    user_code = decodes = False
    varies: str | None = None
    writes: Any = None
    """The one field that it changes or adds, if it leaves the others alone."""
    removes: Any = None
    """The field whose place that one takes, if it has another name."""

    @abc.abstractmethod
    def apply(self, parent: Node, rows: Rows) -> Columns: ...

    def arguments(self) -> Any:
        """As `Node.arguments`."""
        return vars(self)

    def input_files(self, parent: Node) -> Iterable[InputFile] | None:
        """As `Node.input_files`."""
        return None

    def traits_after(self, parent: Node) -> Traits:
        before = parent.traits
        return before._replace(
            user_code=before.user_code or self.user_code,
            cost=max(before.cost, Cost.CPU),
            decodes=before.decodes or self.decodes,
            varies=self.varies or before.varies,
        )
