"""Real data for the benchmarks, from Debian's packages or from paths in the environment."""

import gzip
import itertools
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def _locate(variable: str, default: str, package: str) -> Path:
    path = Path(os.environ.get(variable, default))
    if not path.exists():
        raise SystemExit(f"{path} is missing. Run `apt-get install {package}`, or set {variable}")
    return path


def fashion_mnist() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    folder = _locate("FASHION_MNIST", "/usr/share/datasets/fashion-mnist", "dataset-fashion-mnist")

    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784).astype(np.float32) / 255
    return images, read("train-labels-idx1-ubyte.gz", 8).astype(np.int64)


def token_rows(count: int) -> list[NDArray[np.int32]]:
    """Paragraphs of an English dictionary, one id from 1 up for each word, cut at 128 words."""
    path = _locate("GCIDE", "/usr/share/dictd/gcide.dict.dz", "dict-gcide")
    text = gzip.decompress(path.read_bytes()).decode("latin-1").lower()
    paragraphs = filter(None, map(re.compile(r"\w+").findall, re.split(r"\n\s*\n", text)))
    vocabulary: dict[str, int] = {}
    rows = [
        np.array([vocabulary.setdefault(w, len(vocabulary) + 1) for w in words[:128]], np.int32)
        for words in itertools.islice(paragraphs, count)
    ]
    if len(rows) < count:
        raise SystemExit(f"{path} has {len(rows)} paragraphs, and the benchmark needs {count}")
    return rows
