"""Notices work that has stopped moving."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline.common import checks

STALL_SECONDS = 60.0
STACK_FRAMES = 12
TASK, BATCH, SAMPLE = range(3)
IDLE = -1


class Marker(NamedTuple):
    """What a worker is running. It writes these where they can be read even after its death."""

    task: int = IDLE
    batch: int = 0
    sample: int = IDLE

    @property
    def at_sample(self) -> str:
        return "" if self.sample == IDLE else f" at sample {self.sample}"


def blank_marker() -> memoryview:
    return np.array(Marker(), np.int64).data


class Watch:
    """Times one wait. A timeout counts from when the worker began its batch, not its task."""

    def __init__(self, timeout: float | None, who: str) -> None:
        self._timeout, self._who = timeout, who
        self.pause = min(timeout or STALL_SECONDS, STALL_SECONDS, 2.0) / 4
        """How long to wait between two checks."""
        self._seen: tuple[int, ...] | None = None
        self._since, self._has_warned = time.monotonic(), False

    def check(self, marker: Marker, stack: Callable[[], str]) -> TimeoutError | None:
        now, position = time.monotonic(), marker[:SAMPLE]
        if self._seen not in (None, position):
            self._since, self._has_warned = now, False
        self._seen, stuck = position, now - self._since
        if self._timeout and stuck > self._timeout:
            return TimeoutError(
                f"{self._who} made no batch within timeout={self._timeout:g} s, and is "
                f"stuck{marker.at_sample}:\n{stack()}"
            )
        if not self._timeout and stuck > STALL_SECONDS and not self._has_warned:
            self._has_warned = True
            checks.warn(
                f"No batch has come for {stuck:.0f} s. Pass timeout= to make that an error. "
                f"For now {self._who} is{marker.at_sample}:\n{stack()}"
            )
        return None


def stack_of(thread: int | None) -> str:
    frame = sys._current_frames().get(thread or 0)
    return "".join(traceback.format_stack(frame, STACK_FRAMES)).rstrip() if frame else ""


class Watchdog:
    """Warns for a thread that does its own work, and so cannot notice that it is stuck."""

    def __init__(self, marker: memoryview) -> None:
        self.watched: int | None = None
        self._marker, self._stop = marker, threading.Event()
        self._thread = threading.Thread(target=self._run, name="feedline-watchdog", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        watch = None
        while not self._stop.wait(STALL_SECONDS / 8):
            watch = watch or Watch(None, "the loader")
            if (marker := Marker(*self._marker)).task == IDLE:
                watch = None
            else:
                watch.check(marker, lambda: stack_of(self.watched))

    def close(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
