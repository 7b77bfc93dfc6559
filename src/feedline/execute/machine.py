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
_PINNING_LAUNCHERS = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"
_LOCAL_RANKS = "LOCAL_WORLD_SIZE", *_PINNING_LAUNCHERS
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
    variable, ranks = _local_ranks()
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = shared = len(os.sched_getaffinity(0))
        # Ranks that are each pinned to their own cores have a launcher that may use them all.
        # srun and mpirun also pin any wrapper, such as a shell script, between them and a rank.
        for process in _ancestors() if variable in _PINNING_LAUNCHERS else [os.getppid()]:
            with contextlib.suppress(OSError):
                if (shared := max(own, len(os.sched_getaffinity(process)))) > own:
                    break
    if variable in _PINNING_LAUNCHERS:  # Those ancestors may lie outside the job's allocation.
        shared = min(shared, _count("SLURM_CPUS_ON_NODE") or shared)
    return max(1, min(own, int(min(shared, _quota()) / ranks)))


def _ancestors() -> Iterator[int]:
    process = os.getppid()
    while process:
        yield process
        process = int(_field(_words(f"/proc/{process}/status"), "PPid:", 0))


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
    return max(spare, 0) / _local_ranks()[1]


def private_memory(process: int) -> float:
    """The bytes that a process shares with no other. 0 if the system won't say."""
    return _field(_words(f"/proc/{process}/status"), "RssAnon:", 0) * 1024


def run_queue_seconds() -> float:
    """How long this thread has waited for a free core, in all. 0 if the system won't say."""
    return sum(map(int, _words("/proc/thread-self/schedstat")[1:2])) / 1e9


def _field(words: list[str], name: str, default: float) -> float:
    return int(words[words.index(name) + 1]) if name in words else default


def _count(variable: str) -> int:
    digits = re.match(r"\d+", os.environ.get(variable, ""))
    return int(digits[0]) if digits else 0


def _local_ranks() -> tuple[str | None, int]:
    """The launcher's variable that counts the ranks on this machine, and their number."""
    for variable in _LOCAL_RANKS:
        # An interactive shell is one task of its step, and no other runs what is typed in it.
        is_shell = variable.startswith("SLURM") and "SLURM_PTY_PORT" in os.environ
        if _count(variable) and not is_shell:
            return variable, _count(variable)
    if "LOCAL_RANK" not in os.environ:
        return None, 1
    # Lightning's launchers count only the ranks of all machines. Each rank has a GPU, if any has.
    ranks = _count("WORLD_SIZE")
    if torch := sys.modules.get("torch"):
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            ranks = torch.distributed.get_world_size()
        ranks = min(ranks, torch.cuda.device_count() or ranks)
    return None, max(ranks, _count("LOCAL_RANK") + 1)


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
