"""Files compressed with zstd, lz4, bzip2 and xz."""

import bz2
import lzma
import os
import sys

import lz4.frame
import pytest
from files import FORMATS, numbers_in, write

import feedline as fl
from feedline.io import compression

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACK = {
    "zst": zstd.compress,
    "lz4": lz4.frame.compress,
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}
each_codec = pytest.mark.parametrize("suffix", PACK)
LINES = [f"{number} é {'x' * 500}" for number in range(40_000)]


def texts(data):
    return [row["text"] for row in data]


@each_codec
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.tar", "a.npy"])
def test_compressed_shards_are_read_beside_plain_ones(tmp_path, suffix, name):
    column, make = FORMATS[name]
    write(tmp_path / f"0{name}", make([0, 1]))
    whole = write(tmp_path / f"1{name}", make([2, 3, 4]))
    write(tmp_path / f"1{name}.{suffix}", PACK[suffix](whole.read_bytes()))
    assert numbers_in(fl.Loader(fl.read(tmp_path), 2, workers=0), column) == [0, 1, 2, 3, 4]
    whole.unlink()
    assert numbers_in(fl.Loader(fl.read(tmp_path), 2, workers=0), column) == [0, 1, 2, 3, 4]


@each_codec
def test_frames_are_joined_and_damage_is_named(tmp_path, suffix):
    pack = PACK[suffix]
    whole = pack(b"a\nb") + pack(b"") + bytes(4) + pack(b"c\n" + b"d" * 10**6) + bytes(8)
    assert texts(fl.read(write(tmp_path / "a.txt", whole))) == ["a", "bc", "d" * 10**6]
    with pytest.raises(ValueError, match="b.txt is truncated"):
        fl.read(write(tmp_path / "b.txt", whole[:-14]))
    with pytest.raises(ValueError, match="c.txt is damaged"):
        fl.read(write(tmp_path / "c.txt", whole + b"something that is no frame"))


def test_only_a_whole_magic_number_counts(tmp_path):
    assert texts(fl.read(write(tmp_path / "a.txt", "BZh9 is a word"))) == ["BZh9 is a word"]
    skippable = b"\x50\x2a\x4d\x18\2\0\0\0.."
    assert texts(fl.read(write(tmp_path / "b.txt", skippable + zstd.compress(b"x")))) == ["x"]


@each_codec
def test_expansion_is_limited(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("feedline.io.limits.FREE_EXPANSION_BYTES", 2**20)
    monkeypatch.setattr("feedline.io.limits.MOST_EXPANSION", 50)
    path = write(tmp_path / "a.txt", PACK[suffix]((b"a" * 1023 + b"\n") * 2**11))
    with pytest.raises(ValueError, match="expands more than the limit"):
        fl.read(path)


class TestLargeFile:
    @pytest.fixture
    def passes(self, monkeypatch):
        """Gives how many times over the large file has been decoded since the last call."""
        sizes = []

        def counting(*arguments):
            for piece in compression.decompress(*arguments):
                sizes.append(len(piece[0]))
                yield piece

        def since():
            total, sizes[:] = sum(sizes), []
            return total / len("\n".join(LINES))

        monkeypatch.setattr("feedline.io.unpacked.decompress", counting)
        return since

    def opened(self, path, encoding="utf-8"):
        write(path, zstd.compress("\n".join(LINES).encode(encoding)))
        return fl.read(path, window=4000, encoding=encoding)

    def shuffle(self, data, workers=0):
        options = {"shuffle": True, "seed": 0, "with_info": True, "workers": workers}
        with fl.Loader(data, 2000, **options) as loader:
            for batch, info in loader:
                assert batch["text"] == [LINES[index] for index in info.ids]

    def test_reading_in_order_needs_no_copy(self, tmp_path, cache_folder, passes):
        data = self.opened(tmp_path / "a.txt.zst")
        passes()
        assert [data[row]["text"] for row in range(0, 40_000, 100)] == LINES[::100]
        assert passes() < 1.1 and not (cache_folder / "unpacked").exists()

    @pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
    def test_a_shuffle_decodes_it_about_once(self, tmp_path, passes, encoding):
        data = self.opened(tmp_path / "a.txt.zst", encoding)
        passes()
        self.shuffle(data)
        assert 0.9 < passes() < 2.5
        self.shuffle(data)
        assert passes() == 0

    def test_workers_share_one_copy(self, tmp_path, cache_folder):
        self.shuffle(self.opened(tmp_path / "a.txt.zst"), workers=2)
        assert len(list((cache_folder / "unpacked").iterdir())) == 1

    def test_copies_keep_to_their_limit(self, tmp_path, cache_folder, monkeypatch):
        monkeypatch.setenv("FEEDLINE_UNPACKED_BYTES", str(30 * 10**6))
        assert self.opened(tmp_path / "a.txt.zst")[-1]["text"] == LINES[-1]
        (first,) = (cache_folder / "unpacked").iterdir()
        with pytest.warns(UserWarning, match="very slow.*FEEDLINE_UNPACKED_BYTES"):
            assert self.opened(tmp_path / "b.txt.zst")[-1]["text"] == LINES[-1]
        assert list(first.parent.iterdir()) == [first]
        os.utime(first, (0, 0))
        assert self.opened(tmp_path / "c.txt.zst")[-1]["text"] == LINES[-1]
        assert len(list(first.parent.iterdir())) == 1 and not first.exists()
