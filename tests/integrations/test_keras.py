"""The Keras example and its recipe, in one process with JAX and in two with PyTorch."""

import json
import re

import pytest
from support import launch

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("backend", "launcher", "count"), [("jax", "python", 1), ("torch", "torchrun", 2)]
)
def test_keras_sees_each_sample_once_an_epoch_and_resumes_twice(backend, launcher, count, tmp_path):
    env = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    printed = launch(launcher, "keras_resume.py", tmp_path, env=env).stdout
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) > 85
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(count)]
    for (whole, weights), *parts in ranks:
        assert [len(seen) for seen, _ in parts] == [5, 2, 5]
        assert [batch for seen, _ in parts for batch in seen] == whole
        assert parts[-1][1] == weights == ranks[0][0][1]
    epochs = [
        [row for rank in ranks for batch in rank[0][0][first : first + 4] for row in batch]
        for first in (0, 4, 8)
    ]
    assert all(sorted(rows) == list(range(16)) for rows in epochs)
    assert len(set(map(tuple, epochs))) == 3
