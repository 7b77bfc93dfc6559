"""CSV, JSON Lines and text, as people really save them."""

import csv
import io
import json
import re
import zlib

import numpy as np
import pytest
from files import json_lines, rows, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import feedline as fl

CLEAN = 'id,name,price,count\n007,Zoë,1.5,3\n010,"a, ""b""",-20.25,40\n123,NA,3,5\n'
TABLE = [
    {"id": "007", "name": "Zoë", "price": 1.5, "count": 3},
    {"id": "010", "name": 'a, "b"', "price": -20.25, "count": 40},
    {"id": "123", "name": "NA", "price": 3.0, "count": 5},
]
SEMICOLONS = 'id;name;price;count\n007;Zoë;1,5;3\n010;"a, ""b""";-20,25;40\n123;NA;3;5\n'
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \r\n")).encode(),
}
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("how", SAVED_AS)
def test_encodings_and_line_ends(tmp_path, how, suffix):
    def read(name, text):
        return rows(fl.read(write(tmp_path / (name + suffix), SAVED_AS[how](text))))

    assert read("a.csv", CLEAN) == read("b.csv", SEMICOLONS) == TABLE
    assert read("a.jsonl", json_lines(TABLE)) == TABLE
    assert read("a.txt", " café \n=1+1\n") == [{"text": " café "}, {"text": "=1+1"}]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "txt", "txt.gz"])
@pytest.mark.parametrize(
    ("word", "encoding"), [("Zoë €", "cp1252"), ("Łomża", "iso-8859-2"), ("шлюзы", "cp1251")]
)
def test_a_code_page_is_warned_of_once(tmp_path, suffix, word, encoding):
    text = {"csv": f"text\n{word}\n", "jsonl": f'{{"text": "{word}"}}\n'}.get(suffix, word)
    for name in "ab":
        write(tmp_path / "data" / f"{name}.{suffix}", text.encode(encoding))
    for _ in "scanned", "indexed already":
        with pytest.warns(UserWarning, match="and 1 more.*Windows-1252.*encoding=") as said:
            data = fl.read(tmp_path / "data")
        assert len(said) == 1 and data[1]["text"] == word.encode(encoding).decode("cp1252")
    assert fl.read(tmp_path / "data", encoding=encoding)[1]["text"] == word


def test_a_code_page_that_shows_late(tmp_path):
    path = write(tmp_path / "a.txt", b"plain\n" * 300_000 + b"caf\xe9\n\x1a")
    with pytest.warns(UserWarning, match="encoding="):
        assert fl.read(path)[-1] == {"text": "café"}


@pytest.mark.parametrize(
    "text",
    [
        "Prices\n" + CLEAN,
        "Prices, by name\n\n" + CLEAN,
        "Prices,,,\nExported:,today,,\n,,,\n" + CLEAN + ",,,\n,\n",
        "sep=;\n" + SEMICOLONS,
        "Prices;;;\n" + SEMICOLONS,
        re.sub(r",(?! )", "\t", CLEAN),
        re.sub(r",(?! )", "|", CLEAN),
        CLEAN.replace("count\n", "count,\n"),
        CLEAN.replace("\n", ",\n").replace("count,", "count"),
        "Prices, March, 2024, EUR\n\n" + CLEAN,
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",price,", ", price ,").replace("1.5,3", " 1.5 ,+3"),
    ],
)
def test_csv_layouts(tmp_path, text):
    assert rows(fl.read(write(tmp_path / "a.csv", text))) == TABLE


def column(tmp_path, values, delimiter=",", **options):
    text = "".join(f"{value}{delimiter}x{n}\n" for n, value in enumerate(["v", *values]))
    data = fl.read(write(tmp_path / "a.csv", text), **options)
    batch = fl.Loader(data, len(values)).peek()["v"]
    return batch if isinstance(batch, list) else (batch.dtype.name, batch.tolist())


