"""Real jobs of several processes, all on loopback."""

import json
import os
import subprocess
import sys
import tracemalloc

import pytest
import torch
from support import HANG_SECONDS, ROOT, free_port, launch

import feedline as fl

JOBS = ROOT / "tests/jobs"


def torchrun(ranks, folder, steps):
    folder.mkdir(exist_ok=True)
    launch("torchrun", "train.py", folder, steps, ranks=ranks)
    result = json.loads((folder / "result.json").read_text())
    return {**result, "weights": torch.load(folder / "checkpoint")["model"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    return (
        torchrun(1, folder / "whole", 18),
        torchrun(4, folder / "cut", 8),
        torchrun(2, folder / "cut", 10),
    )


@pytest.mark.heavy
def test_a_run_moves_from_four_ranks_to_two_mid_epoch(runs):
    whole, on_four, on_two = runs
    assert on_four["steps"] + on_two["steps"] == whole["steps"] and len(whole["steps"]) == 18
    torch.testing.assert_close(on_two["weights"], whole["weights"])
    assert not torch.allclose(on_four["weights"]["2.weight"], whole["weights"]["2.weight"])


@pytest.mark.heavy
def test_validation_counts_each_sample_once_on_any_ranks(runs):
    expected = [[sum(x * x for x in range(n)), n] for n in (21, 3, 23)]
    assert [run["metrics"] for run in runs] == [expected] * 3


@pytest.mark.heavy
def test_a_process_group_gives_its_members_their_shares(runs):
    assert runs[1]["tensor parallel"] == [[0, 2], [0, 2], [1, 3], [1, 3]]


@pytest.mark.heavy
def test_without_shard_a_job_of_several_ranks_is_refused(runs):
    assert "one of 4 ranks" in runs[1]["unsharded"] and runs[0]["unsharded"] == 8


@pytest.mark.heavy
def test_ranks_with_other_data_or_seeds_are_not_sharded(runs):
    assert [run["differs"] for run in runs] == [[False] * 5, *[[True] * 3 + [False] * 2] * 2]


@pytest.mark.heavy
def test_two_jax_processes_build_one_global_array():
    port, env = free_port(), {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    commands = ([sys.executable, JOBS / "jax_hosts.py", rank, port] for rank in "01")
    hosts = [
        subprocess.Popen(each, stderr=subprocess.PIPE, text=True, env=env) for each in commands
    ]
    try:
        errors = [host.communicate(timeout=HANG_SECONDS)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], errors


def test_1024_ranks_agree_on_a_step_of_a_huge_epoch():
    def step(size, shard):
        loader = fl.Loader(range(10**11), size, shuffle=True, shard=shard, workers=0)
        loader.load_state_dict({**loader.state_dict(), "position": 4096 * 10**7, "step": 10**7})
        return next(loader.steps(1)), loader.state_dict()

    whole, state = step(4096, None)
    assert len(set(whole)) == 4096
    for rank in range(1024):
        batch, own_state = step(4, (rank, 1024))
        assert batch.tolist() == whole[rank::1024].tolist() and own_state == state


def test_a_rank_plans_only_its_own_rows():
    def peak(ranks):
        data = fl.mix({"a": range(10**11), "b": range(10**9)})
        loader = fl.Loader(data, 64, shuffle=True, shard=(1, ranks), workers=0, prefetch=0)
        loader.peek()
        tracemalloc.start()
        list(loader.steps(5))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(1024) < 1.5 * peak(2)
