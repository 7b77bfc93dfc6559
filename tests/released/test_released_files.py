"""Streamed files replay as in version 0.2, and the `.feedline-index` that it wrote is used.

A state records the sizes of its files, which depend on the libraries that wrote them. So the files
are a fixture too.
"""

import bz2
import io
import json
import lzma
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from files import FORMATS, json_lines, rows, shards, tar, write
from pipelines import at_its_start, is_as_released
from replay import FIXTURES, assert_replays, record_legs, recorded

import feedline as fl
from feedline.cli.main import main
from feedline.io.file import File

ARCHIVE = FIXTURES / "files.tar.xz"
SIZES = [31, 2, 17, 22]
INDEXED = ["a.tar", "a.csv", "a.parquet", "a.jsonl", "a.jsonl.gz", "a.txt"]
COMPRESSED = ["bz2", "xz", "zst", "lz4"]
LONG = ["a.txt", "a.txt.gz", "a.jsonl", "a.jsonl.gz", "a.tar", "a.tar.gz", "a.csv", "a.parquet"]
GROWING = ["a.jsonl", "a.tar", "a.parquet"]


def write_archive():
    import lz4.frame
    from backports import zstd

    with tempfile.TemporaryDirectory() as folder, tarfile.open(ARCHIVE, "x:xz") as archive:
        root = Path(folder)
        for name in FORMATS:
            shards(root / name, name, SIZES)
        for name in INDEXED:
            shards(root / f"indexed {name}", name, SIZES)
            main(["index", str(root / f"indexed {name}")])
        for name in LONG:
            shards(root / f"long {name}", name, [2300, 1100])
        for name in GROWING:
            for leg in range(3):
                shards(root / f"growing {name} {leg}", name, [9, 14, 5, 11, 8][: 3 + leg])
        shards(root / "many", "a.jsonl", [20] * 12)
        with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as members:
            for part in range(3):
                records = [{"id": 100 * part + n} for n in range(25)]
                lines = json_lines(records).encode()
                members.writestr(f"{part}.jsonl", lines)
                write(root / f"json/{part}.json", json.dumps(records))
                write(root / f"partitions/day={part}/a.jsonl", lines)
                for suffix, codec in zip(COMPRESSED, [bz2, lzma, zstd, lz4.frame]):
                    write(root / f"{suffix}/{part}.jsonl.{suffix}", codec.compress(lines))
        write(root / "zip/a.zip", zipped.getvalue())
        wide = [(str(n), f"{n} {'x' * 3000}") for n in range(900)]
        write(root / "wide text/a.txt", "".join(f"{text}\n" for _, text in wide))
        write(root / "wide json/a.jsonl.gz", json_lines({"text": text} for _, text in wide))
        write(root / "wide tar/a.tar", tar((f"{key}.txt", text.encode()) for key, text in wide))
        archive.add(root, ".")


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


WAYS = {
    "in order": ({}, {}),
    "shuffled": ({"window": 10}, {"shuffle": True}),
    "default window": ({}, {"shuffle": True}),
    "rank 1 of 2": ({"window": 10}, {"shuffle": True, "shard": (1, 2)}),
    "own files": ({"window": 10, "epoch_size": 50}, {"shuffle": True, "shard": (1, 2)}),
}
LARGE = [*(f"long {name}" for name in LONG), "wide text", "wide json", "wide tar"]
SMALL = [*FORMATS, *COMPRESSED, "json", "zip", "partitions"]
CASES = [
    *(f"{folder}, {way}" for folder in SMALL for way in ("in order", "shuffled")),
    *(f"{folder}, {way}" for folder in LARGE for way in ("in order", "default window")),
    *(f"many, {way}" for way in WAYS),
    *(f"growing {name}, {way}" for name in GROWING for way in ("in order", "shuffled")),
    "growing a.jsonl, rank 1 of 2",
]


def maker(name, root):
    folder, way = name.split(", ")
    reading, loading = WAYS[way]
    size = {"long": 250, "wide": 100, "many": 16}.get(folder.split()[0], 6)

    def make(leg):
        path = root / (f"{folder} {leg}" if "growing" in folder else folder)
        data = fl.read(path / "a.zip" if folder == "zip" else path, stream=True, **reading)
        return fl.Loader(data, size, **loading, seed=3, with_info=True, workers=0)

    return make


def record(name, folder):
    if not ARCHIVE.exists():
        write_archive()
    legs = 3 if "growing" in name else 1
    return record_legs(maker(name, unpack(folder)), legs, 17, (13, 7, 1))


@pytest.mark.parametrize("name", CASES)
def test_streamed_files_replay(name, root):
    case, make = recorded("files")[name], maker(name, root)
    state, *_ = case[0]["states"].values()
    assert_replays(make, case, None if is_as_released(make(0), False) else at_its_start(state))


@pytest.mark.parametrize("name", INDEXED)
def test_a_stored_index_of_format_1_spares_the_scan(name, root, monkeypatch):
    expected = rows(fl.read(root / name))
    monkeypatch.setattr(File, "scanning", lambda file, ahead: pytest.fail(f"{file} was scanned"))
    assert rows(fl.read(root / f"indexed {name}")) == expected
