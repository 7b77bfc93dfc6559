"""Which lists of files count as an earlier one with files appended."""

import json
import zlib
from pathlib import Path

import pytest

from feedline.plan.file_list import FileList


def files(names):
    names = names.split() if isinstance(names, str) else names
    return FileList(names, [100] * len(names))


def leading(before, now):
    return files(now).leading(json.loads(json.dumps(files(before).identity())))


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("/d/0.npy /d/1.npy", "/d/0.npy /d/1.npy"),
        ("/d/0.npy /d/1.npy", "/moved/e/0.npy /moved/e/1.npy /moved/e/2.npy"),
        ("/d/8/x /d/9/x", "e/8/x e/9/x e/90/x"),
        ("/d/8/x", "/d/8/x /d/9/x"),
        ("/d/2024/12/0 /d/2024/12/1", "/e/2024/12/0 /e/2024/12/1 /e/2025/01/0"),
        ("/d/0 /d/1", "/d/0 /d/1 /d/more/0"),
        ("/d/0 /d/1", "/d/0 /d/1 s3://bucket/d/0"),
        ("/d/0 /d/1", "s3://bucket/0 s3://bucket/1 s3://bucket/2"),
        ("https://u:old@h/a/x?sig=1/2", "https://u:new@h/a/x?sig=3/4 https://u:new@h/b/x?sig=5"),
        ([(Path("/d/a/x"), "cat")], [("/e/a/x", "cat"), ("/e/b/x", "cat")]),
        ([3, 4], [3, 4, 5]),
    ],
)
def test_appended_files_are_found_wherever_the_data_lies(before, now):
    assert leading(before, now) == len(files(before).names)


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("/d/8/x /d/9/x", "/d/10/x /d/8/x /d/9/x"),
        ("/d/8/x /d/9/x", "/d/8/x /d/85/x /d/9/x"),
        ("/d/9/x", "/d/10/x /d/9/x"),
        ("/d/b/0 /d/b/1", "/d/a/0 /d/a/1 /d/b/0 /d/b/1"),
        ("/d/b/in/0 /d/b/in/1", "/d/a/in/0 /d/a/in/1 /d/b/in/0 /d/b/in/1"),
        ("/d/0 /d/1", "/d/0"),
        ("https://h/get?id=2", "https://h/get?id=1 https://h/get?id=2"),
        ([3, 4], [2, 3, 4]),
    ],
)
def test_a_file_among_the_earlier_ones_is_not_taken_for_appended(before, now):
    assert leading(before, now) == 0


def test_a_file_of_another_size_is_another_file():
    assert FileList(["a", "b"], [2, 1]).leading(FileList(["a"], [1]).identity()) == 0


def test_a_released_checksum_serves_only_where_names_alone_tell_the_files_apart():
    saved = [2, zlib.crc32(repr([("x", 100), ("y", 100)]).encode())]
    assert files("/d/x /d/y /d/z").leading(saved) == 2
    assert files("/d/w /d/x /d/y").leading(saved) == 0
    assert files("/a/x /a/y /b/x /b/y").leading(saved) == 0
