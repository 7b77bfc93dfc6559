import os
import re

import hypothesis
import pytest

# JAX reads these at import: four CPU devices, and no search for accelerators.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
hypothesis.settings.load_profile("seeded")

HEAVY_MODULE = re.compile(r"^pytestmark = (.*|\[(\n .*)+)mark\.heavy", re.M)


def pytest_ignore_collect(collection_path, config):
    """Leaves out a file of heavy tests before it imports a framework that `make test` lacks."""
    if config.option.markexpr == "not heavy" and collection_path.match("test_*.py"):
        return bool(HEAVY_MODULE.search(collection_path.read_text("utf-8"))) or None
    return None


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / f"cache-{os.urandom(4).hex()}"
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder))
    return folder
