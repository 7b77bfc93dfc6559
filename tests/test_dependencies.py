"""One use of each dependency whose own tests need frameworks that `make test-oldest` lacks."""

import re
import tomllib

import jax
import numpy as np
import pytest
import threadpoolctl
from files import encoded
from PIL import Image
from support import ROOT, flat, numbers, run_script

import feedline as fl


def test_the_makefile_installs_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    listed = re.search(r"EXTRAS_test := \[(.*)\]", (ROOT / "Makefile").read_text())[1]
    assert {*listed.split(","), "cluster"} == set(extras)  # Ray comes with the heavy frameworks.


def test_a_loader_of_arrays_imports_no_reader_of_files(tmp_path):
    program = """
        import sys
        import feedline as fl

        fl.Loader(fl.arrays([1, 2]), 2).state_dict()
        print([n for n in sys.modules if n.startswith(("feedline.formats", "feedline.io"))])
    """
    assert run_script(tmp_path, program).stdout == "[]\n"


def test_jax_gets_its_batches_and_no_ranks_are_found():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "rows")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    for device in None, sharding:
        batches = list(fl.Loader(numbers(6), 4, framework="jax", device=device, shard="auto"))
        assert flat(batches) == list(range(6)) and isinstance(batches[0], jax.Array)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "GIF", "JPEG"])
def test_pillow_decodes_and_resizes(format):
    data = fl.arrays(image=[encoded(Image.new("L", (30, 20), 128), format)])
    assert np.array_equal(fl.vision.decode(data)[0]["image"], np.full((20, 30, 3), 128))
    assert np.array_equal(fl.vision.decode(data, size=8)[0]["image"], np.full((8, 8, 3), 128))


def test_a_worker_runs_a_closure_on_one_thread_under_a_progress_bar(capsys):
    def threads(number):
        return number, max((p["num_threads"] for p in threadpoolctl.threadpool_info()), default=1)

    data = numbers(4).map(threads)
    with fl.Loader(data, 4, workers=1, executor="process", progress=True) as loader:
        ((ids, counts),) = loader
    assert ids.tolist() == [0, 1, 2, 3] and counts.tolist() == [1] * 4
    assert "/1" in capsys.readouterr().err
