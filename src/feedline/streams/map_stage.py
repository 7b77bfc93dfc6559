"""Runs the maps ahead of a stream's `pack`, `mix`, `concat`, `zip` or `select` in workers.

A block that workers cannot make exactly as the reader would is left to the reader, and so are all
later ones. Only the reader has the stream's global generators.
"""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias

from feedline.batch.columns import Columns, samples_of
from feedline.common import checks, generators
from feedline.common.errors import unskippable
from feedline.common.skip import is_samples_fault
from feedline.datasets.node import Node, Traits
from feedline.datasets.user import opened
from feedline.execute.context import UserCode, current
from feedline.execute.mapping import ordered_map
from feedline.execute.options import ExecutorOptions
from feedline.execute.protocol import WorkerContext
from feedline.execute.seed_hooks import SeedHooks
from feedline.execute.tuning import Tuner
from feedline.plan.task import Rows
from feedline.streams.filter import Filtered, last_filter
from feedline.streams.node import StreamNode
from feedline.streams.reading import Block

_WATCH_KEY = generators.derive(0, "watch")  # A block that draws is thrown away, so any will do.
_Made: TypeAlias = tuple[Block, list[Any] | None]


class DrawsUnseeded(Exception):
    """A map has begun to draw while the stream is read ahead. It must be read again, in step."""


class Skipping(StreamNode):
    """Put last in a chain, it gives a `Skipped` in place of each record that raises."""

    def __init__(self, parent: StreamNode) -> None:
        super().__init__(parent)
        self.producer = parent.producer

    def take(self, rows: Rows) -> Columns:
        return self.inputs[0].take(rows)

    def describe(self) -> str:
        return self.inputs[0].describe()


def _made_skipping(node: Node, raw: Rows) -> list[Any]:
    try:
        return list(samples_made_of(node, raw))
    except Exception as error:
        if not is_samples_fault(error):
            raise
        if len(raw.ids) == 1:
            assert isinstance(node, StreamNode)
            return [node.producer.skipped(raw, error)]
    return [sample for record in raw.singly() for sample in _made_skipping(node, record)]


def samples_made_of(node: Node, raw: Rows) -> Iterator[Any]:
    """Runs the node's chain on a block, as each sample is asked for."""
    if isinstance(node, Skipping):
        yield from _made_skipping(node.inputs[0], raw)
        return
    rows, error, _ = found.run(raw) if (found := last_filter(node)) else Filtered(raw)
    if len(rows.ids):
        yield from samples_of(node.take(rows))
    if error:
        error.add_note("It arose where the stream is read, so fl.Skip does not apply")
        raise error


@dataclasses.dataclass
class _Job:
    """The inputs of all joins that have work to do, by number."""

    nodes: list[Node]
    code: UserCode
    has_generators: bool = False
    """Whether the reader now has the global generators, so that the order of draws matters."""
    is_scan: bool = False


@dataclasses.dataclass(slots=True)
class _Refusal:
    """Why a worker leaves a block to the reader: an error, or else a random draw."""

    error: str | None


def _for_workers(node: Node) -> Node:
    return node.for_workers() if isinstance(node, StreamNode) else node


class MapWorkers:
    """Only the reader's thread runs blocks. It has its own executor, as none is thread-safe."""

    def __init__(
        self, nodes: list[Node], code: UserCode, options: ExecutorOptions, is_scan: bool
    ) -> None:
        self._numbers = {id(node): number for number, node in enumerate(nodes)}
        sent = list(map(_for_workers, nodes))
        self.job = _Job(sent, dataclasses.replace(code, is_seeded=False), is_scan=is_scan)
        traits = Traits.inherited(nodes)
        self.executor = Tuner(self.job, options, traits.user_code, traits.cost)
        self.is_off = True
        self.is_interrupted = False
        """Set from another thread when the reader is stopped. Its read then ends with an error."""

    @classmethod
    def needed(
        cls, root: Node, code: UserCode, options: ExecutorOptions, is_scan: bool = False
    ) -> "MapWorkers | None":
        """A scan also runs the root's own chain, which a loader's step would otherwise run."""
        joined = (each for join in root.walk() if not join.row_inputs for each in join.inputs)
        inputs = {id(each): each for each in (*[root] * is_scan, *joined)}.values()
        nodes = [each for each in inputs if each.traits.user_code or each.traits.decodes]
        # Only the reader's objects with seed hooks are seeded.
        nodes = [each for each in nodes if not SeedHooks(opened(_for_workers(each))).found]
        return cls(nodes, code, options, is_scan) if nodes else None

    def start(self) -> None:
        self.is_off = self.is_interrupted = False
        try:
            self.executor.start()
        except Exception as error:
            self._turn_off(str(error))

    def close(self) -> None:
        self.is_off = True
        self.executor.close()

    def run(self, node: Node, blocks: Iterator[Block]) -> Iterator[_Made]:
        """Each block with its samples, or with None if the reader must make them."""
        with contextlib.closing(self._run(node, blocks)) as pairs:
            for pair in pairs:
                # One read may take millions of tokens, and a thread that is still in a native
                # library when the interpreter exits aborts the process.
                if self.is_interrupted:
                    raise unskippable(RuntimeError("the stream's reader was stopped"))
                yield pair

    def _run(self, node: Node, blocks: Iterator[Block]) -> Generator[_Made, None, None]:
        sent: collections.deque[Block] = collections.deque()

        def items() -> Iterator[tuple[int, Rows]]:
            for block in blocks:
                sent.append(block)
                yield self._numbers[id(node)], block.rows

        job = self.job
        results = ordered_map(self.executor, _make, items(), lambda: not job.has_generators)
        with contextlib.closing(results):
            while id(node) in self._numbers and not self.is_off:
                try:
                    self.executor.start()  # again, to take up a change to the job
                    made = next(results)
                except StopIteration:
                    return
                except (TimeoutError, RuntimeError):  # A worker hung, or was lost too often.
                    raise
                except Exception as error:  # The records or the samples cannot be pickled.
                    self._turn_off(str(error))
                    break
                refusal = made if isinstance(made, _Refusal) else None
                if refusal and not (refusal.error or job.has_generators or job.is_scan):
                    raise unskippable(DrawsUnseeded())
                yield sent.popleft(), None if refusal else made
                if refusal:  # The reader has made the block without an error by now.
                    self._turn_off(refusal.error)
        while sent:
            yield sent.popleft(), None
        yield from ((block, None) for block in blocks)

    def _turn_off(self, problem: str | None) -> None:
        self.is_off = True
        if problem:
            checks.warn(
                "The maps ahead of the stream's pack, mix, concat, zip or select stay in this "
                f"process, which may be slower: {problem}"
            )


def _make(context: WorkerContext, item: tuple[int, Rows]) -> list[Any] | _Refusal | None:
    job, (number, rows) = context.job, item

    def make(seed: object) -> list[Any]:
        job.code.initialise(context)
        return list(samples_made_of(job.nodes[number], rows))

    if context.executor == "inline":  # The reader itself, while the tuner times it.
        with contextlib.suppress(Exception):
            return None if job.has_generators else list(samples_made_of(job.nodes[number], rows))
        return None
    is_watched, has_torch = context.executor != "thread", "torch" in sys.modules
    if is_watched:
        generators.seed(_WATCH_KEY)
    current.state.varied = None
    try:
        samples: list[Any] = job.code.run(context, make)
    except Exception as error:
        return _Refusal(f"a worker failed with {error!r}")
    has_drawn = is_watched and generators.drawn_since(_WATCH_KEY, has_torch)
    return _Refusal(None) if has_drawn or (job.is_scan and current.state.varied) else samples
