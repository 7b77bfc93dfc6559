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
_CGROUPS = "/sys/fs/cgroup"


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def usable_cpus() -> int:
    """This rank's share of the cores that affinity and the container's quota allow."""
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = len(os.sched_getaffinity(0))
        # Ranks that are each pinned to their own cores have a launcher that may use them all.
        with contextlib.suppress(OSError):
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    counts = (re.match(r"\d+", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    ranks = next((int(count[0]) for count in counts if count), 1)
    return max(1, min(own, int(min(shared, _quota()) / max(ranks, 1))))


def _quota() -> float:
    """The least of the limits on this process's control group and those above it."""
    group = next((line[3:] for line in _words("/proc/self/cgroup") if line.startswith("0::")), "/")
    folders = (f"{_CGROUPS}{each}" for each in (group, *PurePosixPath(group).parents))
    limits = [_words(f"{folder}/cpu.max") for folder in folders]
    limits.append(
        [w for n in ("quota", "period") for w in _words(f"{_CGROUPS}/cpu/cpu.cfs_{n}_us")]
    )
    pairs = (limit for limit in limits if len(limit) == 2 and limit[0].isdigit())
    return min((math.ceil(int(time) / int(period)) for time, period in pairs), default=math.inf)


def spare_memory() -> float:
    """Bytes that can still be taken, or infinity where the system doesn't say."""
    spare = math.inf
    memory = _words("/proc/meminfo")
    if "MemAvailable:" in memory:
        spare = int(memory[memory.index("MemAvailable:") + 1]) * 1024
    limit, usage = _words("/sys/fs/cgroup/memory.max"), _words("/sys/fs/cgroup/memory.stat")
    if limit and limit[0].isdigit() and "anon" in usage and "shmem" in usage:
        held = sum(int(usage[usage.index(name) + 1]) for name in ("anon", "shmem"))
        spare = min(spare, int(limit[0]) - held)
    return spare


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
