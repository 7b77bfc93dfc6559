"""A rank's share of the cores and the memory, under made-up control groups."""

import os
import sys
import types

import pytest

from feedline.execute import machine

MB = 2**20
V1 = "5:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/other\n1:name=systemd:/\n0::/\n"


def quota_v1(folder, microseconds):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": microseconds,
        f"cpu/{folder}/cpu.cfs_period_us": 100000,
    }


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Puts this process, on a machine of 64 cores, in the groups that are given."""
    monkeypatch.setattr(machine, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(machine, "_OWN_CGROUPS", str(tmp_path / "own"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    for name in (*machine._LOCAL_RANKS, "LOCAL_RANK", "SLURM_PTY_PORT", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "125000 50000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "600000 100000", "a/b/cpu.max": "max 100000"}, 6),
        ("0::/a/b", {"a/cpu.max": "600000 100000", "a/b/cpu.max": "800000 100000"}, 6),
        ("0::/a/b", {"a/cpu.max": "600000 100000", "a/b/cpu.max": "300000 100000"}, 3),
        ("0::/a/b", {"a/c/cpu.max": "100000 100000"}, 64),
        ("0::/my job:1", {"my job:1/cpu.max": "500000 100000"}, 5),
        (V1, quota_v1("job/step", -1), 64),
        (V1, quota_v1("job/step", 700000), 7),
        (V1, quota_v1("job/step", -1) | quota_v1("job", 200000), 2),
        (V1, quota_v1("other", 200000), 64),
        (V1, quota_v1(".", 300000), 3),  # A container sees its own group as the root.
    ],
)
def test_the_tightest_quota_above_this_process_limits_the_cores(groups, own, files, cores):
    groups(own, files)
    assert machine.usable_cpus() == cores


@pytest.mark.parametrize(
    ("own", "files", "spare"),
    [
        ("0::/", {"memory.max": 100 * MB}, 100),
        (
            "0::/",
            {"memory.max": 100 * MB, "memory.stat": f"anon {30 * MB}\nfile {60 * MB}\nshmem {MB}"},
            69,
        ),
        ("0::/a/b", {"a/memory.max": 80 * MB, "a/b/memory.max": "max"}, 80),
        (
            "0::/a/b",
            {
                "a/memory.max": 90 * MB,
                "a/memory.stat": f"anon {70 * MB}",
                "a/b/memory.max": 50 * MB,
                "a/b/memory.stat": f"anon {10 * MB}",
            },
            20,
        ),
        ("0::/", {"memory.max": 10 * MB, "memory.stat": f"anon {11 * MB}"}, 0),
        (
            V1,
            {
                "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 100 * MB,
                "memory/job/memory.stat": (
                    f"rss 0\ntotal_cache {50 * MB}\ntotal_rss {40 * MB}\ntotal_shmem {5 * MB}"
                ),
            },
            55,
        ),
    ],
)
def test_spare_memory_is_the_least_that_any_group_has_left(groups, own, files, spare):
    groups(own, files)
    assert machine.spare_memory() == spare * MB


def test_without_a_limit_the_machines_memory_counts(groups):
    groups(V1, {"memory/job/memory.limit_in_bytes": 2**63 - 4096, "memory.max": "max"})
    assert 0 < machine.spare_memory() < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("name", "value", "ranks"),
    [
        ("LOCAL_WORLD_SIZE", "4", 4),
        ("LOCAL_WORLD_SIZE", "16", 16),
        ("LOCAL_WORLD_SIZE", "0", 1),
        ("LOCAL_WORLD_SIZE", "", 1),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "3", 3),
        ("MPI_LOCALNRANKS", "2", 2),
        ("SLURM_STEP_TASKS_PER_NODE", "6(x2),5", 6),
    ],
)
def test_local_ranks_divide_the_cores_and_the_memory(groups, monkeypatch, name, value, ranks):
    groups("0::/", {"cpu.max": "1200000 100000", "memory.max": 96 * MB})
    monkeypatch.setenv(name, value)
    assert (machine.usable_cpus(), machine.spare_memory()) == (12 // ranks or 1, 96 * MB / ranks)


def test_a_rank_that_is_pinned_to_its_share_keeps_all_of_it(groups, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64 if process else 8))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert machine.usable_cpus() == 8


@pytest.mark.parametrize(
    ("variables", "pinned_ancestors", "cores"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "64"}, 1, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 2, 8),
        # Two ranks that are not pinned share an allocation of 8 cores.
        ({"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_CPUS_ON_NODE": "8"}, 1, 4),
        # torchrun was confined with taskset, and its ranks share its cores.
        ({"LOCAL_WORLD_SIZE": "2"}, 1, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_PTY_PORT": "40000"}, 3, 8),
    ],
)
def test_a_rank_with_8_cores_whose_ancestors_have_the_same(
    groups, monkeypatch, variables, pinned_ancestors, cores
):
    ancestors = [os.getppid(), -2, -3]
    pinned = 0, *ancestors[:pinned_ancestors]
    monkeypatch.setattr(machine, "_ancestors", lambda: ancestors)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8 if pid in pinned else 64))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.usable_cpus() == cores


def test_the_ancestors_lead_from_the_parent_to_the_first_process():
    ancestors = list(machine._ancestors())
    assert ancestors[0] == os.getppid() and len(set(ancestors)) == len(ancestors)
    with open(f"/proc/{ancestors[-1]}/status") as status:
        assert "PPid:\t0\n" in status.read()


@pytest.mark.parametrize(
    ("world_size", "group_size", "gpus", "ranks"),
    [("4", None, 0, 4), ("16", 16, 4, 4), ("2", 2, 8, 2), ("", 3, 0, 3), ("", None, 8, 2)],
    ids=["on the CPU", "four machines", "spare GPUs", "spawned", "only its own number"],
)
def test_lightnings_ranks_divide_the_cores_and_the_memory(
    groups, monkeypatch, world_size, group_size, gpus, ranks
):
    groups("0::/", {"cpu.max": "1200000 100000", "memory.max": 96 * MB})
    group = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: bool(group_size),
        get_world_size=lambda: group_size,
    )
    cuda = types.SimpleNamespace(device_count=lambda: gpus)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(distributed=group, cuda=cuda))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert (machine.usable_cpus(), machine.spare_memory()) == (12 // ranks, 96 * MB / ranks)
