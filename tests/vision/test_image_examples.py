"""The examples of segmentation and of the operations run as a reader would run them."""

import re
import subprocess
import sys

import numpy as np
from files import encoded, write
from pictures import gap
from PIL import Image
from support import ROOT


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_segmentation_example_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng, colours = np.random.default_rng(0), np.array([[200, 40, 40], [40, 200, 40], [90, 90, 250]])
    for number in range(60):
        ids = rng.integers(0, 3, (3, 4), np.uint8).repeat(20, 0).repeat(20, 1)
        write(tmp_path / f"images/{number}.jpg", encoded(colours[ids].astype(np.uint8)))
        write(tmp_path / f"masks/{number}.png", encoded(ids, "PNG"))
    said = run(
        "segmentation.py",
        tmp_path / "images",
        tmp_path / "masks",
        "--classes=3",
        "--size=32",
        "--epochs=8",
    )
    assert float(re.findall(r"([\d.]+)%", said)[-1]) > 90


def test_the_picture_of_the_operations_is_current(tmp_path):
    run("draw_operations.py", tmp_path / "drawn.png")
    drawn, shown = (Image.open(p) for p in (tmp_path / "drawn.png", ROOT / "docs/operations.png"))
    assert gap(np.asarray(drawn), shown).mean() < 1  # Fonts are drawn a little differently.
