"""A stream's samples, for a plain `for` loop and for a cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from feedline.batch.columns import samples_of
from feedline.datasets.node import Node, Traits
from feedline.execute.context import UserCode
from feedline.execute.options import INLINE, ExecutorOptions
from feedline.execute.tuning import Tuner
from feedline.plan.stream_position import START, State
from feedline.streams.context import Context, Runtime
from feedline.streams.filter import last_filter
from feedline.streams.node import StreamNode, for_workers, producers_in, runs_users_code
from feedline.streams.passes import open_made, open_rows
from feedline.streams.stage_task import StageJob

_USERS_ROWS, _NATIVE_ROWS = 32, 256


def staged_nodes(root: Node) -> list[Node]:
    """The chains that run ahead of the stream's joins."""
    staged = (node for each in producers_in(root) for node in each.staged_inputs)
    return list({id(node): node for node in staged}.values())


def new_runtime(
    nodes: Sequence[Node],
    code: UserCode | None = None,
    options: ExecutorOptions = INLINE,
    skip_limit: int | None = None,
    is_scan: bool = False,
) -> Runtime:
    """One whose workers run the chains of these nodes."""
    runtime = Runtime(code, options, skip_limit)
    if nodes:
        sent = list(map(for_workers, nodes))
        job, traits = StageJob(sent, code, skip_limit is not None, is_scan), Traits.inherited(sent)
        is_users = traits.user_code and bool(code or is_scan)
        runtime.workers = Tuner(job, options, is_users, traits.cost)
        runtime.numbers = {id(node): number for number, node in enumerate(nodes)}
    return runtime


class SampleIterator:
    """The maps after the last filter run on each sample only when that is asked for."""

    def __init__(self, node: StreamNode, epoch: int, salt: int, wrap: Callable[[Any], Any]) -> None:
        """`wrap` is given the pass's generator, and returns an iterator over the same items."""
        self._node, self._epoch, self._salt, self._wrap = node, epoch, salt, wrap
        self._samples: Iterator[tuple[Any, int, Any]] | None = None
        self._start: State | None = None
        self._after, self._count = None, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._samples is None:
            self._samples = self._wrap(_samples(self._node, self._epoch, self._salt, self._start))
        self._after, self._count, sample = next(self._samples)
        return sample

    def state_dict(self) -> State:
        """Where the pass stands."""
        return self._after(self._count) if self._after else dict(self._start or START)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from where `state_dict` was called."""
        self._start, self._samples, self._after = dict(state), None, None


def _samples(
    node: StreamNode, epoch: int, salt: int, state: State | None
) -> Iterator[tuple[Any, int, Any]]:
    """Each sample, with the function and the argument that give the state after it."""
    filtered = last_filter(node)
    runtime = new_runtime([*staged_nodes(node), *filter(None, [filtered])])
    context = Context(runtime, cycle=epoch, salt=salt)
    rows = open_made(filtered, context, state) if filtered else open_rows(node, context, state)
    size = _USERS_ROWS if runs_users_code(node) else _NATIVE_ROWS
    try:
        while block := rows.next(size):
            for count, sample in enumerate(_made(node, block.data), 1):
                yield block.after, count, sample
    finally:
        rows.close()
        runtime.close()


def _made(node: StreamNode, rows: Any) -> Iterator[Any]:
    """A bad record's error comes after the samples before it, also where columns are read whole."""
    try:
        columns = node.take(rows)
    except ValueError:
        if node.traits.user_code:
            raise
        columns = (each for row in rows.singly() for each in samples_of(node.take(row)))
    yield from samples_of(columns)
