"""Writes the fixture of one test file here: `python tests/released/record.py streams`.

Run it with the release installed. It refuses to replace a fixture.
"""

import importlib
import json
import lzma
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from replay import FIXTURES

topic = sys.argv[1]
tests, cases = importlib.import_module(f"test_released_{topic}"), {}
for name in tests.CASES:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEEDLINE_CACHE"] = f"{folder}/cache"
        cases[name] = tests.record(name, Path(folder))
with lzma.open(FIXTURES / f"{topic}.json.xz", "xt") as file:
    json.dump(cases, file)
