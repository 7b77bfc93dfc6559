"""`fl.read(stream=True)`."""

import json
import os

import numpy as np
import pytest
from files import FORMATS, json_lines, numbers_in, parquet, rows, shards, tar, write
from support import assert_same, on_each_executor, through_json

import feedline as fl

SEQUENTIAL = ["a.tar", "a.tar.gz", "a.jsonl", "a.jsonl.gz", "a.txt", "a.txt.gz"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_stream_gives_the_samples_of_the_indexed_files(tmp_path, name):
    shards(tmp_path, name, [20, 1, 9])
    stream = fl.read(tmp_path, stream=True)
    assert isinstance(stream, fl.Stream)
    assert_same(list(stream), list(fl.read(tmp_path)))


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_nothing_is_indexed_and_later_files_are_not_needed_yet(tmp_path, cache_folder, name):
    column = shards(tmp_path, name, [300] * 9)
    stream = fl.read(tmp_path, stream=True)
    os.remove(tmp_path / f"08{name}")
    with fl.Loader(stream, 10) as loader:
        assert numbers_in(loader.steps(3), column) == list(range(30))
    assert not (cache_folder / "index-1").exists()


@on_each_executor
def test_a_shuffle_mixes_eight_files_and_gives_each_row_once(tmp_path, how):
    shards(tmp_path, "a.tar", [100] * 20)
    with fl.Loader(fl.read(tmp_path, stream=True), 64, shuffle=True, **how) as loader:
        first, second = numbers_in(loader, "cls"), numbers_in(loader, "cls")
    assert first != second and sorted(first) == sorted(second) == list(range(2000))
    assert len({row // 100 for row in first[:128]}) == 8


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", [*SEQUENTIAL, "a.parquet", "a.csv"])
def test_it_resumes_exactly(tmp_path, name, shuffle):
    column = shards(tmp_path, name, [600, 3, 280])

    def loader():
        return fl.Loader(fl.read(tmp_path, stream=True, window=200), 50, shuffle=shuffle)

    whole, batches, states = loader(), [], []
    for batch in whole.steps(24):
        batches.append(batch), states.append(through_json(whole.state_dict()))
    for step in 0, 2, 6, 11, 12, 17, 19:
        with loader() as resumed:
            resumed.load_state_dict(states[step])
            assert numbers_in(resumed.steps(4), column) == numbers_in(
                batches[step + 1 :][:4], column
            )


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_it_resumes_far_into_a_long_text_and_still_knows_the_line(tmp_path, name):
    lines = b"".join(b"%d %s\r\n\n" % (n, b"x" * 300) for n in range(9000))
    path = write(tmp_path / name, b"\xef\xbb\xbf" + lines + b"\xff")
    first, second = (fl.Loader(fl.read(path, stream=True), 1000) for _ in range(2))
    list(first.steps(8))
    second.load_state_dict(through_json(first.state_dict()))
    assert next(second.steps(1))["text"] == [f"{n} {'x' * 300}" for n in range(8000, 9000)]
    with pytest.raises(ValueError, match="line 18001: the line is not UTF-8.*encoding="):
        list(second)


def test_with_an_epoch_size_each_rank_reads_only_its_own_files(tmp_path):
    shards(tmp_path, "a.jsonl", [10] * 4)
    streams = [fl.read(tmp_path, stream=True, epoch_size=40) for _ in range(2)]
    seen = numbers_in(fl.Loader(streams[0], 5, shuffle=True, shard=(0, 2)), "id")
    for others in "00a.jsonl", "02a.jsonl":
        os.remove(tmp_path / others)
    seen += numbers_in(fl.Loader(streams[1], 5, shuffle=True, shard=(1, 2)), "id")
    assert sorted(seen) == list(range(40))


def test_without_one_ranks_stay_level(tmp_path):
    shards(tmp_path, "a.jsonl", [30, 2, 8])
    data = fl.read(tmp_path, stream=True)
    ranks = [list(fl.Loader(data, 5, shuffle=True, shard=(rank, 2))) for rank in range(2)]
    assert list(map(len, ranks)) == [4, 4]
    assert sorted(numbers_in(ranks[0] + ranks[1], "id")) == list(range(40))


def test_a_state_of_other_files_is_refused(tmp_path):
    shards(tmp_path, "a.txt", [5, 5])
    state = fl.Loader(fl.read(tmp_path, stream=True), 2).state_dict()
    shards(tmp_path, "a.txt", [5, 6])
    with pytest.raises(ValueError, match="another loader"):
        fl.Loader(fl.read(tmp_path, stream=True), 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", '{"cls": 0}\n{"cls": \n{"cls": 2}\n', "a.jsonl, line 2"),
        ("a.jsonl", '{"cls": 0}\n{"cls": null}\n{"cls": 2}\n', "line 2.*'cls' is null.*fill="),
        ("a.tar", tar([("a.cls", b"0"), ("b.cls", b"?"), ("c.cls", b"2")]), "sample b.*'cls'"),
        ("a.csv", "cls,b\n0,1\n,1\n2,1\n", "a.csv, row 1"),
    ],
    ids=range(4),
)
def test_a_bad_record_is_an_error_at_its_step_and_can_be_skipped(tmp_path, name, content, problem):
    data = fl.read(write(tmp_path / name, content), columns=["cls"], stream=True)
    batches = iter(fl.Loader(data, 1))
    assert next(batches)["cls"].tolist() == [0]
    with pytest.raises(ValueError, match=problem):
        next(batches)
    ((batch, info),) = fl.Loader(data, 3, on_error=fl.Skip(1), with_info=True)
    assert batch["cls"][info.valid].tolist() == [0, 2]


def test_a_truncated_shard_is_an_error(tmp_path):
    path = write(tmp_path / "a.tar", tar([(f"{n}.bin", bytes(2000)) for n in range(9)])[:9000])
    with pytest.raises(ValueError, match="truncated"):
        list(fl.Loader(fl.read(path, stream=True), 2))


def test_columns_and_fill_apply(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([{"a": [1, 2.5], "b": 1}, {"c": 2, "a": []}]))
    data = fl.read(path, columns=["a", "c"], fill={"c": 7}, stream=True)
    assert rows(data) == [{"a": [1, 2.5], "c": 7}, {"a": [], "c": 2}]


def test_documents_are_mapped_packed_and_mixed(tmp_path):
    shards(tmp_path, "a.jsonl.gz", [6, 6])
    data = fl.read(tmp_path, stream=True).map(lambda row: row["tokens"] + 1).pack(8)
    with fl.Loader(fl.mix({"a": data}), 3, workers=1) as loader:
        assert loader.peek()["tokens"].ravel().tolist() == np.arange(1, 13).repeat(2).tolist()


def test_an_epoch_size_needs_a_stream(tmp_path):
    with pytest.raises(ValueError, match="epoch_size.*stream=True"):
        fl.read(write(tmp_path / "a.txt", "a\n"), epoch_size=4)


@pytest.mark.parametrize("name", ["a.jsonl", "a.tar", "a.parquet"])
def test_a_file_that_changes_before_its_turn_is_an_error(tmp_path, name):
    shards(tmp_path, name, [3, 3])
    data = fl.read(tmp_path, stream=True)
    write(tmp_path / f"01{name}", FORMATS[name][1]([7, 8, 9]))
    os.utime(tmp_path / f"01{name}", (1, 1))
    with pytest.raises(RuntimeError, match="has changed"):
        list(data)


@pytest.mark.parametrize("pattern", ["", "*/*"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"x": 1}'), ("a.csv", "x\n1\n"), ("a.parquet", parquet({"x": [1]}))],
    ids=range(3),
)
def test_all_files_settle_the_partition_columns(tmp_path, name, content, pattern):
    for month in "09", "10":
        write(tmp_path / f"month={month}" / name, content)
    data = fl.read(tmp_path / pattern, stream=True)
    assert rows(data) == [{"x": 1, "month": "09"}, {"x": 1, "month": "10"}]


def test_one_fill_for_all_columns_invents_none(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"x": null}')
    assert rows(fl.read(path, fill=0, stream=True)) == [{"x": 0}]
    with pytest.raises(ValueError, match="column 'y' has no value"):
        list(fl.read(path, columns=["y"], fill=0, stream=True))


def test_the_column_image_takes_any_kind_of_picture(tmp_path):
    path = write(tmp_path / "a.tar", tar([("a.jpg", b"1"), ("b.png", b"2")]))
    assert rows(fl.read(path, columns=["image"], stream=True)) == [{"image": b"1"}, {"image": b"2"}]


def test_a_json_array_streams_and_no_integer_is_rounded(tmp_path):
    records = [{"x": [2**53 + 1, 0.5]}, {"x": [1, 2]}]
    array = write(tmp_path / "a.json", json.dumps(records, indent=1))
    for path in array, write(tmp_path / "a.jsonl", json_lines(records)):
        assert rows(fl.read(path, stream=True)) == records


def test_a_model_beside_the_data_is_left_out(tmp_path):
    write(tmp_path / "model.h5", b"weights"), write(tmp_path / "a.txt", "a")
    assert rows(fl.read(tmp_path)) == [{"text": "a"}]
