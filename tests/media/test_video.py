"""`fl.video`, against a full decode by PyAV."""

import io
import random
import struct
import zlib

import av
import numpy as np
import pytest
from files import tar, write
from recordings import (
    SAMPLES,
    all_frames,
    assert_level,
    bytes_read,
    each_frame,
    film,
    needs_samples,
    sound,
)
from support import assert_same, on_each_executor, through_json

import feedline as fl
from feedline import vision as V

FILMS = {
    "B-frames": {},
    "variable rate": {"uneven": True},
    "open groups": {"x264_params": "open-gop=1:b-adapt=0:scenecut=0", "bf": "3"},
    "gradual refresh": {"x264_params": "intra-refresh=1"},
    "fragmented": {"_movflags": "frag_keyframe+empty_moov"},
    "Matroska": {"format": "matroska", "uneven": True},
    "live Matroska": {"format": "matroska", "_live": "1"},
    "transport stream": {"format": "mpegts"},
    "H.264 in AVI": {"format": "avi"},
    "MPEG-4 in AVI": {"format": "avi", "codec": "mpeg4"},
    "MPEG-2": {"format": "mpeg", "codec": "mpeg2video"},
    "VP9": {"format": "webm", "codec": "libvpx-vp9", "deadline": "realtime"},
    "HEVC": {"codec": "libx265", "x265_params": "log-level=none:pools=none"},
}


def decoded(value, **options):
    return fl.video.decode(fl.source([{"video": value}]), **options)[0]["video"]


def checksums(frames):
    return [zlib.crc32(np.ascontiguousarray(frame)) for frame in frames]


def start_of(clip, whole, stride=1):
    """Where the clip begins among the checksums of a full decode, whose frames it must equal."""
    own = checksums(clip)
    starts = [n for n in range(len(whole)) if whole[n::stride][: len(own)] == own]
    assert starts
    return starts[0]


def random_starts(value, whole, count, frames=4, stride=3):
    data = fl.video.decode(fl.source([value] * count), frames=frames, stride=stride, clip="random")
    return [start_of(clip, whole, stride) for clip in data]


@pytest.mark.parametrize("name", FILMS)
def test_clips_equal_those_frames_of_a_full_decode(name, monkeypatch):
    data = film(**FILMS[name])
    frames = all_frames(data)
    assert_same(decoded(data, frames=5, stride=2), frames[25:34:2])
    assert_same(decoded(data, frames=60), frames)
    assert_same(decoded(data, frames=9, stride=8), frames[[*range(0, 60, 8), 59]])
    assert len(set(random_starts(data, checksums(frames), 30))) > 15
    # The way of large files, which would take long to write in every format.
    monkeypatch.setattr("feedline.video._seeking._SMALL_BYTES", 0)
    assert abs(start_of(decoded(data, frames=5, stride=2), checksums(frames), 2) - 25) < 8
    assert_same(decoded(data, frames=62), frames[[*range(60), 59, 59]])
    assert len(set(random_starts(data, checksums(frames), 30))) > 12


