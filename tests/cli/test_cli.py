"""The `feedline` command."""

import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from files import FORMATS, encoded, flat_colour, json_lines, shards, tar, write
from PIL import Image

import feedline as fl
from feedline.cli.main import main


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def folder(tmp_path):
    for index in range(9):
        write(
            tmp_path / f"in/{'cat' if index < 3 else 'dog'}/{index}.jpg",
            flat_colour(index * 20, "JPEG"),
        )
    return tmp_path / "in"


@pytest.mark.parametrize("name", FORMATS)
def test_every_command_takes_every_format(run, tmp_path, name):
    column = shards(tmp_path, name, [30, 20])
    status, out, _ = run("inspect", tmp_path)
    assert status == 0 and "rows     50" in out and f"\n  {column} " in out
    assert run("check", tmp_path)[:2] == (0, "all 50 records can be read\n")
    status, out, _ = run("bench", tmp_path, "--seconds", 0.02)
    assert status == 0 and "rows/s" in out and "reading and parsing" in out


def test_inspect_shows_classes_lengths_and_a_grid(run, folder, tmp_path):
    status, out, _ = run("inspect", folder, "--grid", tmp_path / "out.png", "--size", 10)
    assert status == 0 and re.search(r"cat  3  #{20}\n  dog  6  #{40}", out) and "for JPEG" in out
    with Image.open(tmp_path / "out.png") as grid:
        assert grid.size == (80, 40) and len(np.unique(grid)) == 9 and "leaves out" not in out
    path = write(tmp_path / "a.jsonl", json_lines({"t": [0] * n} for n in (1, 1, 3)))
    assert re.search(
        r"length of t, over 3 rows\n  1  2  #+\n  2  0\n  3  1  #+", run("inspect", path)[1]
    )
    assert "decoding images" in run("bench", folder, "--seconds", 0.02)[1]


def test_check_lists_every_bad_record(run, folder, tmp_path):
    write(folder / "cat/1.jpg", b"")
    write(folder / "dog/7.jpg", encoded(np.eye(99, dtype=np.uint8) * 255)[:-200])
    assert run("check", folder)[:2] == (
        1,
        f"{folder}/cat/1.jpg: the file is empty\n{folder}/dog/7.jpg: the JPEG is truncated\n"
        "2 of 9 records cannot be read\n",
    )
    path = write(tmp_path / "a.jsonl", '{"a": 1}\n{"a": \n{"a": null}\n{"a": 2}\n')
    status, out, _ = run("check", path)
    assert status == 1 and re.findall(r"line (\d)", out) == ["2", "3"]
    assert re.findall(r"line (\d)", run("check", path, "--fill", "a=0")[1]) == ["2"]
    path = write(tmp_path / "a.tar", tar([("a.png", b"no"), ("b.png", b"")]))
    assert "row 0 (a): it is no image" in run("check", path)[1]


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_check_lists_every_row_with_the_wrong_number_of_fields(run, tmp_path, suffix, delimiter):
    good = "1,x\n" * 6
    texts = [f'n,w\n{good}5\n5\n\n2,"y"\n"z",3,4\n', f"n,w\n{good}", "n,w\n" + good * 12000 + "7"]
    for number, text in enumerate(texts):
        write(tmp_path / f"{number}.{suffix}", text.replace(",", delimiter))
    status, out, _ = run("check", tmp_path)
    assert status == 1 and "\n4 records have the wrong number of fields" in out
    found = re.findall(r"line (\d+) of .*(\d)\..sv has (\d) fields", out)
    assert found == [("8", "0", "1"), ("9", "0", "1"), ("12", "0", "3"), ("72002", "2", "1")]


def test_errors_are_one_line(run, tmp_path):
    path = write(tmp_path / "a.csv", "a;b\n1,234;x\n")
    for arguments in (
        ["check", path],
        ["bench", tmp_path / "no"],
        ["inspect", path, "--decimal", ",", "--grid", "a.png"],
    ):
        status, out, error = run(*arguments)
        assert (status, out, error.count("\n")) == (2, "", 1) and error.startswith("feedline: ")
    done = subprocess.run([Path(sys.executable).with_name("feedline"), "look"], capture_output=True)
    assert done.returncode == 2 and done.stderr.count(b"\n") == 1


