"""A rank's share of the cores and the memory, under made-up control groups."""

import os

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
    for name in machine._LOCAL_RANKS:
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
