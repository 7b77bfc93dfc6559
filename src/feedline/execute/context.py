"""Tells user code where it runs."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.execute.watch import blank_marker


class WorkerInfo(NamedTuple):
    id: int
    """This worker's number, from 0."""
    num_workers: int
    executor: str
    """ "inline", "thread", "process" or "ray". Inline counts as one worker."""
    rank: int
    world_size: int
    dataset: Any
    """This worker's copy of what the loader was given."""


class _Current(threading.local):
    info: WorkerInfo | None = None
    marker = blank_marker()


current = _Current()
fresh_job: Callable[[], Any]
"""In a worker process: loads the job again, as it was sent."""


def worker_info() -> WorkerInfo | None:
    """Where the calling code runs, if a loader is running it. Otherwise None."""
    return current.info
