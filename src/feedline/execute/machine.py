"""What this process may use of the machine."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def usable_cpus() -> int:
    """This rank's share of the cores that affinity and the container's quota allow."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.cpu_count() or cpus
    quota = _words("/sys/fs/cgroup/cpu.max") or [
        *_words("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
        *_words("/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2 and quota[0].isdigit():
        share = min(share, math.ceil(int(quota[0]) / int(quota[1])))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, min(cpus, share // max(1, int(ranks) if ranks.isdigit() else 1)))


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
