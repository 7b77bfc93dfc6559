"""The engine's last stage: it moves the coming batches to the device ahead of their steps."""

from collections.abc import Callable, Sequence
from typing import Any

from feedline.deliver.backend import Transfer
from feedline.execute.inline import Inline
from feedline.execute.prefetch import Prefetch
from feedline.execute.protocol import Finished, Future, Task, WorkerContext
from feedline.execute.threads import Threads

AHEAD = 2
"""How many batches are on the device, or on their way, beyond the one delivered."""


class _Sender:
    """The stage's job. It holds a batch's host memory until the device has read it."""

    def __init__(self, begin: Callable[[Any], Transfer]) -> None:
        self._begin = begin
        self._in_flight: list[tuple[Transfer, Any]] = []

    def send(self, batch: Any) -> Transfer:
        transfer = self._begin(batch)
        self.wait()  # Only now, so that the device always has a copy to make.
        self._in_flight.append((transfer, batch))
        return transfer

    def wait(self) -> None:
        for transfer, _ in self._in_flight:
            transfer.wait()
        self._in_flight.clear()


def _send(context: WorkerContext, batch: Any) -> Any:
    return context.job.send(batch)


def _wait(context: WorkerContext, _: None) -> None:
    context.job.wait()


class _AtOnce(Inline):
    """Runs a task as it is submitted, for frameworks whose settings belong to one thread."""

    def submit(self, task: Task) -> Future:
        return Finished(self.run(task))


class TransferStage:
    """It can be told to forget its batches at any time, as each is sent again on demand."""

    def __init__(self, begin: Callable[[Any], Transfer], in_background: bool) -> None:
        sender = _Sender(begin)
        self._queue = Prefetch(
            Threads(sender, 1, None, who="the copy to the device")
            if in_background
            else _AtOnce(sender)
        )

    def take(self, batch: Any, upcoming: Sequence[Any]) -> Any:
        """The batch on the device. `upcoming` are those after it that are made already."""
        queue = self._queue
        if queue and queue[0].items[0] is not batch:
            queue.cancel()
        for each in (batch, *upcoming[:AHEAD])[len(queue) :]:
            queue.ask(_send, each)
        try:
            transfer: Transfer = queue.oldest()
        except Exception:
            queue.cancel()
            raise
        return transfer.finish()

    def close(self) -> None:
        self._queue.close(_wait)