def test_csv_types(tmp_path):
    assert column(tmp_path, [1, 2**63 - 1]) == ("int64", [1, 2**63 - 1])
    assert column(tmp_path, [1, 2**63]) == ["1", str(2**63)]
    assert column(tmp_path, [1, "1e3", ".5", "-inf"]) == ("float64", [1, 1000, 0.5, -np.inf])
    assert column(tmp_path, ["TRUE", "false"]) == ("bool", [True, False])
    assert column(tmp_path, ["2024-01-02", ""]) == ["2024-01-02", ""]
    assert column(tmp_path, ["0x10", "0x11"]) == ["0x10", "0x11"]
    assert column(tmp_path, ["192.168.100.200"]) == ["192.168.100.200"]
    assert column(tmp_path, ['"1,234.5"', 2]) == ("float64", [1234.5, 2])
    assert column(tmp_path, ['"1,234,567"', 2]) == ("int64", [1234567, 2])
    assert column(tmp_path, ["1.234,5", "1 234,5"], ";") == ("float64", [1234.5, 1234.5])
    assert column(tmp_path, ["007"], types={"v": int}) == ("int64", [7])
    assert column(tmp_path, [7], types={"v": str}) == ["7"]
    assert column(tmp_path, [1, "", "NA", "NaN"], fill=-1) == ("int64", [1, -1, -1, -1])
    assert str(column(tmp_path, [1.5, "NaN"])) == "('float64', [1.5, nan])"
    with pytest.raises(ValueError, match="a.csv, row 1: column 'v' is null.*fill="):
        column(tmp_path, [1, ""])
    with pytest.raises(ValueError, match="row 1: column 'v' is 'x', which is no int64"):
        column(tmp_path, [1, "x"], types={"v": int})


@pytest.mark.parametrize(
    ("text", "message", "option", "first"),
    [
        ("a;b\n1,234;x\n", "'1,234' in row 0.*decimal=", {"decimal": ","}, [1.234, "x"]),
        ("a;b\n1.234;x\n", "'1.234' in row 0.*decimal=", {"decimal": ","}, [1234, "x"]),
        ('a,b\n"1,5",x\n', "'1,5' in row 0.*decimal=", {"types": {"a": str}}, ["1,5", "x"]),
        ("5.1,cat\n4.9,dog\n", "looks like data.*header=False", {"header": False}, [5.1, "cat"]),
        ("5.1,cat\n4.9,dog\n", "header=1", {"header": ["a", "b"]}, [5.1, "cat"]),
        ("a\tb\n4.125\t3,10\n", "'3,10' in row 0", {"types": {"b": str}}, [4.125, "3,10"]),
        ("a\tb\n4,5\tx\n", "decimal=", {"decimal": ","}, [4.5, "x"]),
        ("NA,3\n1,4\n2,5\n", "looks like data", {"header": False, "fill": 0}, [0, 3]),
        ("a.jpg,0,1\nb.jpg,1,0\nc.jpg,0,1\n", "like data", {"header": False}, ["a.jpg", 0, 1]),
        ("ham\tGo\nspam\tWin\nham\tHi\n", "like data", {"header": False}, ["ham", "Go"]),
        ("kinds\nA|B\nC|D\nE|F\n", "header is unclear", {"header": 1}, ["A|B"]),
        ("name,\nAl,x\nBo,y\n", "header is unclear", {"header": 1}, ["Al", "x"]),
        ("a,b\nx,1,2\ny,3,4\n", "line 1 has 2 fields", {"header": 2}, ["y", 3, 4]),
        ('a,b\n"x,1\ny,2\n', "line 2.*quoted=False", {"quoted": False}, ['"x', 1]),
        ('a,b\n"x" z,1\n', "line 2.*quoted=False", {"quoted": False}, ['"x" z', 1]),
        ("a\n日本、\n".encode("cp932"), "encoding=", {"encoding": "cp932"}, ["日本、"]),
    ],
)
def test_the_message_names_the_option_that_settles_a_doubt(tmp_path, text, message, option, first):
    path = write(tmp_path / "a.csv", text)
    with pytest.raises(ValueError, match=message):
        fl.read(path)
    assert list(fl.read(path, **option)[0].values()) == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,4\n5\n6,7\n", "line 4 of .*a.csv has 1 fields"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a\né\né\n".encode() + b"\xff\n", "line 4 of .* is not UTF-8"),
        (b"PK\3\4 a workbook", "Save it as CSV"),
    ],
)
def test_broken_csv(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        fl.read(write(tmp_path / "a.csv", text))


def test_headers_that_are_unusual_but_clear(tmp_path):
    assert list(fl.read(write(tmp_path / "a.csv", ",a\n0,5\n"))[0]) == ["column0", "a"]
    assert list(fl.read(write(tmp_path / "a.csv", "0,1\n7,5\n"))[0]) == ["0", "1"]
    assert list(fl.read(write(tmp_path / "a.csv", "n,2019,2020\nx,5,6\n"))[0]) == [
        "n",
        "2019",
        "2020",
    ]


def test_a_space_after_each_comma(tmp_path):
    assert fl.read(write(tmp_path / "a.csv", "n, word\n1, a b\n"))[0] == {"n": 1, "word": "a b"}


def test_a_row_of_totals_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="last row .* 'Total'"):
        assert len(fl.read(write(tmp_path / "a.csv", "word,n\na,1\nb,2\nTotal,3\n"))) == 3


