"""Kills workers, saves, and resumes with other workers and ranks, all at random.

For a long run: SOAK_ROUNDS=500 SOAK_SEED=7 pytest tests/execute/test_soak.py --timeout=0
"""

import contextlib
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
from files import parquet, write
from support import through_json

import feedline as fl

ROUNDS, SEED = int(os.environ.get("SOAK_ROUNDS", 2)), int(os.environ.get("SOAK_SEED", 0))
GLOBAL_BATCH = 12


def blocks(folder):
    path = write(folder / "a.parquet", parquet({"id": range(1200)}, 20))
    return fl.read(path, window=80).map(lambda row: row["id"])


def packed_mix(folder):
    documents = fl.stream(lambda: ([n] * (n % 7) for n in range(500))).filter(len)
    sources = {"a": documents.pack(5), "b": fl.arrays([[1, 2, 3]] * 9).pack(5)}
    return fl.mix(sources, {"a": 5, "b": 1}, 240).map(lambda row: row["tokens"].sum())


def filtered(folder):
    return (
        fl.stream(lambda: range(450), window=30).filter(lambda x: x % 5).flat_map(lambda x: [x, -x])
    )


def workers_of_this_process():
    children = [
        pid
        for path in Path("/proc/self/task").glob("*/children")
        for pid in path.read_text().split()
    ]
    return [
        int(pid)
        for pid in children
        if b"feedline.execute" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]


@pytest.mark.filterwarnings("ignore:Worker process")
@pytest.mark.parametrize("make", [blocks, packed_mix, filtered])
def test_every_batch_equals_an_inline_run(make, tmp_path):
    def noisy(value, rng):  # It goes by value, so that workers need not import this file.
        return np.full(1500, value + rng.random())

    rng, data = random.Random(SEED), make(tmp_path).random_map(noisy)
    reference = fl.Loader(data, GLOBAL_BATCH, shuffle=True, workers=0)
    state, kept, restarts, others = reference.state_dict(), [], 0, set(workers_of_this_process())
    for number in range(ROUNDS):
        ranks = rng.choice([1, 2, 3])
        with contextlib.ExitStack() as stack:
            loaders = []
            for rank in range(ranks):
                executor = (
                    "process" if number == 0 else rng.choice(["process", "process", "thread"])
                )
                how = {
                    "executor": executor,
                    "workers": rng.randint(1, 2),
                    "prefetch": rng.choice(["auto", 1, 5]),
                }
                loader = fl.Loader(
                    data, GLOBAL_BATCH // ranks, shuffle=True, shard=(rank, ranks), **how
                )
                loader.load_state_dict(through_json(state))
                loaders.append(stack.enter_context(loader))
            steps = rng.randint(30, 70)
            kills = {0, rng.randrange(steps)}
            for step, (expected, *batches) in enumerate(
                zip(*(each.steps(steps) for each in [reference, *loaders]))
            ):
                kept += [(batch, expected[rank::ranks]) for rank, batch in enumerate(batches)]
                if step in kills and (workers := sorted(set(workers_of_this_process()) - others)):
                    os.kill(rng.choice(workers), signal.SIGKILL)
            state = rng.choice(loaders).state_dict()
            restarts += sum(loader.stats().restarts for loader in loaders)
        assert all(np.array_equal(batch, expected) for batch, expected in kept)
        kept = kept[-40:]
    assert restarts
