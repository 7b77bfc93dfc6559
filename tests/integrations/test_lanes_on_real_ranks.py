"""Each trainer saves the lanes of a stream, and resumes them on another number of ranks."""

import json

import pytest
from support import launch

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lanes")
    launch("torchrun", "lanes_under_trainers.py", folder, "begin", ranks=2, cwd=folder)
    launch("python", "lanes_under_trainers.py", folder, "resume", cwd=folder)
    launch("torchrun", "lanes_under_trainers.py", folder, "resume", ranks=3, cwd=folder)
    return folder


def steps(folder, trainer, ranks):
    files = [json.loads((folder / f"{rank} of {ranks}.json").read_text()) for rank in range(ranks)]
    batches = zip(*(each[trainer] for each in files), strict=True)
    return [[row for turn in zip(*step) for row in turn] for step in batches]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("trainer", ["accelerate", "transformers", "lightning"])
def test_a_run_of_two_ranks_goes_on_with_the_same_steps(folder, trainer, ranks):
    whole = steps(folder, trainer, 2)
    assert len(whole) == 14
    assert steps(folder, trainer, ranks) == whole[4:]
