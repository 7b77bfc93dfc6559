"""The kernels of the text and archive formats, against Python's own parsers."""

import csv
import io
import json
import random
import tarfile

import numpy as np
import pytest
from files import plain, write

import feedline as fl
from feedline import _native


def as_array(data):
    return np.frombuffer(data, np.uint8).copy()  # A copy has no terminator to hide an overrun.


def whole(data):
    return as_array(data), np.array([0]), np.array([len(data)])


def mutations(data, alphabet, count):
    draws = random.Random(0)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(draws.randint(1, 3)):
            at = draws.randrange(len(changed))
            changed[at : at + draws.randint(0, 2)] = draws.choices(alphabet, k=draws.randint(0, 2))
        yield bytes(changed[: draws.choice([None, None, None, draws.randrange(len(data))])])


RECORD = (
    '{"a": [-0.5e+3, 10, NaN, -Infinity], "b": {"c": null, "d": [true, false]},'
    ' "a": "plain text é€😀\\n\\u00e9\\ud83d\\ude00\\/"}'
).encode()


def test_json_is_accepted_and_read_as_python_does():
    accepted = 0
    for line in mutations(RECORD, b'{}[]",:\\u0189de.-+ \t\0\x80\xed\xf4', 20_000):
        try:
            record = json.loads(line.decode())
        except ValueError:
            record = None
        columns, _, _, bad_rows, lone = _native.parse_json(*whole(line), None, False, 64)
        assert bool(len(bad_rows)) != isinstance(record, dict), line
        if isinstance(record, dict):
            accepted += 1
            assert list(columns) == list(record)
            for name in (name for name in record if isinstance(record[name], str)):
                is_lone = any(0xD800 <= ord(each) <= 0xDFFF for each in record[name])
                assert (name in lone) == is_lone
                assert columns[name][3].tobytes().decode() == ("" if is_lone else record[name])
    assert accepted > 1000


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_floats_are_rounded_as_python_rounds_them(tmp_path, suffix):
    doubles = np.random.default_rng(0).integers(0, 0x7FF0 << 48, 2000).view(np.float64).tolist()
    texts = [*map(repr, doubles), *(f"{-value:.25e}" for value in doubles), "-0.0", "1.0e-999"]
    draws = np.random.default_rng(1)
    for digits in map(str, draws.integers(1, 10 ** draws.integers(1, 19, 3000)).tolist()):
        point = draws.integers(len(digits))
        texts.append(f"{draws.choice(['', '-'])}{digits[:point] or 0}.{digits[point:]}")
    texts += ["2.4703282292062328e-324", "-1.5e-99999999999999999999", "9007199254740993.0"]
    lines = [f'{{"x": {text}}}' for text in texts] if suffix == "jsonl" else ["x", *texts]
    data = fl.read(write(tmp_path / f"a.{suffix}", "\n".join(lines)), types={"x": float})
    batch = fl.Loader(data, 10**4).peek()
    assert batch["x"].tobytes() == np.array(list(map(float, texts))).tobytes()


def test_nesting_is_limited_exactly(tmp_path):
    lines = [f'{{"a": {"[" * depth}{"]" * depth}}}' for depth in (63, 64)]
    data = fl.read(write(tmp_path / "a.jsonl", "\n".join(lines)))
    assert plain(data[0]) == json.loads(lines[0])
    with pytest.raises(ValueError, match="nests deeper than the limit of 64"):
        data[1]