def test_every_start_is_as_likely_whatever_the_frames_times():
    data = film(count=8, size=(16, 16), uneven=True)
    counts = np.bincount(random_starts(data, checksums(each_frame(data)), 300, 3, 2))
    assert len(counts) == 4 and counts.min() > 50


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_large_file_is_not_read_whole(format, tmp_path):
    data = film(format, "mjpeg", 900, (160, 120), bf="0", qmax="1", qmin="1", b="1G")
    assert len(data) > 2**23
    write(tmp_path / "in/a.mp4", data)
    named = fl.arrays(video=["a.mp4"]).read_files("video", root=tmp_path / "in")
    shard = fl.read(write(tmp_path / "a.tar", tar([("a.video", data)])))
    expected = decoded(data, frames=4)
    assert start_of(expected, checksums(each_frame(data))) == 448
    for files in fl.read(tmp_path / "in"), named, shard:
        clips = fl.video.decode(files, frames=4)
        assert_same(clips[0]["video"], expected)
        assert 2**15 < bytes_read(lambda: clips[0]) < len(data) / 8  # noqa: B023


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), lambda clip: np.rot90(clip, -1, (2, 3))),  # A phone held upright.
        ((0, -1, 1, 0), lambda clip: np.rot90(clip, 1, (2, 3))),
        ((-1, 0, 0, -1), lambda clip: np.rot90(clip, 2, (2, 3))),
        ((-1, 0, 0, 1), lambda clip: clip[..., ::-1]),
    ],
)
def test_rotation_is_applied(matrix, turn):
    data = bytearray(film())
    a, b, c, d = (each << 16 for each in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    assert_same(decoded(bytes(data), frames=2), turn(decoded(film(), frames=2)))
    cropped = decoded(bytes(data), frames=2, ops=[V.CenterCrop((10, 20))])
    assert_same(cropped, decoded(bytes(data), frames=2, ops=[V.CenterCrop(40)])[..., 15:25, 10:30])


def test_operations_are_those_of_images():
    ops = [V.Resize(30), V.CenterCrop(24), V.Normalize([0.4, 0.5, 0.6], [0.2] * 3)]
    frames = fl.arrays(decoded(film(), frames=4).transpose(0, 2, 3, 1).copy())
    assert_same(decoded(film(), frames=4, ops=ops), np.stack(list(V.transform(frames, ops))))


def brighter(image):
    gain = random.uniform(0.5, 2)
    return image.point(lambda level: level * gain)


@pytest.mark.filterwarnings("ignore:.*no native form")
@pytest.mark.parametrize(
    "ops",
    [
        [V.RandomResizedCrop(16), V.ColorJitter(0.5, 0.5), V.RandAugment(), V.RandomErasing(1)],
        [brighter],
    ],
    ids=["native", "python"],
)
def test_all_frames_of_a_clip_get_one_draw(ops):
    data = fl.video.decode(fl.source([film(count=1)] * 6), frames=4, ops=ops)
    loader = fl.Loader(data, 6, workers=0)
    clips = [clip for _ in range(2) for batch in loader for clip in batch]
    assert all((clip == clip[0]).all() for clip in clips) and len(set(checksums(clips))) == 12


def test_a_film_whose_size_changes_keeps_that_of_the_clips_first_frame():
    first, second = film("mpegts", count=5), film("mpegts", count=5, size=(32, 32))
    clip = decoded(first + second, frames=10)
    assert clip.shape == (10, 3, 48, 64)
    assert_same(clip[:5], all_frames(first))


@on_each_executor
def test_clips_are_the_same_on_any_executor_and_resume(how, tmp_path):
    for number in range(6):
        write(tmp_path / f"{number % 2}/{number}.mp4", film(uneven=number > 2))
    data = fl.video.decode(fl.read(tmp_path), frames=3, clip="random", ops=[V.RandomCrop(9)])
    first = fl.Loader(data, 2, shuffle=True, workers=0)
    next(batches := iter(first))
    state, expected = through_json(first.state_dict()), [*batches, *first]
    with fl.Loader(data, 2, shuffle=True, **how) as loader:
        loader.load_state_dict(state)
        assert_same([*loader, *loader], expected)
    assert len({clip.tobytes() for batch in expected for clip in batch["video"]}) == 10


def test_streams_and_structs(tmp_path):
    shard = write(tmp_path / "a.tar", tar([("a.mp4", film()), ("a.cls", b"3")]))
    batch = next(iter(fl.Loader(fl.video.decode(fl.read(shard, stream=True), "mp4", frames=2), 1)))
    assert_same(batch["mp4"][0], decoded({"bytes": film(), "path": "a.mp4"}, frames=2))
    assert batch["cls"].tolist() == [3]


@pytest.mark.parametrize(
    "options", [{}, {"format": "matroska"}, {"format": "avi"}, FILMS["fragmented"]], ids=str
)
def test_a_truncated_or_damaged_file_is_an_error_with_its_path(options, tmp_path):
    data = film(**options)
    key = data.index(b"\x65\x88", data.index(b"x264"))  # The start of the first frame.
    damaged = data[: key + 200] + bytes(300) + data[key + 500 :]
    bad = [b"", data[:40], data[: len(data) * 9 // 10], b"<html>" * 99, damaged]
    for number, each in enumerate([*bad, data]):
        write(tmp_path / f"{number}.mp4", each)
    clips = fl.video.decode(fl.read(tmp_path), frames=58)
    for number in range(len(bad)):
        with pytest.raises(ValueError, match=f"{number}.mp4.*(empty|truncated|damaged)"):
            clips[number]
    with fl.Loader(clips, 6, on_error=fl.Skip(5), valid=False, workers=0) as loader:
        assert_same(next(iter(loader))["video"][-1], all_frames(data)[1:59])
        assert len(loader.stats().skipped) == 5


def test_a_transport_stream_that_ends_within_a_packet_is_truncated():
    with pytest.raises(ValueError, match="truncated"):
        decoded(film("mpegts")[:-9], frames=1)


def test_a_playlist_is_not_followed(tmp_path):
    write(tmp_path / "a.ts", film("mpegts"))
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\na.ts\n#EXT-X-ENDLIST\n"
    for name, text in ("a.m3u8", playlist), ("a.mp4", "ffconcat version 1.0\nfile a.ts\n"):
        with pytest.raises(ValueError, match="no film of a known format"):
            decoded(write(tmp_path / name, text), frames=1)


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_tags_that_are_not_utf_8_do_no_harm(format, tmp_path):
    good = film(format, title="????")
    latin = good.replace(b"????", "été!".encode("latin-1"))
    assert latin != good
    for value in latin, write(tmp_path / "a", latin):
        assert_same(decoded(value, frames=3), decoded(good, frames=3))


def test_limits():
    long = bytearray(film("matroska"))
    struct.pack_into(">d", long, long.index(b"\x44\x89\x88") + 3, 25 * 3600e3)
    with pytest.raises(ValueError, match="25.0 hours, and the limit is 24"):
        decoded(long, frames=1)
    with av.open(large := io.BytesIO(), "w", format="avi") as container:
        picture = {"width": 8200, "height": 8200, "pix_fmt": "monob"}
        video = container.add_stream("png", 25, {"compression_level": "1"}, **picture)
        frame = av.VideoFrame(8200, 8200, "monob")
        frame.planes[0].update(bytes(frame.planes[0].buffer_size))
        container.mux(video.encode(frame) + video.encode())
    with pytest.raises(ValueError, match="8200 x 8200 pixels, and the limit"):
        decoded(large.getvalue(), frames=1)
    with pytest.raises(ValueError, match="the clip holds 8.6 GiB"):
        decoded(film(), frames=10**6)


@pytest.mark.parametrize(
    ("value", "options", "error", "message"),
    [
        (b"", {"frames": 0}, ValueError, "frames must be at least 1"),
        (b"", {"stride": 1.5}, TypeError, "stride must be an integer"),
        (b"", {"clip": "first"}, ValueError, "clip must be one of"),
        (b"", {"field": "mp4"}, KeyError, r"the fields are \['video'\]"),
        (sound("ogg"), {}, ValueError, "it holds no video"),
        (np.zeros((2, 3)), {}, TypeError, "a file's bytes or path"),
    ],
    ids=range(6),
)
def test_bad_arguments(value, options, error, message):
    with pytest.raises(error, match=message):
        decoded(value, **{"frames": 1, **options})


def test_memory_and_descriptors_stay_level_over_ten_thousand_files(tmp_path):
    good = film(codec="mpeg4", count=2, size=(16, 16))
    values = [write(tmp_path / "a.mp4", good), good] * 249 + [
        good,
        write(tmp_path / "b", good[:-9]),
    ]
    data = fl.video.decode(fl.source(values), frames=2)
    assert_level(data)


@needs_samples
@pytest.mark.parametrize(
    "name",
    ["1/VID_20191220_170832.mp4", *(f"2/movie-hello.{s}" for s in ("mp4", "avi", "mpeg", "ogg"))],
)
def test_real_films(name):
    path = SAMPLES / f"movie{name}"
    try:
        whole = checksums(each_frame(path.read_bytes()))
    except av.InvalidDataError:  # PyAV 19 rejects the empty packets in the Ogg file's sound.
        assert path.suffix == ".ogg"
        with pytest.raises(ValueError, match="truncated or damaged"):
            decoded(path, frames=4)
        return
    assert checksums(decoded(path, frames=4, stride=3)) == whole[(len(whole) - 10) // 2 :: 3][:4]
    random_starts(path, whole, 2)
