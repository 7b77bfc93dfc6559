"""What this process may use of the machine."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_CGROUPS, _OWN_CGROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"


def _text(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _words(path: str) -> list[str]:
    return _text(path).split()


def usable_cpus() -> int:
    """This rank's share of the cores that affinity and the container's quota allow."""
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = len(os.sched_getaffinity(0))
        # Ranks that are each pinned to their own cores have a launcher that may use them all.
        with contextlib.suppress(OSError):
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    return max(1, min(own, int(min(shared, _quota()) / _local_ranks())))


def spare_memory() -> float:
    """This rank's share of the bytes that can still be taken. Infinite if the system won't say."""
    spare = _field(_words("/proc/meminfo"), "MemAvailable:", math.inf) * 1024
    for folder in _control_groups("memory"):
        limit = _words(f"{folder}/memory.max") or _words(f"{folder}/memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Cached files are left out of the usage, as the system frees them on demand.
            usage = _words(f"{folder}/memory.stat")
            names = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")
            spare = min(spare, int(limit[0]) - sum(_field(usage, name, 0) for name in names))
    return max(spare, 0) / _local_ranks()


def private_memory(process: int) -> float:
    """The bytes that a process shares with no other. 0 if the system won't say."""
    return _field(_words(f"/proc/{process}/status"), "RssAnon:", 0) * 1024


def run_queue_seconds() -> float:
    """How long this thread has waited for a free core, in all. 0 if the system won't say."""
    return sum(map(int, _words("/proc/thread-self/schedstat")[1:2])) / 1e9


def _field(words: list[str], name: str, default: float) -> float:
    return int(words[words.index(name) + 1]) if name in words else default


def _local_ranks() -> int:
    counts = (re.match(r"\d+", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    return max(1, next((int(count[0]) for count in counts if count), 1))


def _control_groups(controller: str) -> Iterator[str]:
    """The folders of this process's group and those above it, under cgroup v1 and v2."""
    for line in _text(_OWN_CGROUPS).splitlines():
        names, _, group = line.partition(":")[2].partition(":")
        if not names or controller in names.split(","):
            mount = f"{_CGROUPS}/{controller}" if names else _CGROUPS
            yield from (f"{mount}{each}" for each in (group, *PurePosixPath(group).parents))


def _quota() -> float:
    """The cores that the tightest control group allows."""
    limits = (
        _words(f"{folder}/cpu.max")
        or [*_words(f"{folder}/cpu.cfs_quota_us"), *_words(f"{folder}/cpu.cfs_period_us")]
        for folder in _control_groups("cpu")
    )
    pairs = (limit for limit in limits if len(limit) == 2 and limit[0].isdigit())
    return min((math.ceil(int(time) / int(period)) for time, period in pairs), default=math.inf)


_math_libraries: tuple[int, list[Any]] = (0, [])


@contextlib.contextmanager
def one_math_thread() -> Iterator[None]:
    """Holds BLAS and OpenMP to one thread.

    Workers need that so as not to crowd each other. Inline code needs it to match them: a sum
    split over threads rounds differently.
    """
    global _math_libraries
    if _math_libraries[0] != len(sys.modules):  # the search is slow, and imports bring libraries
        from threadpoolctl import ThreadpoolController

        found = ThreadpoolController().lib_controllers
        _math_libraries = len(sys.modules), found
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # its first call in a thread sets OpenMP's count, undoing ours
    before = [(lib, n) for lib in _math_libraries[1] if (n := lib.get_num_threads() or 1) > 1]
    for library, _ in before:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in before:
            library.set_num_threads(count)
