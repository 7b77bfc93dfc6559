"""Parquet and Arrow: types, nulls and schemas."""

import csv
import datetime
import decimal
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import arrow, json_lines, parquet, plain, rows, write
from support import ROOT

import feedline as fl
import feedline.io.pages

WRITERS = {
    "a.parquet": lambda table: parquet(table, 2),
    "a.arrow": lambda table: arrow(pa.table(table), pa.ipc.new_stream, 2),
    "a.feather": lambda table: arrow(pa.table(table), pa.ipc.new_file, 2, compression="zstd"),
}


@pytest.fixture(params=WRITERS)
def read(request, tmp_path):
    return lambda table, **options: fl.read(
        write(tmp_path / request.param, WRITERS[request.param](table)), **options
    )


def test_every_type_comes_back(read):
    table = pa.table(
        {
            "small": pa.array([1, -2, 3], pa.int8()),
            "large": pa.array([2**64 - 1, 0, 1], pa.uint64()),
            "half": np.array([1, 2, 0.5], np.float16),
            "flag": [True, False, True],
            "text": ["é", "", "ccc"],
            "wide": pa.array(["a", "b", "c"], pa.large_string()),
            "category": pa.array(["x", "y", "x"]).dictionary_encode(),
            "bytes": [b"\0", b"", b"\xff"],
            "when": [datetime.datetime(2024, 1, day) for day in (1, 2, 3)],
            "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
            "exact": [decimal.Decimal("1." + "1" * 20)] * 3,
            "tokens": pa.array([[1], [], [2, 3]], pa.list_(pa.int16())),
            "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "boxes": pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int32()))),
            "words": [["a"], [], ["b", "c"]],
            "meta": [{"n": n, "inner": {"s": str(n)}} for n in range(3)],
            "pairs": pa.array([[("a", 1)], [], []], pa.map_(pa.string(), pa.int64())),
        }
    )
    data = read(table)
    assert rows(data) == table.to_pylist()
    options = fl.Collate(pad_value=0, fields={"pairs": fl.Field(stack=False)})
    batch = fl.Loader(data, 3, collate=options).peek()
    dtypes = {
        name: batch[name].dtype.name for name in ("small", "half", "tokens", "vector", "boxes")
    }
    assert list(dtypes.values()) == ["int8", "float16", "int16", "float32", "int32"]
    assert batch["tokens"].tolist() == [[1, 0], [0, 0], [2, 3]] and batch["boxes"].shape == (
        3,
        2,
        2,
    )
    assert batch["meta"]["inner"]["s"] == ["0", "1", "2"] and batch["words"][2] == ["b", "c"]
    assert list(read(table, columns=["text", "flag"])[0]) == ["text", "flag"]


def test_empty_lists_keep_their_column_type(read):
    data = read({"n": pa.array([[[1]], []], pa.list_(pa.list_(pa.int8()))), "s": [["a"], []]})
    _, batch = fl.Loader(data, 1)
    assert batch["n"].dtype == np.int8 and batch["s"] == [[]]


