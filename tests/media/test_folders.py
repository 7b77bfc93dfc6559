"""Folders of recordings and films, in `fl.read` and on the command line."""

import re
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import flat_colour, tar, write
from recordings import film, samples, sound
from support import assert_same

import feedline as fl
from feedline.cli.main import main


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def folder(root, files):
    for name, data in files.items():
        write(root / name, data)
    return root


@pytest.mark.parametrize(
    ("field", "suffixes"), [("audio", "WAV opus mp3"), ("video", "mp4 MOV webm")]
)
def test_a_folder_of_class_folders(tmp_path, field, suffixes):
    names = [f"{label}/x.{each}" for label, each in zip("aba", suffixes.split())]
    data = fl.read(folder(tmp_path, dict.fromkeys([*names, "README.md", "a/x.lab"], b"x")))
    assert data.classes == ["a", "b"] and data.column("label").tolist() == [0, 0, 1]
    assert data.column(field).tolist() == [str(tmp_path / name) for name in sorted(names)]
    assert fl.read(tmp_path, classes=["b", "a", "c"])[0]["label"] == 1
    assert fl.read(tmp_path / "b")[0] == {field: str(tmp_path / names[1])}
    with pytest.warns(UserWarning, match=f"all get the label 0.*'{field}', 'path'"):
        fl.read(tmp_path / "a/*")


def test_zipped_and_remote_folders_give_bytes_and_share_states(tmp_path):
    import fsspec

    files = {f"{n % 2}/{n}.wav": sound(seconds=0.1 * n) for n in (2, 4, 1)}
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(f"sounds/{name}", data)
            fsspec.filesystem("memory").pipe(f"{tmp_path}/{name}", data)
    local = fl.audio.decode(fl.read(folder(tmp_path / "in", files)))
    for path in tmp_path / "a.zip", f"memory://{tmp_path}/":
        data = fl.read(path)
        assert [row["audio"] for row in data] == list(files.values())
        assert_same(list(fl.audio.decode(data)), list(local))
        assert fl.audio.durations(data).tolist() == [0.2, 0.4, 0.1]
        fl.Loader(fl.audio.decode(data), 1).load_state_dict(fl.Loader(local, 1).state_dict())


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a/words.txt", "hello\n", "text"),
        ("metadata.csv", "file,n\na/0.wav,1\n", "file"),
        ("a/still.png", flat_colour(1), "image"),
        ("a/still", flat_colour(1), "image"),
    ],
    ids=range(4),
)
def test_other_data_in_the_folder_is_read_unless_the_format_is_given(
    tmp_path, name, content, field
):
    media = {f"a/{n}.{suffix}": sound() for n in range(3) for suffix in ("wav", "mp4")}
    data = fl.read(folder(tmp_path, {**media, name: content}))
    assert len(data) == 1 and field in data[0]
    for format, suffix in ("audio", "wav"), ("video", "mp4"):
        found = fl.read(tmp_path, format, columns=[format]).column(format).tolist()
        assert found == [f"{tmp_path}/a/{n}.{suffix}" for n in range(3)]


def test_what_is_left_out_or_unclear_is_said(tmp_path):
    folder(tmp_path, {"a/1.wav": sound(), "b/2.wav": sound(), "b/3.m4a": b"x"})
    with pytest.warns(UserWarning, match="3.m4a, are left out"):
        assert len(fl.read(tmp_path)) == 2
    (tmp_path / "b/3.m4a").rename(tmp_path / "4.wav")
    with pytest.raises(ValueError, match="4.wav lies beside the class folders"):
        fl.read(tmp_path)
    assert_same(
        fl.audio.decode(fl.read(tmp_path, columns=["audio"]))[1], {"audio": samples(sound())}
    )
    write(tmp_path / "a/5.mp4", b"x")
    with pytest.raises(ValueError, match="3 audio .* 1 video .*format='audio'"):
        fl.read(tmp_path)


def test_inspect_shows_durations_rates_and_sizes(run, tmp_path):
    sounds = {
        "a/1.wav": sound(),
        "a/2.flac": sound("flac", 2, 8000, 2),
        "b/3.wav": sound(),
        "b/4.wav": b"x",
    }
    status, out, _ = run("inspect", folder(tmp_path / "sounds", sounds))
    assert status == 0 and "1 of 4 files tried in audio cannot be opened" in out
    assert re.search(r"over 3 rows: 1.33 s on average\n  1.00 to 1.\d+ s +2  #", out)
    assert re.search(r"16,000 Hz  2  #+\n  8,000 Hz   1  #+\n\nchannels of audio\n  1  2", out)
    films = [("a.mp4", film()), ("b.mp4", film(count=10, size=(32, 16)))]
    status, out, _ = run("inspect", write(tmp_path / "a.tar", tar(films)))
    assert status == 0 and "duration of mp4, over 2 rows: 1.40 s" in out
    assert re.search(r"25 frames/s  2.*64 x 48  1.*32 x 16  1.*h264  2", out, re.DOTALL)


def test_bench_decodes(run, tmp_path):
    for name, data, told in ("a.wav", sound(), "16,000 Hz"), ("a.mp4", film(), "16 frames"):
        path = write(tmp_path / name, data)
        status, out, _ = run("bench", path, "--seconds", 0.02, "--batch-size", 2, "--size", 8)
        assert status == 0 and told in out and "us a row  decoding\n" in out


def test_check_decodes_every_file_to_its_end(run, tmp_path):
    flac, mp4 = sound("flac", 3), film()
    damaged = mp4[: len(mp4) * 2 // 3] + b"\xff" * 200 + mp4[len(mp4) * 2 // 3 + 200 :]
    for suffix, good, bad in ("flac", flac, flac[:-99]), ("mp4", mp4, damaged):
        root = folder(
            tmp_path / suffix, {f"{n}.{suffix}": d for n, d in enumerate([good, bad, b""])}
        )
        status, out, _ = run("check", root)
        assert status == 1 and re.fullmatch(
            f"{root}/1.{suffix}: the file is truncated or damaged.*\n"
            f"{root}/2.{suffix}: the file is empty\n2 of 3 records cannot be read\n",
            out,
        )
        structs = [{"bytes": data, "path": "a"} for data in (bad, good)]
        pq.write_table(pa.table({"clip": structs, "raw": [b"a", b"b"]}), tmp_path / "a.parquet")
        assert re.match(
            r".*row 0: the file is trunc.*\n1 of 2", run("check", tmp_path / "a.parquet")[1]
        )


@pytest.mark.filterwarnings("default")
def test_without_the_extra_shards_are_still_checked(run, tmp_path, monkeypatch):
    path, root = write(tmp_path / "a.tar", tar([("a.wav", sound())])), tmp_path / "in"
    write(root / "a.wav", sound())
    monkeypatch.setitem(sys.modules, "soundfile", None)
    status, _, error = run("check", path)
    assert status == 0 and "column 'wav' is not decoded: pip install soundfile" in error
    assert run("check", root)[0] == 2
    with pytest.raises(ImportError, match="pip install soundfile"):
        fl.audio.decode(fl.read(root))
