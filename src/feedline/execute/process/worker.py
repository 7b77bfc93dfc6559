"""The main program of a worker process."""

import faulthandler
import os
import queue
import signal
import socket
import threading
from typing import Any, NamedTuple

import cloudpickle

from feedline import _native
from feedline.execute.process import snapshot, wire
from feedline.execute.process.errors import pack_error
from feedline.execute.process.replies import Sender
from feedline.execute.protocol import Outcome, WorkerContext, run_timed
from feedline.execute.watch import IDLE, TASK, blank_marker


class Start(NamedTuple):
    """The loader's first message. The answer is None, or the error that stopped the start."""

    id: int
    index_offset: int
    settings: wire.Settings


class Request(NamedTuple):
    """One task, and what the worker must know before it."""

    serial: int
    workers: int
    task: bytes
    classes: bytes | None
    """A pickle of the classes that this worker has not been sent yet."""
    returned: list[int]
    """Slabs that the loader has finished with."""
    cancelled: list[int]
    """Serials of earlier requests whose results nobody wants."""


def main(parent: int, connection: int, *files: int) -> None:
    _native.exit_with_parent(parent)  # It needs no GIL, which a stuck worker may hold.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for descriptor in (connection, *files):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(files[-1])
    faulthandler.register(signal.SIGUSR1, files[-1])
    channel = wire.Channel(socket.socket(fileno=connection), lambda: os.getppid() == parent)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    cancelled: set[int] = set()
    threading.Thread(target=_listen, args=(channel, inbox, cancelled), daemon=True).start()
    try:
        _serve(channel, inbox, cancelled, *files)
    except EOFError:
        os._exit(0)


def _listen(channel: wire.Channel, inbox: "queue.SimpleQueue[Any]", cancelled: set[int]) -> None:
    """Reads requests while user code runs, so that the loader need not wait to send them."""
    try:
        while True:
            message = channel.receive()
            if isinstance(message, Request):
                cancelled.update(message.cancelled)
            inbox.put(message)
    except BaseException as error:
        os._exit(0 if isinstance(error, EOFError) else 1)


def _serve(
    channel: wire.Channel,
    inbox: "queue.SimpleQueue[Any]",
    cancelled: set[int],
    snapshot_file: int,
    block_file: int,
    batch_file: int,
    report_file: int,
) -> None:
    start: Start = inbox.get()
    try:
        start.settings.apply()
        job, classes = snapshot.restore(snapshot_file, start.index_offset, block_file)
    except BaseException as error:
        error.add_note("Raised while a worker process was loading the dataset")
        channel.send(pack_error(error, cloudpickle.dumps))
        return

    def reload() -> Any:
        return snapshot.restore(snapshot_file, start.index_offset, block_file)[0]

    sender = Sender(batch_file, classes)
    marker = _native.map_file(report_file, 0, blank_marker().nbytes, True).data.cast("q")
    context = WorkerContext(job, "process", start.id, 0, sender.pool.alloc, marker, reload)
    channel.send(None)
    while True:
        request: Request = inbox.get()
        sender.reclaim(request.returned)
        marker[TASK], context.workers = request.serial, request.workers
        try:
            if request.classes:
                sender.add_classes(cloudpickle.loads(request.classes))
            outcome = Outcome([])
            if request.serial not in cancelled:
                reader = wire.Reader(request.task, type=sender.classes.__getitem__)
                outcome = run_timed(reader.load(), context)
                del reader
        except BaseException as error:  # such as SystemExit, or a record that cannot be loaded
            outcome = Outcome([], error)
        channel.send(sender.pack(request.serial, outcome))
        marker[TASK] = IDLE
        cancelled.difference_update(request.cancelled)
        del outcome