def test_tensors_keep_their_shape(read):
    values = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    data = read({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    assert (fl.Loader(data, 3).peek()["t"] == values).all()


@pytest.mark.parametrize(
    ("values", "fill", "filled"),
    [
        ([2**60 + 1, 1, 2, None], -1, -1),
        ([0.5, 1, 2, None], 7, 7),
        ([True, True, True, None], False, False),
        (["a", "b", "c", None], {"v": "?"}, "?"),
        (pa.array(["a", "b", "a", None]).dictionary_encode(), 0, ""),
        ([decimal.Decimal(10**20)] * 3 + [None], 5, 5),
        ([[1], [2], [3], None], 0, []),
        ([[1], [], [3], [4, None]], 9, [4, 9]),
        ([{"a": 1}, {"a": 1}, {"a": 1}, None], {"v.a": 5}, {"a": 5}),
        ([[{"a": "x"}], [], [], [{"a": None}]], {"v": None}, [{"a": None}]),
    ],
)
def test_nulls(read, values, fill, filled):
    sound = pa.array(values).to_pylist()[:3]
    batches = iter(fl.Loader(read({"v": values}), 1, collate=lambda rows: plain(rows[0]["v"])))
    assert [next(batches) for _ in sound] == sound
    with pytest.raises(ValueError, match=r"a\.\w+, row 3: column 'v(.a)?' is null.*fill="):
        next(batches)
    assert [row["v"] for row in rows(read({"v": values}, fill=fill))] == [*sound, filled]


def test_a_fill_never_changes_the_dtype(read):
    table = {"n": pa.array([1, None], pa.uint8())}
    assert read(table, fill=255.0)[1]["n"].dtype == np.uint8
    for fill in (float("nan"), -1, 0.5, "x"):
        with pytest.raises(ValueError, match="does not fit uint8"):
            read(table, fill=fill)[1]
    with pytest.raises(ValueError, match=r"Give one that does.*fill=\{'n': None\}"):
        read(table, fill=0.5)[1]


@pytest.mark.parametrize("name", WRITERS)
def test_schemas(tmp_path, name):
    write(tmp_path / f"0{name}", WRITERS[name]({"a": [1] * 99, "s": ["x"] * 99}))
    write(
        tmp_path / f"1{name}", WRITERS[name]({"s": pa.array(["y"], pa.large_string()), "a": [None]})
    )
    write(tmp_path / f"2{name}", WRITERS[name](pa.table({"a": [1], "s": ["x"]}).slice(0, 0)))
    write(
        tmp_path / f"3{name}",
        WRITERS[name]({"a": [3] * 99, "s": pa.array(["z"] * 99).dictionary_encode()}),
    )
    assert rows(fl.read(tmp_path, fill=0))[98:101] == [
        {"a": 1, "s": "x"},
        {"a": 0, "s": "y"},
        {"a": 3, "s": "z"},
    ]
    write(tmp_path / f"4{name}", WRITERS[name]({"a": ["1"], "s": ["x"]}))
    with pytest.raises(ValueError, match=f"0{name} and .*4{name}.*'a' is int64 in one and string"):
        fl.read(tmp_path)
    assert len(fl.read(tmp_path, columns=["s"])) == 200


def test_partition_folders_are_columns(tmp_path):
    table = pa.table({"x": [1, 2], "year": [2023, 2024], "zip": ["01", "a b"]})
    pq.write_to_dataset(table, tmp_path, ["year", "zip"])
    assert rows(fl.read(tmp_path)) == rows(fl.read(tmp_path / "**/*.parquet")) == table.to_pylist()
    assert rows(fl.read(tmp_path, columns=["year"])) == [{"year": 2023}, {"year": 2024}]


@pytest.mark.parametrize("name", [*WRITERS, "a.jsonl"])
def test_partition_columns_come_however_the_files_are_named(tmp_path, name):
    root = tmp_path / "run=7"
    make = WRITERS.get(name, lambda table: json_lines([{"x": table["x"][0]}]))
    files = [write(root / f"label={n}" / name, make({"x": [10 + n]})) for n in range(2)]
    for path in root, files, root.rglob(name), f"{root}/label={{0..1}}":
        assert rows(fl.read(path)) == [{"x": 10, "label": 0}, {"x": 11, "label": 1}]
    assert [row["label"] for row in fl.read(root / "*" / name)] == [0, 1]
    assert rows(fl.read(files[1])) == [{"x": 11}]
    assert rows(fl.read(files[1], columns=["label", "run"])) == [{"label": 1, "run": 7}]
    write(root / name, make({"x": [5]}))
    with pytest.warns(UserWarning, match="only some files .* label="):
        assert list(fl.read(root)[0]) == ["x"]


@pytest.mark.parametrize("name", WRITERS)
def test_shards_may_differ_slightly(tmp_path, name):
    one = {
        "n": [1, 2],
        "small": pa.array([-1, 2], pa.int8()),
        "when": pa.array([1, 2], pa.timestamp("ms")),
        "chat": [[{"role": "u"}], None],
    }
    other = {
        "n": [0.5],
        "small": pa.array([200], pa.uint8()),
        "when": pa.array([3], pa.timestamp("us")),
        "chat": [[{"extra": "x", "role": "a"}]],
        "__index_level_0__": [8],
    }
    write(tmp_path / f"0{name}", WRITERS[name](one))
    write(tmp_path / f"1{name}", WRITERS[name](other))
    batch = fl.Loader(fl.read(tmp_path, fill={"chat": "-"}), 3).peek()
    assert list(batch) == list(one) and batch["n"].tolist() == [1, 2, 0.5]
    assert batch["small"].tolist() == [-1, 2, 200] and batch["small"].dtype == np.int16
    assert batch["when"].astype(np.int64).tolist() == [1000, 2000, 3]
    assert batch["chat"] == [[{"role": "u", "extra": "-"}], [], [{"role": "a", "extra": "x"}]]

    write(tmp_path / f"2{name}", WRITERS[name]({"n": [2**53 + 1], "new": [4]}))
    with pytest.raises(ValueError, match="only one has the column 'new'.*fill="):
        fl.read(tmp_path, columns=["new"])
    assert [row["new"] for row in fl.read(tmp_path, columns=["new"], fill=0)] == [0, 0, 0, 4]
    with pytest.raises(ValueError, match=f"2{name}, row 0: column 'n' is double because of other"):
        fl.read(tmp_path, columns=["n"])[3]


def test_int96_times_never_wrap(tmp_path):
    def store(name, when):
        table = {"t": [when], "inner": [{"at": [when]}]}
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        write(tmp_path / name, parquet(table, **options))

    times = [datetime.datetime(2024, 1, 1, 0, 0, 0, 5), datetime.datetime(9999, 12, 31)]
    store("0.parquet", times[0])
    assert fl.read(tmp_path)[0]["t"].dtype == "M8[ns]"
    store("1.parquet", times[1])
    assert [row["t"] for row in rows(fl.read(tmp_path))] == times
    assert rows(fl.read(tmp_path, columns=["inner"]))[1] == {"inner": {"at": times[1:]}}


def test_the_arrow_files_of_polars(tmp_path):
    import polars as pl

    frame = pl.DataFrame(
        {
            "x": [1, 2],
            "s": ["a", "longer than twelve bytes"],
            "words": [["a"], ["b", "c"]],
            "c": pl.Series(["p", "q"], dtype=pl.Categorical),
            "e": pl.Series(["v", "u"], dtype=pl.Enum(["u", "v"])),
        }
    )
    frame.write_ipc(tmp_path / "0.arrow", compression="zstd")
    frame.lazy().sink_ipc(tmp_path / "1.arrow")
    frame.write_ipc_stream(tmp_path / "2.arrow")
    assert rows(fl.read(tmp_path)) == frame.to_dicts() * 3
    assert rows(fl.read(tmp_path / "1.arrow", columns=["s"])) == frame.select("s").to_dicts()
    assert rows(fl.read(tmp_path / "1.arrow", fill={"s": None})) == frame.to_dicts()


def test_a_block_behind_a_url_is_fetched_at_once_and_only_its_chosen_columns(monkeypatch):
    values = np.random.default_rng(0).random((6, 2**19))
    content = parquet({f"c{n}": values[n] for n in range(6)}, 2**19, use_dictionary=False)
    fsspec.filesystem("memory").pipe(url := f"memory://{uuid.uuid4().hex}.parquet", content)
    data = fl.read(url, columns=["c1", "c4"])
    fetch, calls = feedline.io.pages.read_many, []

    def counted(ranges):
        calls.append(sum(stop - start for _, start, stop in ranges))
        return fetch(ranges)

    monkeypatch.setattr(feedline.io.pages, "read_many", counted)
    assert data[7] == {"c1": values[1, 7], "c4": values[4, 7]}
    assert [size // 2**20 for size in calls if size >= 2**20] == [8]


def test_twenty_thousand_columns(tmp_path, monkeypatch):
    names = [f"c{n}" for n in range(20_000)]
    path = write(tmp_path / "a.parquet", parquet(pa.table([pa.array([7])] * len(names), names)))
    assert fl.read(path)[0] == dict.fromkeys(names, 7)
    monkeypatch.setattr("feedline.io.limits.MOST_COLUMNS", 100)
    with pytest.raises(ValueError, match="has 20,000 columns, and the limit is 100"):
        fl.read(path)
    assert fl.read(path, columns=["c9"])[0] == {"c9": 7}


def test_a_damaged_row_group_spoils_only_its_rows(tmp_path):
    path = write(tmp_path / "a.parquet", parquet({"id": range(2000)}, 10))
    start = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    whole = path.read_bytes()
    data = fl.read(write(path, whole[:start] + b"\xff" * 20 + whole[start + 20 :]))
    assert (data[9], data[20]) == ({"id": 9}, {"id": 20})
    with pytest.raises(ValueError, match="a.parquet, row 10: this part of the file is damaged"):
        data[10]


def test_a_block_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("feedline.io.limits.MOST_BLOCK_BYTES", 2**20)
    with pytest.raises(ValueError, match="limit on what is decoded at once"):
        read({"a": [np.zeros(2**18)] * 2})


SAMPLES = ROOT.parent / "shared/data/parquet"
outside = pytest.mark.skipif(not SAMPLES.exists(), reason="needs the Parquet test collection")


def expected(value, kind):
    """What Arrow reads, with nulls as fill=0 fills them."""
    if pa.types.is_struct(kind):
        return {field.name: expected((value or {}).get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        return [expected(item, kind.value_type) for item in value or []]
    if value is None:
        return {pa.string(): "", pa.binary(): b""}.get(kind, 0)
    if kind == pa.timestamp("ns"):
        return int(np.datetime64(value, "ns").astype(np.int64))
    return float(value) if isinstance(value, decimal.Decimal) else value


@outside
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.parquet")), ids=lambda path: path.stem)
def test_files_of_other_writers(path):
    table = pq.read_table(path)
    theirs = [expected(row, pa.struct(table.schema)) for row in table.to_pylist()]
    np.testing.assert_equal(rows(fl.read(path, fill=0)), theirs)


@outside
def test_the_published_values():
    name = SAMPLES / "delta_encoding_optional_column"
    with open(f"{name}_expect.csv", newline="") as file:
        _, *published = csv.reader(file)
    for path in (f"{name}.parquet", f"{name}_expect.csv"):
        values = [list(row.values()) for row in rows(fl.read(path, fill=-1))]
        assert [["" if v == -1 else str(v) for v in row] for row in values] == published
