"""The nodes of a stream.

A stream is a chain of maps and filters on a producer. The producer's records travel with the
tasks, and the chain runs on them wherever the tasks do.
"""

import abc
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from feedline.batch.columns import Columns, Record, Typed
from feedline.batch.structure import copy_record
from feedline.datasets.node import Node, Traits, Transform
from feedline.plan.file_list import FileList
from feedline.plan.records import Records
from feedline.plan.stream_position import State
from feedline.plan.task import Rows
from feedline.streams.blocks import BlockIterator
from feedline.streams.context import Context

DEFAULT_WINDOW = 1024


class PartState(NamedTuple):
    """A point in one part, or in a whole pass that has no parts. `START` explains the fields."""

    offset: int = 0
    first: str | None = None
    own: Any = None
    behind: int = 0

    @classmethod
    def of(cls, state: State) -> "PartState":
        return cls(state["offset"], state["first"], state["own"], state.get("behind", 0))


class StreamNode(Node):
    """A node of data that is read in order. It has no length."""

    producer: "Producer"
    """Where this node's chain begins."""
    has_own_records = False
    """Whether `take` gives the very records that the task carries."""

    def transformed(self, transform: Transform) -> "StreamNode":
        return Mapped(self.for_user_code() if transform.user_code else self, transform)

    def for_user_code(self) -> "StreamNode":
        return Copied(self) if self.has_own_records else self

    def for_workers(self) -> "StreamNode":
        """The chain without the means of reading the stream, which often cannot be pickled."""
        (parent,) = self.inputs
        assert isinstance(parent, StreamNode)
        node, parent = copy.copy(self), parent.for_workers()
        node.inputs, node.producer = (parent,), parent.producer
        return node


class Producer(StreamNode):
    """Makes records: from the user's iterable, from files, or by joining other data."""

    name: str
    has_own_records = True
    is_users = False
    """Whether it iterates over an object of the user's."""
    iterable: Any = None
    """That object, if the same one is read in every pass."""
    parts: Sequence[Any] | None = None
    """If it has any, each is opened by itself, one after another."""
    epoch_size: int | None = None
    window = DEFAULT_WINDOW
    first_window: int | None = None
    """If set, shuffle windows grow from this size, so that the first batch comes sooner."""
    most_lanes = 1
    """Into how many lanes it can be divided, each of which reads only its own share."""
    claimed_length: Callable[[], int] | None = None
    """It serves `len(loader)`, but never ends a pass."""
    can_change = False
    """Whether it has an `outline` and a `migrate`."""

    def __init__(self, *inputs: Node, **traits: Any) -> None:
        # The inputs have done their work by the time a record is made, so it is not inherited.
        self.inputs = inputs
        self.traits = Traits(varies=Traits.inherited(inputs).varies)._replace(**traits)

    @abc.abstractmethod
    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        """One pass's records, or one part's. `state` is from a block's `after`, or None."""

    def open_at(self, context: Context, at: PartState) -> BlockIterator[Records]:
        """What no state of its own covers is read again."""
        return self.open(context, at.own).skipping(at.offset if at.own is None else at.behind)

    def carried_state(self) -> Any:
        """The state of its own that the next pass begins with, if it keeps one between passes."""
        return None

    def outline(self) -> dict[str, Any]:
        """What `migrate` must know of it later. It is JSON-safe."""
        raise NotImplementedError

    def migrate(self, context: Context, at: PartState, outline: State, until: float) -> PartState:
        """Where it goes on from a point in the producer that had this outline.

        The records up to the number `until` must stay the same, as some are delivered already.
        """
        raise NotImplementedError

    @property
    def file_list(self) -> FileList:
        """The files or parts that it reads itself, to which others may be appended."""
        return FileList()

    def first_files(self, count: int) -> "Producer":
        """A copy with only so many of its `file_list`."""
        raise NotImplementedError

    @property
    def staged_inputs(self) -> Sequence[Node]:
        """The inputs whose chains run before its records are made, and not in the step."""
        return ()

    @property
    def producer(self) -> "Producer":  # type: ignore[override]
        return self

    @property
    def row_inputs(self) -> Sequence[Node]:
        return ()

    def take(self, rows: Rows) -> Columns:
        columns: Columns = rows.records.columns(self)
        return columns

    def locate(self, row: Rows) -> str | None:
        place: str | None = row.records.locate(self)
        return place

    def for_workers(self) -> StreamNode:
        return Received()


def for_workers(node: Node) -> Node:
    return node.for_workers() if isinstance(node, StreamNode) else node


def producers_in(node: Node) -> list[Producer]:
    """Each comes before those that it reads from."""
    return [each for each in node.walk() if isinstance(each, Producer)]


def users_producers(node: Node) -> list[Producer]:
    return [each for each in producers_in(node) if each.is_users]


def runs_users_code(node: Node) -> bool:
    """Whether anything in the tree does, an iterable included."""
    return any(each.traits.user_code for each in node.walk()) or bool(users_producers(node))


class Received(Producer):
    """Stands for the producer in a worker, which is sent the records."""

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        raise TypeError("a worker cannot read the stream")

    def describe(self) -> str:
        return "records"


class Mapped(StreamNode):
    """A stream with a transform applied to each row."""

    def __init__(self, parent: StreamNode, transform: Transform) -> None:
        self.inputs, self.producer = (parent,), parent.producer
        self.transform, self.traits = transform, transform.traits_after(parent)

    def take(self, rows: Rows) -> Columns:
        return self.transform.apply(self.inputs[0], rows)

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.transform.name}"


class Copied(StreamNode):
    """Gives user code its own copy: records are kept as read, in case a step must be run again."""

    def __init__(self, parent: StreamNode) -> None:
        super().__init__(parent)
        self.producer = parent.producer

    def take(self, rows: Rows) -> Columns:
        return _objects_copied(self.inputs[0].take(rows))

    def describe(self) -> str:
        return self.inputs[0].describe()


def _objects_copied(columns: Columns) -> Columns:
    """Values that lie in arrays are copied anyway, on their way to user code."""
    if isinstance(columns, Record):
        return Record(columns.layout, list(map(_objects_copied, columns.fields)), columns.count)
    if isinstance(columns, Typed):
        return type(columns)(map(copy_record, columns), columns.dtype)
    return map(copy_record, columns) if hasattr(columns, "__iter__") else columns
