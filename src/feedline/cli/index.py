"""Scans the files, and stores the index beside them."""

import argparse
from collections.abc import Callable

from feedline.datasets.dataset import Dataset
from feedline.io import stored_index


def run(read: Callable[[], Dataset], arguments: argparse.Namespace) -> int:
    with stored_index.recording() as scans:
        rows = len(read())
    for (remote, folder), each in scans.items():
        files = len({scan.file.path for scan in each})
        path = stored_index.store(remote, folder, each)
        print(f"Stored the index of {files:,} file{'s' * (files != 1)} in {path}")
    print(f"{rows:,} rows" + ("" if scans else ". These files are read without an index"))
    return 0
