"""The Hugging Face Trainer and Accelerate in two real processes."""

import json
import os
from unittest import mock

import pytest
from jobs import hugging_face_cases as cases
from support import launch

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module", params=["torchrun", "accelerate"])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = {"HF_HOME": str(folder / "home"), "OMP_NUM_THREADS": "1"}
    launch(request.param, "hugging_face_ranks.py", folder, env=env)
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return [each | {"folder": folder} for each in found]


def test_each_rank_gets_the_rows_of_a_sampler_that_the_stock_trainer_gives_it(ranks):
    for mixed, stock in (rank["sampler"] for rank in ranks):
        assert len(mixed) == 7 and mixed == stock


def test_split_batches_divides_one_batch_among_the_ranks(ranks):
    assert all(rank["split"] == rank["shuffled"] for rank in ranks)


@pytest.mark.parametrize("kind", [cases.Trainer, cases.MixedGroupTrainer])
@pytest.mark.parametrize(("size", "accumulation"), [(4, 1), (2, 2)])
def test_one_rank_resumes_two_with_the_same_global_batch(ranks, kind, size, accumulation, tmp_path):
    runs = [rank["shuffled"] if kind is cases.Trainer else rank["sampler"][0] for rank in ranks]
    checkpoint = str(ranks[0]["folder"] / kind.__name__ / "checkpoint-4")
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    with mock.patch.dict(os.environ):
        seen, _ = cases.run_trainer(
            tmp_path, cases.rows(24), checkpoint, kind=kind, max_steps=7, **options
        )
    steps = [cases.flat(seen[at : at + accumulation]) for at in range(0, len(seen), accumulation)]
    assert list(map(sorted, steps)) == [sorted(one + two) for one, two in zip(*runs)][4:]


@pytest.mark.parametrize("data", ["dataset", "epoch_size", "parts", "unknown length"])
@pytest.mark.parametrize("trainer", ["trainer", "accelerate"])
def test_ranks_share_each_epoch_and_resume_twice_to_the_same_weights(ranks, trainer, data):
    runs = [rank[f"{trainer}, {data}"] for rank in ranks]
    for whole, resumed in runs:
        assert len(whole[0]) == 15 and whole[1] != 1 and resumed == whole
    assert runs[0][0][1] == runs[1][0][1]
    epochs = [
        [x for (seen, _), _ in runs for batch in seen[at : at + 5] for x in batch]
        for at in (0, 5, 10)
    ]
    assert epochs[0] != epochs[1]
    if data == "epoch_size":  # Its 27 records go on across epochs of 20.
        assert sorted(epochs[0]) == list(range(20)) and set(epochs[1]) >= set(range(20, 27))
    else:
        assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3


@pytest.mark.parametrize("n", [1, 7, 9])
def test_evaluation_counts_each_sample_once_and_in_order(ranks, n):
    expected = {
        "predictions": list(range(n)),
        "labels": [i % 3 for i in range(n)],
        "loss": pytest.approx((n - 1) / 2),
    }
    assert [rank[f"evaluate {n}"] for rank in ranks] == [[expected] * 3] * 2


def test_metrics_by_batch_are_told_of_the_last(ranks):
    assert ranks[0]["by batch"] == [[[0, 1, 2, 3, 4, 5], False], [[6], True]]


def test_a_language_models_loss_is_exact_when_ranks_end_with_unequal_batches(ranks):
    found, expected = ranks[0]["language model"]
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("n", [7, 9])
@pytest.mark.parametrize("last", ["keep", "fill", "drop", "wrap"])
def test_gather_for_metrics_gives_the_real_rows_in_order(ranks, n, last):
    rows = [i % n for i in range({"drop": 6, "wrap": 12}.get(last, n))]
    for found in (rank[f"gather {n} {last}"] for rank in ranks):
        assert found["tensor"] == found["nested"] == found["mixed"] == found["objects"] == rows
        assert found["text"] == list(map(str, rows))
        assert list(map(repr, found["odd"])) == [repr(i % 2 == 1) for i in rows]
        assert found["sums"] == found["numbers"] and found["sums"][:2] == [6, 9]
        assert last == "fill" or sum(found["sums"]) == sum(rows)


def test_gather_for_metrics_leaves_out_a_ready_batch_that_is_filler(ranks):
    assert ranks[0]["ready batches"]["tensor"] == list(range(6))


def test_a_loader_that_skips_batches_still_gathers_and_steps_at_its_end(ranks):
    assert [rank["skipped"] for rank in ranks] == [[[[8, 9, 10, 11], False], [[12], True]]] * 2