def test_utf8_is_checked_as_python_does():
    text = "plain ascii é€😀\ud7ff\U0010ffff".encode()
    for data in mutations(text, b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5", 5000):
        try:
            data.decode()
            expected = []
        except UnicodeDecodeError as error:
            expected = [(0, error.start)]
        assert _native.find_bad_utf8(*whole(data)) == expected


@pytest.mark.parametrize("copies", [1, 4])
def test_csv_is_cut_as_python_cuts_it(copies):
    dialect, accepted = (ord(","), True, False, False), 0
    text = b'a long bare cell,"x ""y"",\nz"\r\n"",b"c\n1,\n' * copies
    for data in mutations(text, b'",\r\n a', 3000):
        end, _ = _native.whole_csv_records(as_array(data), dialect)
        try:
            records = list(csv.reader(io.StringIO(data.decode(), newline=""), strict=True))
        except csv.Error:
            assert end < len(data)
            continue
        assert end == len(data)
        pieces = [(as_array(data), dialect, 2, [0, 1])]
        _, columns, _ = _native.parse_csv(pieces, [("string", ord("."), False)] * 2, True, 0)
        cells = [np.split(text, offsets[1:])[:-1] for _, _, offsets, text in columns]
        found = [[cell.tobytes().decode() for cell in row] for row in zip(*cells)]
        assert found == [record for record in records if len(record) == 2]
        accepted += 1
    assert accepted > 1000


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_NONE])
def test_csv_with_escapes_gives_what_python_wrote_and_damage_stays_in_bounds(quoting):
    draws, stream = random.Random(0), io.StringIO()
    letters = 'a,"\\' + "\n" * (quoting == csv.QUOTE_ALL)
    cells = ["x" + "".join(draws.choices(letters, k=draws.randrange(9))) for _ in range(40)]
    writer = csv.writer(stream, quoting=quoting, escapechar="\\", doublequote=False)
    writer.writerows([cell] for cell in cells)
    dialect, data = (ord(","), True, True, False), stream.getvalue().encode()

    def parsed(data):
        pieces = [(as_array(data), dialect, 1, [0])]
        return _native.parse_csv(pieces, [("string", ord("."), False)], False, 0)

    _, ((_, _, offsets, text),), _ = parsed(data)
    assert [cell.tobytes().decode() for cell in np.split(text, offsets[1:-1])] == cells
    for damaged in mutations(data, b'\\",\r\n', 2000):
        end, rows, *_ = _native.survey_csv(as_array(damaged), dialect, False, np.zeros(7, "u1"))
        assert (end, rows) == (
            _native.whole_csv_records(as_array(damaged), dialect)[0],
            parsed(damaged)[0],
        )


def test_a_csv_cell_counts_alike_on_the_quick_path_and_with_spaces_around_it():
    def counts(cell, has_examples):
        data, dialect = as_array(b"x;" + cell), (ord(";"), False, False, False)
        known = np.full((2, 7), has_examples, np.uint8)
        return _native.survey_csv(data, dialect, False, known)[3].tolist()

    cells = [b"true", b"False", b"None", b"NaN", b"n/a", b"Infinity", b"inf", b"USD", b"nothing"]
    for usual in b"-12.345", b"0.125", b"1234567.89012345", b"USD 5", b"a word":
        cells += filter(None, mutations(usual, b"0019.-e,x\xc3", 1000))
    for cell in cells:
        assert counts(cell, True) == counts(b" " + cell + b" ", False), cell


def archive(format):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format, pax_headers={"a": "b"}) as out:
        for name, size in ("a.x", 1), ("d" * 120 + "/é.x", 512), ("b.x", 0), ("c.x", 513):
            info = tarfile.TarInfo(name)
            info.size = size
            out.addfile(info, io.BytesIO(bytes(size)))
    return stream.getvalue()


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_headers_are_read_as_python_reads_them(format):
    data = archive(format)
    with tarfile.open(fileobj=io.BytesIO(data)) as known:
        expected = [(member.offset_data, member.size, "f", member.name, "") for member in known]
    for size in range(0, len(data), 128):
        members, stop, _ = _native.tar_members(as_array(data[:size]), 0)
        rest, _, has_ended = _native.tar_members(as_array(data[stop:]), stop)
        assert [member[1:] for member in members + rest] == expected and has_ended
    for damaged in mutations(data[:3000], b"\0\n =0179\x80\xff", 2000):
        members, stop, _ = _native.tar_members(as_array(damaged), 0)
        assert all(first < start <= start + size <= stop for first, start, size, *_ in members)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_size_beyond_octal(format):
    info = tarfile.TarInfo("a.bin")
    info.size = 2**34 + 1
    ((_, start, size, *_),), stop, _ = _native.tar_members(as_array(info.tobuf(format)), 0)
    assert (size, stop) == (2**34 + 1, start + 2**34 + 512)


@pytest.mark.parametrize(("start", "length"), [(-1, 1), (0, 3), (3, 0), (1, -1)])
def test_a_range_beyond_the_data_is_refused(start, length):
    where = as_array(b"{}"), np.array([start]), np.array([length])
    with pytest.raises(ValueError, match="out of bounds"):
        _native.parse_json(*where, None, False, 64)
