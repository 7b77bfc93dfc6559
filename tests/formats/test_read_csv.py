"""CSV files that can be read in two ways, shards that differ, and very wide tables."""

import numpy as np
import pytest
from files import rows, write

import feedline as fl


def values(data):
    return [list(row.values()) for row in rows(data)]


@pytest.mark.parametrize(
    "line",
    [
        "clip-{n:04}|Sentence {word}.|Line {word}.",
        "Go {word}!\tVa {word} !",
        "train/{word}.jpg",
        "{n:.18e} {n:.18e}",
        "2024-01-0{n},{word}",
        "{word},we saw a {word} today",
    ],
)
def test_a_first_row_like_the_others_is_warned_of(tmp_path, line):
    lines = [line.format(n=n, word=word) for n, word in enumerate(["cat", "dog", "owl", "elk"])]
    path = write(tmp_path / "a.csv", "\n".join(lines))
    for _ in "scanned", "indexed already":
        with pytest.warns(UserWarning, match="line 1 .* resembles.*header=False.*header=1"):
            assert len(fl.read(path)) == 3
    assert (len(fl.read(path, header=False)), len(fl.read(path, header=1))) == (4, 3)


@pytest.mark.parametrize(
    "text",
    [
        "sentence1,sentence2\nIt is 1.,It is 2.\nIt is 3.,It is 4.\n",
        "path\ntrain/a.jpg\ntrain/b.jpg\n",
        "photo,What did you see today?\na.jpg,I saw a black cat.\nb.jpg,I saw a white dog.\n",
        "Animals\n\nname,kind\nTom,cat\nRex,dog\n",
    ],
)
def test_a_header_of_words_above_text_needs_no_warning(tmp_path, text):
    assert len(fl.read(write(tmp_path / "a.csv", text))) == 2


@pytest.mark.parametrize(
    "text",
    [
        "text\nhello,world\ngood,bye\nsee,you\n",
        "first name,kind\nTom,cat,grey\nRex,dog,brown\nBo,owl,white\n",
        "a,b\nx,1,unknown\ny,3,4\nz,5,6\n",
    ],
)
def test_a_title_that_may_be_a_short_header_is_warned_of(tmp_path, text):
    path = write(tmp_path / "a.csv", text)
    with pytest.warns(UserWarning, match="Line 1 .* title.*header=2.*header=1"):
        assert len(fl.read(path)) == 2
    assert len(fl.read(path, header=2)) == 2


def test_row_names_without_a_heading(tmp_path):
    expected = [{"column0": "r1", "a": 1, "b": "x"}, {"column0": "r2", "a": 3, "b": "y"}]
    text = '"a" "b"\n"r1" 1 "x"\n"r2" 3 "y"\n'
    assert rows(fl.read(write(tmp_path / "a.csv", text), delimiter=" ")) == expected
    assert rows(fl.read(write(tmp_path / "a.tsv", text.replace(" ", "\t")))) == expected
    unquoted = write(tmp_path / "b.csv", "a,b\nr1,1,x\nr2,3,y\n")
    with pytest.raises(ValueError, match="header=1"):
        fl.read(unquoted)
    assert rows(fl.read(unquoted, header=1)) == expected
    assert values(fl.read(write(unquoted, '"a"\n"1",5\n"2",6\n'))) == [[1, 5], [2, 6]]
    assert rows(fl.read(write(unquoted, '"Title"\n"a","b"\n"x","1"\n'))) == [{"a": "x", "b": 1}]
    with pytest.raises(ValueError, match="line 2 .* has 2 fields"):
        fl.read(write(unquoted, "text\nhello, world\ngood, bye\n"), header=1)


def test_rows_of_empty_fields_are_warned_of_or_kept(tmp_path):
    path = write(tmp_path / "a.csv", "x,y\n1.5,a\n,\n\n3.5,b\n,\n")
    with pytest.warns(UserWarning, match="first at row 1.*keep_blank=True"):
        assert values(fl.read(path)) == [[1.5, "a"], [3.5, "b"]]
    kept = fl.read(path, keep_blank=True, fill=0)
    assert values(kept) == [[1.5, "a"], [0, ""], [3.5, "b"], [0, ""]]
    single = fl.read(write(path, "x\n1\n\n3\n"), keep_blank=True, fill=-1)
    assert values(single) == [[1], [-1], [3]]


@pytest.mark.parametrize(
    ("cells", "shown"),
    [
        (["9007199254740993", "2.0"], "rounds the integer '9007199254740993' in row 0"),
        ([*["1"] * 70_000, "-9007199254740993", *["1"] * 70_000, "0.5"], "rounds.* row 70000"),
        (["12345678", "7E590003"], "'7E590003' in row 1"),
        (["123456e7", "12345678"], "'123456e7' in row 0"),
        (["1.5e999", "1"], "'1.5e999' in row 0"),
        (["$12.5", "-$1", "3"], r"have units.*'\$12.5' in row 0"),
        (["12%", "7.5 %"], "have units.*'12%'"),
        (["12 €", "(£3.50)"], "have units.*'12 €'"),
    ],
    ids=range(8),
)
def test_numbers_that_are_altered_or_stay_text_are_warned_of(tmp_path, cells, shown):
    path = write(tmp_path / "a.csv", "v,n\n" + "".join(f"{cell},1\n" for cell in cells))
    with pytest.warns(UserWarning, match=f"'v'.*{shown}.*types={{'v': str}}"):
        fl.read(path)
    assert fl.Loader(fl.read(path, types={"v": str}), len(cells)).peek()["v"] == cells


