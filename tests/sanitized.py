"""Runs the tests of the kernels on the build that `make sanitize` made."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# The editable install's finder would otherwise come before any folder on the path.
sys.meta_path[:] = [finder for finder in sys.meta_path if "feedline" not in type(finder).__module__]
sys.path.insert(0, str(ROOT / "build/sanitized"))

from feedline import _native  # noqa: E402

with open(_native.__file__, "rb") as library:
    code = library.read()
assert b"__asan_report" in code and b"__ubsan_handle" in code, _native.__file__
files = [str(next(ROOT.glob(f"tests/*/test_{name}.py"))) for name in ("native", "vision", "pack")]
chosen = (
    "native.py or damaged or warns_of or any_shape or only_the_crop or exif or (keeps and ragged)"
)
sys.exit(pytest.main([*files, "-q", "-s", "-k", chosen]))
