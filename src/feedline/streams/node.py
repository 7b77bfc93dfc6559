"""The nodes of a stream.

A stream is a chain of maps and filters on a producer. The producer is read in the training process.
Its records then travel with the tasks, and the chain runs on them wherever the tasks do.
"""

import abc
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline.batch.columns import Columns, samples_of
from feedline.batch.structure import copy_record
from feedline.datasets.node import Node, Traits, Transform
from feedline.plan.task import Rows
from feedline.streams.iterables import History
from feedline.streams.stacked import columns_of

if TYPE_CHECKING:
    from feedline.streams.map_stage import MapWorkers

DEFAULT_WINDOW = 1024


class PassOptions(NamedTuple):
    """Says which pass over a stream to open. Its iterator's state says where to begin in it."""

    seed: int
    cycle: int
    shuffle: bool = False
    shard: tuple[int, int] = (0, 1)
    """This rank's, among ranks that each read a share of their own."""
    part: int | None = None
    """The number of the only part to read."""
    workers: "MapWorkers | None" = None
    """Runs the maps that lie ahead of a join."""
    firsts: list[str] | None = None
    """Receives the checksum of the first record read, by which a join recognises its pass."""
    checks_first: bool = True
    """Whether to refuse a saved position if the pass now begins with another record."""
    after_replay: Callable[[], None] | None = None
    """Called when a part has been read up to the position that it goes on from."""
    salt: int = 0
    """The `Rows.salt` of the pass."""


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
    """Makes records: from the user's iterable, or by joining other streams and datasets."""

    name: str
    has_own_records = True
    iterable: Any = None
    """The user's object, if the same one is read in every pass."""
    parts: Sequence[Any] | None = None
    epoch_size: int | None = None
    window = DEFAULT_WINDOW
    first_window: int | None = None
    """If set, shuffle windows grow from this size, so that the first batch comes sooner."""
    opens_ahead = False
    """Whether a part begins to fetch its records when it is opened, without blocking."""
    most_ranks = 1
    """How many ranks could each read a share of their own."""
    claimed_length: Callable[[], int] | None = None
    """It serves `len(loader)`, but never ends a pass."""

    def __init__(self, *inputs: Node, **traits: Any) -> None:
        # The inputs have done their work by the time a record is made, so it is not inherited.
        self.inputs, self.history = inputs, History()
        self.traits = Traits(varies=Traits.inherited(inputs).varies)._replace(**traits)

    @abc.abstractmethod
    def open(self, options: PassOptions) -> Iterable[Any]:
        """A fresh iterable of one pass's records, or of one part's if it has parts."""

    @property
    def producer(self) -> "Producer":  # type: ignore[override]
        return self

    @property
    def row_inputs(self) -> Sequence[Node]:
        return ()

    def take(self, rows: Rows) -> Columns:
        assert rows.records is not None
        return columns_of(rows.records, rows.ids)

    def for_workers(self) -> StreamNode:
        return _Received()


class _Received(Producer):
    """Stands for the producer in a worker, which is sent the records."""

    def open(self, options: PassOptions) -> Iterable[Any]:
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
        return map(copy_record, samples_of(self.inputs[0].take(rows)))

    def describe(self) -> str:
        return self.inputs[0].describe()
