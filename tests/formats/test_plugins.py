"""A format that another package installs through the entry point."""

import gzip

import pytest
from support import run_script

PLUGIN = """
import numpy as np
from feedline.formats import FileFormat

def read(file):
    words = file.read().decode().split()[1:]
    ones = np.ones((len(words), 2))
    return {"word": words, "length": [len(word) for word in words], "ones": ones}

WORDS = FileFormat(read, [".words"], b"WORDS ")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "word_files.py").write_text(PLUGIN)
    (about := tmp_path / "word_files-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: word-files\nVersion: 1\n")
    points = "[feedline.formats]\nwords = word_files:WORDS\nbroken = word_files:MISSING\n"
    (about / "entry_points.txt").write_text(points)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/0.words").write_text("WORDS a bb ccc")
    (tmp_path / "data/1.words.gz").write_bytes(gzip.compress("WORDS é eeeee".encode()))
    (tmp_path / "unnamed").write_text("WORDS z")
    return lambda program: run_script(tmp_path, program)  # A script's folder is on its path.


def test_its_files_are_found_shuffled_and_read_in_workers(run):
    done = run("""
        import feedline as fl

        data = fl.read("data")
        with fl.Loader(data, 5, shuffle=True, executor="process", workers=1) as loader:
            (batch,) = loader
        print(sorted(zip(batch["word"], batch["length"].tolist())), batch["ones"].shape)
        print(list(fl.read("unnamed", columns=["word"])))
        print(*(row["word"] for row in fl.read("data", stream=True)))
    """)
    assert done.stdout.splitlines() == [
        "[('a', 1), ('bb', 2), ('ccc', 3), ('eeeee', 5), ('é', 1)] (5, 2)",
        "[{'word': 'z'}]",
        "a bb ccc é eeeee",
    ]
    assert "'broken', from word_files:MISSING, is left out" in done.stderr
