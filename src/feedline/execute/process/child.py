"""One worker process, as the loader sees it.

It is started with subprocess, not multiprocessing: nothing is forked, the user's script is not
run again, and a daemon process may have one.
"""

import os
import re
import signal
import socket
import struct
import subprocess
import sys
import time

from feedline.execute.machine import THREAD_VARIABLES, private_memory
from feedline.execute.process import wire
from feedline.execute.process.replies import Receiver
from feedline.execute.watch import STACK_FRAMES, Marker, blank_marker

_BOOT = (
    "import sys; sys.path[:] = sys.argv[6:]; "
    "from feedline.execute.process.worker import main; main(*map(int, sys.argv[1:6]))"
)
_DEFAULTS = {
    # glibc would otherwise hand each large sample's pages back, and fault them in for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    "PYTHONHASHSEED": "0",  # so that all workers agree on hash() and on the order of sets
    "TOKENIZERS_PARALLELISM": "false",  # or each worker would start a thread for every core
}
_MARKER = struct.Struct("3q")
_STACK_BYTES = 2**16


class Child:
    """A running process, with its socket and the file in which it reports where it is."""

    def __init__(self, index: int, block_file: int, classes: list[type]) -> None:
        self.name = f"worker process {index}"
        self.receiver = Receiver(classes)
        # The process writes its marker here, and after that any stack that it dumps.
        self._report = wire.anonymous_file()
        self._report.write(blank_marker())
        ours, theirs = socket.socketpair()
        own_files = self.receiver.file.fileno(), self._report.fileno()
        descriptors = theirs.fileno(), block_file, *own_files
        arguments = [*map(str, (os.getpid(), *descriptors)), *map(str, sys.path)]
        with theirs:
            process = self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_DEFAULTS, **os.environ, **dict.fromkeys(THREAD_VARIABLES, "1")},
                process_group=0,  # Ctrl-C goes to the training process alone
            )
        self._handles = process, ours, self._report, self.receiver.file
        wire.OPEN_HANDLES.update(self._handles)
        self.channel = wire.Channel(ours, lambda: process.poll() is None)

    def marker(self) -> Marker:
        return Marker(*_MARKER.unpack(os.pread(self._report.fileno(), _MARKER.size, 0)))

    def memory(self) -> float:
        """The bytes that it takes: its own, and the slabs for its batches."""
        return private_memory(self.process.pid) + os.fstat(self.receiver.file.fileno()).st_size

    def stack(self) -> str:
        """Its main thread's stack, now or at its crash. A signal gets it even with the GIL held."""
        if self.process.poll() is None:
            self._report.truncate(self._report.seek(_MARKER.size))
            self.process.send_signal(signal.SIGUSR1)
            deadline = time.monotonic() + 1
            while "<module>" not in self._dumped() and time.monotonic() < deadline:
                time.sleep(0.02)
        dump = self._dumped().partition("C stack trace")[0]  # Python 3.14 adds that at a crash.
        frames = re.findall(r"(?m)^  File .*", dump.rpartition("most recent call first")[2])
        return "\n".join(reversed(frames[:STACK_FRAMES]))

    def _dumped(self) -> str:
        return os.pread(self._report.fileno(), _STACK_BYTES, _MARKER.size).decode(errors="replace")

    def exit_reason(self) -> str:
        try:
            code = self.process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return f"{self.name} closed its connection"
        if code >= 0:
            return f"{self.name} exited with code {code}"
        hint = ", which is how the system ends one when memory runs out" * (code == -signal.SIGKILL)
        return f"{self.name} was killed by signal {-code} ({signal.strsignal(-code)}){hint}"

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()
        self.receiver.close()
        self._report.close()
        wire.OPEN_HANDLES.difference_update(self._handles)