def test_numbers_that_floats_hold_need_no_warning(tmp_path):
    path = write(tmp_path / "a.csv", "v\n9007199254740992\n1e10\n2.5e300\n1e-300\n")
    assert values(fl.read(path)) == [[2.0**53], [1e10], [2.5e300], [1e-300]]
    whole = fl.read(write(path, "v\n9007199254740993\n2.0\n2.5\n"), types={"v": int})
    assert (whole[0]["v"], whole[1]["v"]) == (9007199254740993, 2)
    with pytest.raises(ValueError, match="row 2: column 'v' is '2.5', which is no int64"):
        whole[2]


def test_backslash_escapes(tmp_path):
    text = 'n;text\n1;"say \\"hi\\" now"\n2;"a\\\\"\n3;C:\\data\\\n4;"a\n\\"; ""b"""\n\\N;x\\;y\n'
    expected = ['say "hi" now', "a\\", "C:\\data\\", 'a\n"; "b"', "x;y"]
    path = write(tmp_path / "a.csv", text)
    with pytest.raises(ValueError, match="line 2.*escaped=True"):
        fl.read(path, delimiter=";", header=1)
    data = fl.read(path, escaped=True, fill=5)
    assert values(data) == [[n, each] for n, each in enumerate(expected, 1)]
    with pytest.raises(ValueError, match="line 4 .* 3 fields.*escaped=True"):
        fl.read(write(path, "n,text\n1,a\n2,b\n3,x\\,y\n"))


def test_backslash_escapes_in_tsv_are_warned_of(tmp_path):
    write(tmp_path / "a.tsv", 'n\ttext\n1\t"say \\"hi\\" now"\n')
    write(tmp_path / "b.tsv", "n\ttext\n2\tplain\n")
    with pytest.warns(UserWarning, match="a.tsv.*quoted=False.*escaped=True"):
        assert fl.read(tmp_path)[0]["text"] == '"say \\"hi\\" now"'
    assert fl.read(tmp_path, quoted=False)[0]["text"] == '"say \\"hi\\" now"'
    assert values(fl.read(tmp_path, escaped=True)) == [[1, 'say "hi" now'], [2, "plain"]]


def test_shards_that_differ_slightly(tmp_path):
    write(tmp_path / "a.csv", "x,flag\n1,true\n2,False\n")
    write(tmp_path / "b.csv", "flag,x,late,note\n0,2.5,7,a\n1,3,8,b\n")
    with pytest.raises(ValueError, match="only one has the column 'late'.*fill={'late'"):
        fl.read(tmp_path, fill=0)
    batch = fl.Loader(fl.read(tmp_path, fill={"late": -1, "note": "?"}), 4).peek()
    assert batch["flag"].dtype == bool and batch["flag"].tolist() == [True, False, False, True]
    assert batch["x"].tolist() == [1, 2, 2.5, 3] and batch["late"].tolist() == [-1, -1, 7, 8]
    assert batch["note"] == ["?", "?", "a", "b"]


def test_folders_named_key_and_value_add_columns(tmp_path):
    write(tmp_path / "year=2023/city=New%20York/part.csv", "x\n1\n2\n")
    write(tmp_path / "year=2024/city=Oslo/part.csv", "x\n3\n")
    assert rows(fl.read(tmp_path))[1:] == [
        {"x": 2, "year": 2023, "city": "New York"},
        {"x": 3, "year": 2024, "city": "Oslo"},
    ]
    years = fl.read(tmp_path, columns=["year"], types={"year": str})
    assert values(years) == [["2023"], ["2023"], ["2024"]]


def test_a_bad_value_is_blamed_on_its_own_column_and_row(tmp_path):
    data = fl.read(write(tmp_path / "a.csv", "a,b,c\n1,2,3\n4,5,6\n7,x,9\n"), types={"b": int})
    assert data[1] == {"a": 4, "b": 5, "c": 6}
    with pytest.raises(ValueError, match="row 2: column 'b' is 'x'"):
        data[2]


def test_twenty_thousand_columns(tmp_path):
    table = np.arange(20 * 20_000).reshape(20, -1) / np.tile([1, 4], 10_000)
    names = [f"gene{number}" for number in range(20_000)]
    np.savetxt(tmp_path / "a.csv", table, "%.10g", ",", header=",".join(names), comments="")
    row = fl.read(tmp_path / "a.csv")[19]
    assert list(row) == names and list(row.values()) == table[19].tolist()
    assert (row["gene0"].dtype, row["gene1"].dtype) == (np.int64, np.float64)


def test_too_many_columns_are_refused(tmp_path):
    path = write(tmp_path / "a.csv", ("a," * 100_000 + "a\n") + ("1," * 100_000 + "1\n"))
    with pytest.raises(ValueError, match="100,001 columns, and the limit is 100,000"):
        fl.read(path)


@pytest.mark.parametrize("dtype", [{"a": float}, "uint16"])
def test_dtype_points_to_types(tmp_path, dtype):
    with pytest.raises(ValueError, match="dtype= is for .* Use types="):
        fl.read(write(tmp_path / "a.csv", "a\n1\n"), dtype=dtype)


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_mixes_line_ends_is_not_taken_for_an_empty_one(tmp_path, stream):
    write(tmp_path / "0.csv", "name,n\na,1\n")
    write(tmp_path / "1.csv", 'name,n\r"x\ny",2\r"x\ny",3')
    with pytest.raises(ValueError, match=r"1\.csv ends its rows in carriage returns"):
        list(fl.read(tmp_path, stream=stream))