def test_tsv_may_have_no_quoting(tmp_path):
    path = write(tmp_path / "a.tsv", 'text\tn\n"Well\t1\n5" disk\t2\n"a" b\t3\n')
    assert [row["text"] for row in fl.read(path)] == ['"Well', '5" disk', '"a" b']
    write(tmp_path / "b.tsv", 'text\tn\n"c"\t4\n')
    assert fl.read(tmp_path)[3]["text"] == '"c"'
    assert len(fl.read(write(path, 'word\ttag\n"\tA\nHi\tB\n"\tA\nsaid\tC\n'))) == 4


def test_the_delimiter_is_not_taken_from_within_values(tmp_path):
    path = write(tmp_path / "a.tsv", "a.jpg\t1,2,3,4\n")
    assert fl.read(path, header=False, types={"column1": str})[0]["column1"] == "1,2,3,4"
    assert list(fl.read(write(tmp_path / "a.csv", "title,x|y\nFilm,1|2\n"))[0]) == ["title", "x|y"]
    assert len(fl.read(write(tmp_path / "a.csv", 'x\n1.0\n""\n\n3.0\n'))) == 3


def test_a_type_that_changes_late(tmp_path):
    ids = list(range(1, 150_000))
    assert column(tmp_path, [*ids, 0.5])[0] == "float64"
    assert column(tmp_path, [*ids, "007"])[-2:] == ["149999", "007"]
    with pytest.warns(UserWarning, match="'v' is read as text.*'oops' in row 149999"):
        assert column(tmp_path, [*ids, "oops"])[0] == "1"
    records = [{"v": i} for i in ids]
    path = write(tmp_path / "a.jsonl", json_lines([*records, {"v": 0.5}]))
    assert fl.read(path)[0]["v"].dtype == np.float64
    write(path, json_lines([*records, {"v": "x"}]))
    mixed = fl.read(path)
    assert (mixed[4], mixed[-1]) == ({"v": 5}, {"v": "x"})
    assert fl.read(path, types={"v": str})[4] == {"v": "5"}


def test_quoted_newlines_across_parts(tmp_path):
    texts = [f'{i}\n"\n,' * (i % 300) + "." for i in range(3000)] + ["long\n" * 400_000]
    stream = io.StringIO()
    csv.writer(stream).writerows([("id", "text"), *enumerate(texts)])
    data = fl.read(write(tmp_path / "a.csv", stream.getvalue()), window=500)
    seen = {}
    for batch in fl.Loader(data, 500, shuffle=True):
        seen.update(zip(batch["id"].tolist(), batch["text"]))
    assert seen == dict(enumerate(texts))


texts = st.text(st.sampled_from('ab ,;"\n\r\té€\u2028😀\\'), max_size=8)


@with_files
@given(
    st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), texts), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_python_writes_comes_back(tmp_path, records, delimiter):
    expected, stream = [{"n": n, "text": text} for n, text in records], io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("n", "text"), *records])
    assert rows(fl.read(write(tmp_path / "a.csv", stream.getvalue()))) == expected
    assert rows(fl.read(write(tmp_path / "a.jsonl", json_lines(expected)))) == expected


def test_csv_files_that_differ_are_named(tmp_path):
    write(tmp_path / "a.csv", "x,y\n1,2\n")
    write(tmp_path / "b.csv", "y;x\n3,5;4\n")
    assert rows(fl.read(tmp_path)) == [{"x": 1, "y": 2.0}, {"x": 4, "y": 3.5}]
    write(tmp_path / "c.csv", "x,z\n1,2\n")
    with pytest.raises(ValueError, match="a.csv and .*c.csv have different schemas.*'y'"):
        fl.read(tmp_path)
    assert len(fl.read(tmp_path, columns=["x"])) == 3
    write(tmp_path / "c.csv", "x,y\none,2\n")
    with pytest.raises(ValueError, match="a.csv and .*c.csv.*numbers in one and text"):
        fl.read(tmp_path)


def test_blank_lines_can_be_kept(tmp_path):
    data = fl.read(write(tmp_path / "a.txt", "a\n\n \nb\n"), keep_blank=True)
    assert [row["text"] for row in data] == ["a", "", " ", "b"]


