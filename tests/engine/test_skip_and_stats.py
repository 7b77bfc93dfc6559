"""Skipping bad samples, and what a loader says of itself."""

import os
import time

import numpy as np
import pytest
from files import flat_colour, write
from support import EXECUTORS, Function, assert_same, flat, numbers, on_each_executor

import feedline as fl
from feedline.execute import machine

BAD = {3, 8, 9, 10, 11, 17}


def picky(index):
    if index in BAD:
        raise OSError(f"cannot read {index}")
    is_seeded = fl.worker_info().executor != "thread"  # A draw on a thread is refused.
    return {"id": index, "noise": np.random.rand() if is_seeded else 0.0}


KINDS = {
    "source": lambda: Function(20, picky),
    "batched map": lambda: numbers(20).map(
        lambda ids: fl.collate(map(picky, ids.tolist())), batched=True
    ),
    "stream": lambda: fl.stream(lambda: range(20)).map(picky),
}


@pytest.mark.parametrize("kind", KINDS)
def test_bad_samples_become_marked_filler_alike_on_every_executor(kind):
    runs = []
    for how in EXECUTORS:
        options = {"valid": "valid", "with_info": True, "on_error": fl.Skip(6), **how.values[0]}
        with fl.Loader(KINDS[kind](), 4, **options) as loader:
            runs.append([(batch, info.valid) for batch, info in loader.steps(10)])
            skipped = loader.stats().skipped
        assert [each.id for each in skipped] == sorted(BAD) and skipped[
            0
        ].error == "OSError: cannot read 3"
    assert_same(runs[0], runs[2])
    assert_same(*([batch["id"] for batch, _ in run] for run in runs[:2]))
    for batch, valid in runs[0]:
        assert len(valid) == 4 and (valid == batch["valid"]).all() and not BAD & set(batch["id"])
    assert flat(batch["id"][valid] for batch, valid in runs[0]) == sorted(set(range(20)) - BAD) * 2


def test_ranks_stay_level():
    ranks = [
        list(fl.Loader(Function(19, picky), 2, shard=(r, 4), valid="valid", on_error=fl.Skip(9)))
        for r in range(4)
    ]
    assert list(map(len, ranks)) == [3] * 4
    assert sorted(flat(b["id"][b["valid"]] for rank in ranks for b in rank)) == sorted(
        set(range(19)) - BAD
    )


@on_each_executor
def test_past_the_limit_is_an_error_at_that_step(how):
    with fl.Loader(Function(20, picky), 2, valid="valid", on_error=fl.Skip(2), **how) as loader:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"fl.Skip\(2\).*sample 9, with OSError"):
                list(loader)
            assert loader.state_dict()["position"] == 8 and len(loader.stats().skipped) == 1


@on_each_executor
def test_a_record_that_fails_before_a_filter_is_left_out(how):
    data = fl.stream(lambda: range(40)).map(picky).filter(lambda row: row["id"] % 2)
    with fl.Loader(data, 4, on_error=fl.Skip(6), **how) as loader:
        assert flat(batch["id"] for batch in loader) == [i for i in range(1, 40, 2) if i not in BAD]
        assert [each.id for each in loader.stats().skipped] == sorted(BAD)


def test_a_bad_file_is_listed_with_its_path_and_unmarked_filler_is_refused(tmp_path):
    for name, content in ("a.png", flat_colour(9)), ("b.png", b"broken"):
        write(tmp_path / name, content)
    images = fl.vision.decode(fl.read(tmp_path), size=2)
    with pytest.raises(ValueError, match="fl.Skip puts filler.*valid="):
        next(iter(fl.Loader(images, 2, on_error=fl.Skip(1))))
    loader = fl.Loader(images, 2, on_error=fl.Skip(1), valid=False)
    assert (next(iter(loader))["image"] == 9).all()
    assert loader.stats().skipped[0].path == str(tmp_path / "b.png")


def test_filler_is_found_for_a_streams_first_batch_and_keeps_within_a_budget():
    options = {"valid": "valid", "on_error": fl.Skip(9)}
    batches = fl.Loader(fl.stream(lambda: range(3)).map(lambda x: 2 // x), 1, **options)
    assert [valid.item() for _, valid in batches] == [False, True, True]
    lengths = [1, 2, 2, 2, 2, 2, 8]
    data = Function(7, lambda i: np.ones(lengths[i] + 0 // (i in (0, 6))))
    assert max(rows.size for rows, _ in fl.Loader(data, fl.Budget(8, lengths), **options)) == 8


def test_what_cannot_be_skipped():
    with pytest.raises(ValueError, match="cannot be stacked"):
        fl.Loader([np.ones(1), np.ones(2)], 2, on_error=fl.Skip(9)).peek()
    with pytest.raises(ZeroDivisionError, match="no good sample"):
        fl.Loader(Function(9, lambda i: i / 0), 2, on_error=fl.Skip(99)).peek()
    for options in ({"on_error": "skip"}, {"timeout": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            fl.Loader([1], 1, **options)


def test_stats_count_what_was_delivered():
    loader = fl.Loader(numbers(1000), 8)
    assert loader.stats().rows == 0 and "Nothing is measured" in str(loader.stats())
    for step, _ in enumerate(loader, 1):
        assert (loader.stats().batches, loader.stats().rows) == (step, 8 * step)
        if step == 50:
            break
    list(loader)
    stats = loader.stats()
    assert stats.rows == 1400 and stats.rows_per_second == pytest.approx(1400 / stats.seconds)
    assert all(
        word in str(stats) for word in ("1,400", "waited", stats.reason, stats.advice, "restarts")
    )


def slowly(value, *_):
    time.sleep(0.02)
    return value


@pytest.mark.parametrize(
    ("stage", "make"),
    [
        ("read", lambda: fl.Loader(Function(8, slowly), 2, workers=0)),
        ("read", lambda: fl.Loader(numbers(16).map(slowly), 2, executor="thread", workers=2)),
        ("collate", lambda: fl.Loader(numbers(8), 2, collate=slowly, workers=0)),
        ("batch_map", lambda: fl.Loader(numbers(8), 2, batch_map=slowly, workers=0)),
        ("stream", lambda: fl.Loader(fl.stream(lambda: map(slowly, range(8))), 2)),
    ],
)
def test_stats_name_the_bottleneck(stage, make):
    with make() as loader:
        list(loader)
        stats = loader.stats()
    assert max(stats.stages, key=stats.stages.get) == stage and stats.wait_share > 0.5
    assert stats.advice.startswith(f"The bottleneck is the {stage} stage")


def test_stats_say_when_the_loop_is_the_bottleneck():
    loader = fl.Loader(numbers(80), 2)
    list(map(slowly, loader))
    assert "the loop itself" in loader.stats().advice


@pytest.mark.parametrize(
    ("own", "launcher", "variables", "quota", "expected"),
    [
        (8, 8, {}, "max", 8),
        (8, 8, {}, "300000", 3),
        (8, 8, {"LOCAL_WORLD_SIZE": "4"}, "max", 2),
        (4, 16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "max", 4),
        (16, 16, {"SLURM_STEP_TASKS_PER_NODE": "2(x8)"}, "600000", 3),
    ],
)
def test_workers_go_by_affinity_quota_and_other_ranks(
    monkeypatch, tmp_path, own, launcher, variables, quota, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher if pid else own))
    monkeypatch.setattr(
        machine, "_CGROUPS", str(write(tmp_path / "cpu.max", f"{quota} 100000").parent)
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with fl.Loader(Function(4, int), 2, executor="thread") as loader:
        loader.peek()
        assert loader.stats().workers == expected
