"""`cache(path)`."""

import collections
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from files import json_lines, write
from support import assert_same, eventually, run_script

import feedline as fl

Pair = collections.namedtuple("Pair", ["a", "b"])


def varied(i):
    return {
        "tokens": list(range(i % 5 * (i > 256))),
        "text": "é" * (i % 3),
        "pixels": np.full((1 + i % 2, 1 + i // 300, 3), i, np.uint16),
        "tensor": torch.full((2,), i),
        "nested": (i, {"half": np.float16(i), 3: b"x"}),
        "odd": [None, ["a"], 2**70][i % 3] if i > 400 else i,
    }


@pytest.mark.parametrize("as_stream", [False, True])
def test_samples_come_back_as_they_were_and_are_made_once(tmp_path, as_stream):
    calls = []

    def make():
        data = fl.stream(lambda: range(600)) if as_stream else fl.source(range(600))
        return data.map(lambda i: calls.append(i) or varied(i)).cache(tmp_path / "new/a.cache", 1)

    for expected_calls in (600, 0):
        calls.clear()
        assert_same(list(make()), list(map(varied, range(600))))
        assert len(calls) == expected_calls
    assert os.listdir(tmp_path / "new") == ["a.cache"]


def test_workers_map_the_file_and_states_pass_to_and_from_it(tmp_path):
    plain = fl.arrays(np.arange(2000)).map(lambda i: Pair(np.arange(i % 4), i))
    path, options = tmp_path / "a", {"shuffle": True, "collate": fl.Collate(pad_value=0)}
    maps = plain.cache(path).map(
        lambda pair: (*pair, str(path) in Path("/proc/self/maps").read_text())
    )
    with fl.Loader(maps, 4, workers=1, **options) as loader:
        assert loader.peek()[2].all()
    loader, cached = (fl.Loader(data, 4, **options) for data in (plain, plain.cache(path)))
    list(loader.steps(3))
    cached.load_state_dict(loader.state_dict())
    assert_same(cached.peek()._asdict(), loader.peek()._asdict())


def test_a_cache_that_no_longer_matches_is_refused(tmp_path):
    records, path = [{"text": f"line {i}"} for i in range(500)], tmp_path / "a.cache"

    def make(encode=str.encode):
        return fl.read(tmp_path / "a.jsonl").map(lambda row: list(encode(row["text"]))).cache(path)

    write(tmp_path / "a.jsonl", json_lines(records))
    whole = make() and path.read_bytes()
    write(tmp_path / "a.jsonl", json_lines(records))
    assert len(make()) == 500
    with pytest.raises(ValueError, match="row 0 now comes out otherwise.*key=.*delete it"):
        make(lambda text: text.upper().encode())
    records[7]["text"] = "LINE 7"
    write(tmp_path / "a.jsonl", json_lines(records))
    with pytest.raises(ValueError, match="the data has changed"):
        make()
    write(tmp_path / "a.jsonl", json_lines(records[1:]))
    with pytest.raises(ValueError, match="it was made from"):
        make()
    assert path.read_bytes() == whole


@pytest.mark.parametrize("wrap", [np.array, list, lambda v: fl.Ragged(np.array(v), range(501))])
def test_a_change_to_data_in_memory_is_noticed(tmp_path, wrap):
    values = list(range(500))
    fl.source(wrap(values)).cache(tmp_path / "a")
    values[7] = 0
    with pytest.raises(ValueError, match="the data has changed"):
        fl.source(wrap(values)).cache(tmp_path / "a")


def test_a_stream_with_other_parts_is_refused(tmp_path):
    fl.stream(lambda part: [part] * 20, ["en", "de"]).cache(tmp_path / "a")
    with pytest.raises(ValueError, match="the data has changed"):
        fl.stream(lambda part: [part] * 20, ["en", "fr"]).cache(tmp_path / "a")


def test_a_batched_map_that_looks_at_its_neighbours_passes_the_check(tmp_path):
    data = fl.arrays(np.arange(600)).map(lambda x: x - x.max(), batched=True)
    assert list(data.cache(tmp_path / "a")) == list(data.cache(tmp_path / "a"))


def test_other_files_are_neither_used_nor_overwritten(tmp_path):
    data = fl.arrays(np.arange(9))
    whole = data.cache(tmp_path / "a") and (tmp_path / "a").read_bytes()
    for content in (b"", b"my notes", whole[:-1]):
        with pytest.raises(ValueError, match="no usable cache"):
            data.cache(write(tmp_path / "b", content))
        assert (tmp_path / "b").read_bytes() == content
    with pytest.raises(IsADirectoryError, match="Name a file"):
        data.cache(tmp_path)
    with pytest.raises(TypeError, match="cannot hold a range"):
        data.map(range).cache(tmp_path / "c")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


BUILD = """
    import pathlib, sys, time, feedline as fl

    def slow(i):
        if i == 300:
            with open("started", "a") as log:
                log.write("x")
            time.sleep(float(sys.argv[1]))
        return [i] * 100

    print(fl.source(range(1000)).map(slow).cache("out/a.cache", "v1")[999][0])
"""


def test_a_killed_build_leaves_nothing_in_use_and_concurrent_ones_build_once(tmp_path):
    def start(seconds):
        command = [sys.executable, "-c", textwrap.dedent(BUILD), str(seconds)]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    with start(100) as first:
        eventually((tmp_path / "started").exists)
        others = [start(0) for _ in range(3)]
        first.kill()
    assert [other.communicate()[0] for other in others] == ["999\n"] * 3
    assert (tmp_path / "started").read_text() == "xx" and os.listdir(tmp_path / "out") == [
        "a.cache"
    ]


def test_a_full_disk_is_a_clear_error_and_leaves_no_half_file(tmp_path, cache_folder):
    write(tmp_path / "a.txt", "line\n" * 10_000)
    program = """
        import resource, feedline as fl
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))
        for make in lambda: fl.read("a.txt"), lambda: fl.source(range(9000)).cache("out/a"):
            try:
                make()
            except OSError as error:
                print(error.strerror)
    """
    index, cache = run_script(tmp_path, program).stdout.splitlines()
    assert "no room for the index" in index and "no room for the cache" in cache
    assert not os.listdir(tmp_path / "out") and not os.listdir(cache_folder / "index-1")


def test_building_takes_little_memory(tmp_path):
    program = """
        import tracemalloc, numpy as np, feedline as fl
        tracemalloc.start()
        fl.source(range(10_000)).map(lambda i: np.ones(1000 + i % 9)).cache("a")
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_script(tmp_path, program).stdout) < os.path.getsize(tmp_path / "a") / 4


def test_a_rank_that_may_not_replace_a_quicker_ones_file_uses_it(tmp_path, monkeypatch):
    def replace(partial, path):
        Path(path).write_bytes(Path(partial).read_bytes())
        raise PermissionError("as on Windows")

    monkeypatch.setattr(os, "replace", replace)
    assert list(fl.arrays([4, 5]).cache(tmp_path / "a.cache")) == [4, 5]


@pytest.mark.parametrize("part", [str, lambda path: (path, "train"), lambda path: {"at": path}])
@pytest.mark.parametrize(
    "build",
    [
        lambda data: data,
        lambda data: data.pack(4),
        lambda data: fl.concat(data, data),
        lambda data: fl.zip(data, data).select(slice(5500)),
    ],
)
def test_the_cache_of_a_stream_whose_file_grew_is_refused(tmp_path, part, build):
    path = tmp_path / "ids.txt"
    data = build(
        fl.stream(lambda _: ([int(n)] * 4 for n in path.read_text().split()), [part(path)])
    )
    path.write_text("1\n" * 5000)
    assert len(data.cache(tmp_path / "cache")) == len(data.cache(tmp_path / "cache"))
    path.write_text("1\n" * 6000)
    with pytest.raises(ValueError, match="[Dd]elete"):
        data.cache(tmp_path / "cache")