def test_json_values(tmp_path):
    records = [
        {"t": [1, 2], "m": {"day": "2024-01-02", "p": 1}, "chat": [{"say": "a"}], "big": 2**62},
        {"m": {"p": 0.5, "day": "2024-01-03"}, "t": [], "chat": [], "big": 1},
    ]
    data = fl.read(write(tmp_path / "a.jsonl", json_lines(records)))
    assert rows(data) == records
    batch = fl.Loader(data, 2, collate=fl.Collate(pad_value=-1)).peek()
    assert batch["t"].tolist() == [[1, 2], [-1, -1]] and batch["m"]["p"].dtype == np.float64
    assert batch["chat"] == [[{"say": "a"}], []] and data[1]["t"].dtype == np.int64


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1', "not JSON"),
        (b'{"a": 1}{"a": 2}', "not JSON"),
        (b"null", "not a JSON object"),
        (b'{"a": 1, "s": "\xff"}', "not UTF-8"),
        (b'{"a": 1, "s": "\\ud800"}', "does not fit"),
        (b'{"s": ""}', "column 'a' is null"),
        (b'{"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nests deeper than the limit"),
    ],
    ids=range(7),
)
def test_a_bad_json_line_fails_at_its_own_step(tmp_path, name, line, message):
    good = json_lines([{"a": 5, "s": "é"}]).encode()
    batches = iter(
        fl.Loader(fl.read(write(tmp_path / name, good + b"\n" + good + line + b"\n" + good)), 1)
    )
    assert next(batches)["a"] == next(batches)["a"] == 5
    with pytest.raises(ValueError, match=rf"{name}, row 2 \(line 4\): .*{message}"):
        next(batches)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"a": 1}, indent=1), "not JSON Lines"),
        ("a,b\n", "not JSON Lines. At line 1"),
    ],
    ids=range(2),
)
def test_json_that_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        fl.read(write(tmp_path / "a.json", text))


def test_an_odd_json_column_can_be_left_out(tmp_path):
    write(tmp_path / "a.jsonl", json_lines([{"a": 1, "m": 1}, {"a": 2, "m": {"x": [1]}}]))
    assert rows(fl.read(tmp_path, columns=["a"])) == [{"a": 1}, {"a": 2}]
    assert fl.read(tmp_path, types={"m": str})[1]["m"] == '{"x": [1]}'
    write(tmp_path / "b.jsonl", json_lines([{"b": 1}]))
    with pytest.raises(ValueError, match="a.jsonl and .*b.jsonl have different schemas"):
        fl.read(tmp_path, columns=["a"])
    assert fl.read(tmp_path, columns=["a"], fill=0)[2] == {"a": 0}


def test_limits(tmp_path, monkeypatch):
    packer = zlib.compressobj(9, wbits=31)
    member = packer.compress(b"a" * 2**24) + packer.flush()
    (tmp_path / "a.txt.gz").write_bytes(member * 1000)
    with pytest.raises(ValueError, match="longer than the limit of 128 MiB"):
        fl.read(tmp_path / "a.txt.gz")
    (tmp_path / "b.txt.gz").write_bytes((member + zlib.compress(b"\n", wbits=31)) * 1000)
    monkeypatch.setattr("feedline.io.limits.FREE_EXPANSION_BYTES", 2**25)
    with pytest.raises(ValueError, match="expands more than the limit"):
        fl.read(tmp_path / "b.txt.gz")
    with pytest.raises(ValueError, match="expands more than the limit"):  # by its index
        fl.read(write(tmp_path / "c.txt.gz", b"x" + b"\n" * 2**23))
    path = write(tmp_path / "d.txt", b"a\n" * 10**6 + b"b" + b"\r" * 10**6 + b"\n")
    assert fl.read(path)[-1] == {"text": "b"}


def test_a_string_fills_empty_text_cells(tmp_path):
    path = write(tmp_path / "a.csv", 'n,city,note\n1,Oslo,\n2,,x\n3,"",\n4,NA,y\n')

    def texts(fill):
        batch = fl.Loader(fl.read(path, fill=fill), 4).peek()
        return batch["city"], batch["note"]

    assert texts({"city": "?"}) == (["Oslo", "?", "?", "NA"], ["", "x", "", "y"])
    assert texts("?") == (["Oslo", "?", "?", "NA"], ["?", "x", "?", "y"])
    assert texts(0) == texts(None) == (["Oslo", "", "", "NA"], ["", "x", "", "y"])


@pytest.mark.parametrize("fill", [np.nan, 41.5])
def test_a_float_fill_among_integers_names_the_fix(tmp_path, fill):
    lines = write(tmp_path / "a.jsonl", json_lines([{"age": 1, "v": [1]}, {"v": [None]}]))
    for path in write(tmp_path / "a.csv", "n,age\n1,1\n2,\n"), lines:
        options = {"columns": ["age"], "fill": {"age": fill}}
        with pytest.raises(ValueError, match=r"does not fit int64. Give types=\{'age': float\}"):
            fl.read(path, **options)[1]
        np.testing.assert_equal(fl.read(path, types={"age": float}, **options)[1], {"age": fill})
    with pytest.raises(ValueError, match="Give one that does"):
        fl.read(lines, columns=["v"], fill=fill)[1]