def test_rows_with_nulls_are_counted_and_advised_on_once(run, tmp_path):
    lines = [f"{'' if n % 10 == 3 else n},{'' if n == 5 else n},x\n" for n in range(50)]
    path = write(tmp_path / "a.csv", "age,No. of,label\n" + "".join(lines))
    advice = "Give it a value, as in fill={'age': 0}, or name only those that you use in columns="
    summary = f"  in 5, column 'age' is null. {advice}\n  in 1, "
    status, out, _ = run("inspect", path)
    assert status == 0 and "6 of 50 rows cannot be read" in out and summary in out
    assert "over 44 rows" in out and "cannot" not in run("inspect", path, "--fill", 0)[1]
    status, out, _ = run("check", path)
    assert status == 1 and summary in out and out.count("Give") == 2
    found = re.findall(r"row (\d+): column '.*' is null\n", out)
    assert found == ["3", "5", "13", "23", "33", "43"]
    lines = json_lines({"a": n % 2 or None} for n in range(3000))
    path = write(tmp_path / "b.jsonl", lines.replace("}", " " * 2000 + "}"))  # Not read in blocks.
    assert "768 of 1,536 sampled rows cannot be read\n" in run("inspect", path)[1]


def test_check_names_every_null_column_of_a_row(run, tmp_path):
    for name, text in ("a.csv", "id,a,b\n1,2,3\n2,,\n"), ("a.jsonl", '{"a":1,"b":1}\n{}\n'):
        status, out, _ = run("check", write(tmp_path / name, text))
        assert status == 1 and re.search("row 1.*: column 'a' [^;]*; column 'b'", out)
        assert "1 of 2 records" in out and "fill={'a': 0}" in out and "fill={'b': 0}" in out


def test_the_grid_is_made_of_the_readable_images(run, folder, tmp_path):
    write(folder / "dog/7.jpg", encoded(np.eye(99, dtype=np.uint8) * 255)[:-200])
    status, out, _ = run("inspect", folder, "--grid", tmp_path / "out.png", "--size", 10)
    assert status == 0 and "leaves out images" in out
    with Image.open(tmp_path / "out.png") as grid:
        assert len(np.unique(grid)) == 8


RECIPES = """
from feedline import vision as V

normalised = [V.Resize((10, 10)), V.Normalize([0.4, 0.5, 0.6], [0.1, 0.2, 0.3])]
views = {"large": [V.Resize((40, 40))], "small": [V.CenterCrop(4), V.RandomSolarize(0, p=1)]}
number = 3
"""


def test_the_grid_shows_a_recipe(run, tmp_path, monkeypatch):
    colour = [200, 100, 30]
    image = write(tmp_path / "a.png", encoded(np.full((12, 16, 3), colour, np.uint8), "PNG"))
    write(tmp_path / "grid_recipes.py", RECIPES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def grid(recipe):
        status, _, error = run(
            "inspect", image, "--grid", "o.png", "--size", 10, "--recipe", recipe
        )
        return error if status else np.asarray(Image.open(io.BytesIO(Path("o.png").read_bytes())))

    assert np.array_equal(grid("grid_recipes:normalised"), np.full((40, 80, 3), colour))
    pair = np.zeros((10, 20, 3))
    pair[:, :10], pair[:4, 10:14] = colour, 255 - np.array(colour)
    assert np.array_equal(grid(f"{tmp_path}/grid_recipes.py:views"), np.tile(pair, (4, 4, 1)))
    assert "has no 'other'" in grid("grid_recipes.py:other")
    assert "an operation must be" in grid("grid_recipes.py:number")
    assert "module:name" in grid("views")
    assert "Give --grid" in run("inspect", image, "--recipe", "grid_recipes:views")[2]


def test_check_does_not_warn_of_what_its_own_decoding_drops(run, tmp_path):
    pages = [Image.new("RGB", (8, 8), level) for level in (0, 99)]
    path = write(tmp_path / "a.tif", encoded(pages[0], "TIFF", save_all=True, append_images=pages))
    with pytest.warns(UserWarning, match="an image loses"):
        fl.vision.decode(fl.read(path))[0]
    assert run("check", path) == (0, "all 1 records can be read\n", "")
