"""Which share of each step this process takes."""

import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.plan.split_signs import sign_of_split

# Each launcher's variables for the rank and the number of ranks. SLURM's come last, as they count
# only the hosts when it runs another launcher.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("PMI_RANK", "PMI_SIZE"),
)
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_LIGHTNING = ("LOCAL_RANK", "WORLD_SIZE")
_AUTO_LOADERS = itertools.count()


class Job(NamedTuple):
    """This process's place among the ranks, and what says so. `origin` is empty if nothing does."""

    rank: int = 0
    world_size: int = 1
    origin: str = ""


class Ranks:
    """A loader's (rank, world_size). Trainers start their ranks after the loader is built."""

    def __init__(self, shard: Any, of_device: tuple[int, int] | None) -> None:
        """`of_device` is the pair implied by a multi-host sharding."""
        is_auto = isinstance(shard, str) and shard == "auto"
        self._follows_job = is_auto and not of_device
        self._is_unsaid = shard is None and not of_device
        self._is_assumed = self._has_begun = False
        self.shard = of_device or (0, 1)
        self._name = f"loader {next(_AUTO_LOADERS)}" if self._follows_job else ""
        """Ranks run the same program, so this names the same loader on each."""
        if self._follows_job:
            self._follow(of_job())
        elif shard is not None and not is_auto:
            self.shard = _given(shard)
            if of_device and self.shard != of_device:
                raise ValueError(
                    f"shard={self.shard}, but the sharding gives this host {of_device}. "
                    "Leave shard out"
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A rank that is spawned gets copies of some loaders, and counts its own from 0."""
        vars(self).update(state, _name=f"copy of {state['_name']}", _has_begun=False)

    def resolve(self, will_read: bool) -> tuple[int, int]:
        """The share as it is now."""
        if self._follows_job:
            self._follow(of_job())
        if self._is_assumed and will_read:
            raise ValueError(
                f"the loaded state is of (rank, world_size) {self.shard}, but no ranks have been "
                "started. To go on in one process, load the list of every rank's state"
            )
        return self.shard

    def require_one_split(self, data: Callable[[], Iterable[object]]) -> None:
        """Refuses to give all ranks the same rows, or to split the user's objects a second time."""
        # A launcher's variables are read only once, as that takes as long as several batches.
        find_job = _of_framework if self._has_begun else of_job
        if self._is_unsaid and (job := find_job()).world_size > 1:
            raise ValueError(
                f"this process is one of {job.world_size} ranks, going by {job.origin}, but the "
                "loader has no shard. Pass shard='auto' to split the data among them, or "
                "shard=(0, 1) if this rank is to load all of it"
            )
        self._has_begun = True
        for each in data() if self._follows_job and self.shard[1] > 1 else ():
            if sign := sign_of_split(each, self.shard[1]):
                raise ValueError(
                    f"{sign} seems to hold one rank's share already, so shard='auto' would lose "
                    "rows by splitting it again. Pass shard=(0, 1), or if every rank has the same "
                    "data, shard=(rank, world_size)"
                )

    def require_same_data(self, place: object, describe: Callable[[], dict[str, str]]) -> None:
        """`place` names the loader's settings too, in case only one rank has built some loader."""
        if self._follows_job and differs_from_first_rank(f"{self._name}/{place}", describe):
            raise ValueError(
                f"rank {self.shard[0]} has other data or another seed than another rank, so "
                "shard='auto' would repeat some rows and lose others. If the data is split "
                "already, pass shard=(0, 1). Otherwise give all ranks the same seeds, also for "
                "splits. If the rows are the same after all, pass shard=(rank, world_size)"
            )

    def assume(self, shard: Any) -> None:
        """Takes a saved state's word for the share, until the job's ranks have been started."""
        if self._follows_job and not of_job().origin and tuple(shard) != self.shard:
            self.shard, self._is_assumed = _checked(shard, "the state"), True

    def _follow(self, job: Job) -> None:
        if job.origin:  # A job that has ended leaves the share as it was.
            self.shard, self._is_assumed = _checked(job[:2], job.origin), False


def differs_from_first_rank(name: str, describe: Callable[[], dict[str, str]]) -> bool:
    """Compares the checksums that this rank and the first to give the name both have.

    They meet in the store of torch's process group, so no rank waits for another.
    """
    torch = sys.modules.get("torch.distributed")
    world: Any = torch and torch.is_available() and torch.group.WORLD
    if not hasattr(world, "get_group_store") or world.size() == 1:
        return False
    own, store = describe(), world.get_group_store()
    first = json.loads(store.compare_set(f"feedline/{name}", "", json.dumps(own)))
    return any(first.get(key, checksum) != checksum for key, checksum in own.items())


def _given(shard: Any) -> tuple[int, int]:
    if hasattr(shard, "get_group"):  # a device mesh
        shard = shard.get_group()
    if hasattr(shard, "rank") and hasattr(shard, "size"):
        shard = shard.rank(), shard.size()
    return _checked(shard, "shard")


def _checked(shard: Any, origin: str) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(
            "shard must be (rank, world_size), a process group that this rank is in, or 'auto', "
            f"not {checks.brief(shard)}"
        )
    rank, world_size = checks.whole("rank", shard[0]), checks.whole("world_size", shard[1], 1)
    if rank >= world_size:
        raise ValueError(
            f"{origin} gives {tuple(shard)}: ranks count from 0, so rank must be below world_size"
        )
    return rank, world_size


def of_job() -> Job:
    return job if (job := _of_framework()).origin else _of_launcher()


def _of_framework() -> Job:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return Job(torch.get_rank(), torch.get_world_size(), "torch.distributed")
    jax = sys.modules.get("jax")
    if jax and _has_jax_job():
        return Job(jax.process_index(), jax.process_count(), "jax.distributed")
    return Job()


def _of_launcher() -> Job:
    if job := next(filter(None, map(_from_variables, _LAUNCHERS)), None):
        return job
    # Lightning's launcher sets no RANK. On later nodes its local rank stands in until `fit`, which
    # starts the process group before it reads a batch.
    lightning = _from_variables(_LIGHTNING) if "NODE_RANK" in os.environ else None
    # A shell from `srun --pty` is task 0 of its step, and no other task runs what it starts.
    slurm = None if "SLURM_PTY_PORT" in os.environ else _from_variables(_SLURM)
    found = filter(None, (slurm, lightning))
    return max(found, key=lambda job: job.world_size, default=Job())


def _has_jax_job() -> bool:
    if is_initialized := getattr(sys.modules.get("jax.distributed"), "is_initialized", None):
        return bool(is_initialized())
    # JAX 0.4 has no public way to ask, and `process_count` would start its backends.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "client", None) is not None


def _from_variables(names: tuple[str, str]) -> Job | None:
    rank = os.environ.get(names[0], "")
    if rank.isdigit() and (world_size := os.environ.get(names[1], "")).isdigit():
        return Job(int(rank), int(world_size), " and ".join(names))
    return None
