"""Runs the tests of the kernels on the build in the given folder, for `make sanitize`."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# The editable install's finder would otherwise come before any folder on the path.
sys.meta_path[:] = [finder for finder in sys.meta_path if "feedline" not in type(finder).__module__]
sys.path.insert(0, str(Path(sys.argv[1]).resolve()))

from feedline import _native  # noqa: E402

with open(_native.__file__, "rb") as library:
    code = library.read()
assert b"__asan_report" in code and b"__ubsan_handle" in code, _native.__file__
names = ["native", "stream_kernels", "table_kernels", "parsers", "pack"]
names += ["vision", "huffman", "operations", "targets"]
files = [str(next(ROOT.glob(f"tests/*/test_{name}.py"))) for name in names]
chosen = " or ".join(
    [
        *(
            "native.py",
            "kernels.py",
            "parsers.py",
            "huffman.py",
            "operations.py",
            "targets.py",
            "(keeps and ragged)",
        ),
        *("damaged", "warns_of", "any_shape", "only_the_crop", "exif"),
    ]
)
sys.exit(pytest.main([*files, "-q", "-s", "-k", chosen]))
