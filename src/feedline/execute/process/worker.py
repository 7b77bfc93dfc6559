"""The main program of a worker process."""

import faulthandler
import functools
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
from feedline.execute.process.replies import Reply, Sender
from feedline.execute.process.resident import Resident
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.watch import IDLE, TASK, blank_marker


class Load(NamedTuple):
    """The first message, and one for each change of the job. The snapshot's file comes with it.

    The answer is None, or the error that stopped the loading.
    """

    id: int
    index_offset: int
    first_slot: int
    """Where this job's slots begin in the file of decoded blocks."""
    cancelled: list[int]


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
            cancelled.update(message.cancelled)
            inbox.put(message)
    except BaseException as error:
        os._exit(0 if isinstance(error, EOFError) else 1)


def _serve(
    channel: wire.Channel,
    inbox: "queue.SimpleQueue[Any]",
    cancelled: set[int],
    block_file: int,
    batch_file: int,
    report_file: int,
) -> None:
    sender, load = Sender(batch_file), inbox.get()
    marker = _native.map_file(report_file, 0, blank_marker().nbytes, True).data.cast("q")
    while True:
        os.set_inheritable(file := channel.files.popleft(), False)
        place = file, load.index_offset, block_file, load.first_slot
        try:
            resident = Resident(functools.partial(snapshot.restore, *place), load.id)
        except BaseException as error:
            error.add_note("Raised while a worker process was loading the dataset")
            channel.send(pack_error(error, cloudpickle.dumps))
            return
        sender.set_classes(resident.classes)
        context = WorkerContext(
            resident.job, "process", load.id, 0, sender.pool.alloc, marker, resident.fresh_job
        )
        channel.send(None)
        while isinstance(message := inbox.get(), Request):
            marker[TASK] = message.serial
            reply = _answer(message, message.serial in cancelled, resident, context, sender)
            channel.send(reply)
            marker[TASK] = IDLE
            cancelled.difference_update(message.cancelled)
        cancelled.difference_update(message.cancelled)
        del resident, context
        load = message
        os.close(file)


def _answer(
    request: Request, is_cancelled: bool, resident: Resident, context: WorkerContext, sender: Sender
) -> Reply:
    sender.reclaim(request.returned)
    context.workers, outcome = request.workers, Outcome([])
    try:
        if request.classes:
            sender.set_classes(sender.classes + cloudpickle.loads(request.classes))
        if not is_cancelled:
            task = wire.Reader(request.task, type=sender.classes.__getitem__).load()
            outcome = resident.run(task, context)
    except BaseException as error:  # such as SystemExit, or a record that cannot be loaded
        outcome = Outcome([], error)
    return sender.pack(request.serial, outcome)
