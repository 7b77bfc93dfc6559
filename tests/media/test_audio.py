"""`fl.audio`, against soundfile and soxr on whole files."""

import io
import os
import struct

import av
import datasets
import numpy as np
import pytest
import soundfile
import soxr
from files import json_lines, tar, write
from recordings import (
    SAMPLES,
    SOUNDS,
    SPEECH,
    assert_level,
    bytes_read,
    needs_samples,
    needs_speech,
    samples,
    signal,
    sound,
)
from support import assert_same, on_each_executor, through_json

import feedline as fl


def decoded(value, **options):
    return fl.audio.decode(fl.source([{"audio": value}]), **options)[0]["audio"]


def assert_close(actual, expected, tolerance=2e-6):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, 0, tolerance)


def start_of(part, whole, tolerance=1e-5):
    """Where the part lies in the whole, which it must equal."""
    windows = np.lib.stride_tricks.sliding_window_view(whole, len(part))
    loudest = int(np.abs(part).argmax())
    starts = np.flatnonzero(np.abs(windows[:, loudest] - part[loudest]) < tolerance)
    (start,) = [start for start in starts if np.abs(windows[start] - part).max() < tolerance]
    return start


def piped_mp3(**options):
    """Without the first packet that states the length, as FFmpeg writes to a pipe."""
    stream, wave = io.BytesIO(), signal(88200)
    wave[20000:] *= 1e-4
    with av.open(stream, "w", format="mp3", options={"write_xing": "0"}) as container:
        audio = container.add_stream("libmp3lame", 44100, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave.T, format="fltp", layout="mono")
        frame.sample_rate = 44100
        container.mux(audio.encode(frame) + audio.encode())
    return stream.getvalue()


@pytest.mark.parametrize("kind", SOUNDS)
def test_each_format_gives_the_samples_of_the_libraries(kind, tmp_path):
    data = sound(kind, 0.5, 48000, 2)
    expected = samples(data)
    for value in data, write(tmp_path / f"a.{kind}", data), str(tmp_path / f"a.{kind}"):
        assert_close(decoded(value, mono=False), expected)
        assert_close(decoded(value), expected.mean(1))
        assert fl.audio.durations([value]).tolist() == [0.5]
    assert_close(decoded(data, rate=22050, mono=False), soxr.resample(expected, 48000, 22050))
    assert_close(decoded(data, rate=16000), soxr.resample(expected.mean(1), 48000, 16000))
    assert decoded(sound(kind), mono=False).shape == (16000, 1)


@pytest.mark.parametrize(("rate", "to"), [(44100, 16000), (8000, 16000), (22050, 16001)])
def test_no_sample_is_lost_or_added_by_resampling(rate, to):
    for frames in range(1, 40):
        wave = signal(frames)[:, 0]
        value = {"array": wave, "sampling_rate": rate}
        assert_close(decoded(value, rate=to), soxr.resample(wave, rate, to))


@pytest.mark.parametrize("kind", SOUNDS)
@pytest.mark.parametrize("rate", [None, 11025, 48000])
def test_a_crop_equals_that_part_of_the_whole(kind, rate):
    data = sound(kind, 3, 24000)
    whole, length = decoded(data, rate=rate), round(0.2 * (rate or 24000))
    tolerance = 2e-3 if kind == "opus" else 1e-5
    assert start_of(decoded(data, rate=rate, seconds=0.2), whole) == 0
    centre = decoded(data, rate=rate, seconds=0.2, crop="center")
    assert (
        len(centre) == length and start_of(centre, whole, tolerance) == (len(whole) - length) // 2
    )
    starts = [start_of(crop, whole, tolerance) for crop in random_crops(data, 12, 0.2, rate)]
    # The same draws, made where nothing has to seek.
    in_memory = {"array": whole, "sampling_rate": rate or 24000}
    assert starts == [start_of(crop, whole) for crop in random_crops(in_memory, 12, 0.2)]
    assert len(set(starts)) == 12


def random_crops(value, count, seconds, rate=None):
    files = fl.source([{"audio": value}] * count)
    return [
        row["audio"] for row in fl.audio.decode(files, rate=rate, seconds=seconds, crop="random")
    ]


def test_crops_of_a_long_vorbis_file_are_right_up_to_its_end():
    whole = samples(data := sound("ogg", 12, 44100))
    expected = random_crops({"array": whole, "sampling_rate": 44100}, 100, 0.01)
    assert max(start_of(crop, whole) for crop in expected) > len(whole) - 9000  # The last page.
    assert_close(np.stack(random_crops(data, 100, 0.01)), np.stack(expected), 0)


def test_every_start_is_as_likely():
    ramp = {"array": np.arange(8.0), "sampling_rate": 1}
    crops = fl.audio.decode(fl.source([{"audio": ramp}] * 2000), seconds=4, crop="random")
    counts = np.bincount([int(row["audio"][0]) for row in crops])
    assert len(counts) == 5 and counts.min() > 340


@pytest.mark.parametrize("options", [{"rate": 8000}, {}, {"mono": False}])
def test_a_short_file_is_padded_at_its_end(options):
    files = fl.arrays([sound(seconds=1.5), sound(seconds=0.5, rate=16000)])
    data = fl.audio.decode(files, seconds=1, crop="random", **options)
    short = decoded(sound(seconds=0.5), **options)
    for batch in fl.Loader(data, 2, workers=0, shuffle=False):
        assert batch.shape == (2, 2 * len(short), *short.shape[1:])
        assert_close(batch[1], np.concatenate([short, 0 * short]), 0)


def test_all_kinds_of_data_give_the_same_samples(tmp_path):
    files = [sound("flac", 0.1 * n) for n in (1, 2, 3)]
    paths = [str(write(tmp_path / f"in/{n % 2}/{n}.flac", d)) for n, d in enumerate(files)]
    records = ({"path": path, "name": os.path.relpath(path, tmp_path)} for path in paths)
    manifest = fl.read(write(tmp_path / "a.jsonl", json_lines(records)))
    shard = write(tmp_path / "a.tar", tar((f"{n}.flac", d) for n, d in enumerate(files)))
    structs = [{"bytes": data, "path": "gone.flac"} for data in files]
    hub = datasets.Dataset.from_dict({"audio": structs})
    hub.to_parquet(tmp_path / "a.parquet")
    for data, field in [
        (fl.arrays(audio=files), "audio"),
        (fl.zip(fl.arrays(files), fl.arrays(np.arange(3))), 0),
        (fl.read(tmp_path / "in").select([0, 2, 1]), "audio"),
        (manifest, "path"),
        (manifest.read_files("name", root=tmp_path, into="audio"), "audio"),
        (manifest.read_files("path").map(lambda row: {"audio": row["path"] + b""}), "audio"),
        (fl.read(shard), "flac"),
        (fl.read(tmp_path / "a.parquet"), "audio"),
        (fl.table(hub), "audio"),
        (fl.source([{"audio": {"bytes": None, "path": path}} for path in paths]), "audio"),
        (
            fl.source([{"audio": {"array": samples(d), "sampling_rate": 16000}} for d in files]),
            "audio",
        ),
    ]:
        for each in data, data.stream():
            found = fl.Loader(fl.audio.decode(each, field), 1, workers=0)
            assert_same([batch[field][0] for batch in found], list(map(samples, files)))
        assert fl.audio.durations(data, field).tolist() == [0.1, 0.2, 0.3]
    streamed = fl.Loader(fl.audio.decode(fl.read(shard, stream=True), "flac"), 1)
    assert_same([batch["flac"][0] for batch in streamed], list(map(samples, files)))


@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_durations_and_crops_read_little_of_a_long_file(kind, tmp_path):
    data = sound(kind, 120)
    write(tmp_path / f"in/a.{kind}", data)
    named = fl.arrays(audio=[f"a.{kind}"]).read_files("audio", root=tmp_path / "in")
    shard = fl.read(write(tmp_path / "a.tar", tar([("a.audio", data), ("a.txt", b"words")])))
    expected = decoded(data, seconds=1, crop="center")
    for files in fl.read(tmp_path / "in"), named.permute(0), fl.concat(shard, shard).select([1]):
        crops = fl.audio.decode(fl.mix({"a": files}), seconds=1, crop="center")
        assert fl.audio.durations(files).tolist() == [120]
        assert_close(crops[0]["audio"], expected, 0)
        assert bytes_read(lambda: fl.audio.durations(files)) < len(data) / 20  # noqa: B023
        assert bytes_read(lambda: crops[0]) < len(data) / 5  # noqa: B023
    assert named[0]["audio"] == shard[0]["audio"] == data


@on_each_executor
def test_crops_are_the_same_on_any_executor_and_resume(how):
    files = fl.arrays([sound(kind) for kind in SOUNDS] * 2)
    data = fl.audio.decode(files, rate=8000, seconds=0.1, crop="random")
    first = fl.Loader(data, 4, shuffle=True, workers=0)
    next(batches := iter(first))
    state, expected = through_json(first.state_dict()), [*batches, *first]
    with fl.Loader(data, 4, shuffle=True, **how) as loader:
        loader.load_state_dict(state)
        assert_same([*loader, *loader], expected)
    assert len({row.tobytes() for batch in expected for row in batch}) == 20
    with pytest.raises(ValueError, match="cannot follow a random crop"):
        data.cache()


def test_durations_keep_a_weighted_mix_within_a_budget():
    corpora = {
        "calls": fl.arrays(audio=[sound(seconds=n / 10, rate=8000) for n in range(1, 11)]),
        "books": fl.arrays(audio=[sound("flac", n / 4, 22050) for n in range(2, 8)]),
    }
    mixed = fl.mix(corpora, {"calls": 3, "books": 1}, 80, "corpus")
    budget = fl.Budget(4.0, fl.audio.durations(mixed.map(dict)))
    data, collate = fl.audio.decode(mixed, rate=1000), fl.Collate(pad_value=0)
    batches = list(fl.Loader(data, budget, shuffle=True, collate=collate, workers=0))
    sizes = [batch["audio"].size for batch in batches]
    names = [name for batch in batches for name in batch["corpus"]]
    assert max(sizes) <= 4000 and np.mean(sizes) > 2500
    assert 0.65 < names.count("calls") / len(names) < 0.85
    with pytest.raises(ValueError, match="Select from each dataset"):
        fl.audio.durations(mixed.select([0, 1]))


@pytest.mark.parametrize("options", [{"b": "128k"}, {"b": "96k", "abr": "1"}, {"flags": "+qscale"}])
def test_an_mp3_file_that_states_no_length_is_read_to_its_end(options):
    data = piped_mp3(**options)
    with av.open(io.BytesIO(data)) as container:
        expected = np.concatenate([f.to_ndarray()[0] for f in container.decode(audio=0)])
    found = decoded(data + b"TAG" + bytes(125))
    assert len(expected) - 529 <= len(found) == round(fl.audio.durations([data])[0] * 44100)
    assert_close(found, expected[-len(found) :], 1e-4)
    with pytest.raises(ValueError, match="truncated"):
        decoded(data[:-10])
    with pytest.raises(ValueError, match="damaged at byte"):
        decoded(data[:5000] + b"\1" * 1500 + data[6500:])


def test_unusual_wav_headers():
    data = sound()
    extra = (
        data[:36] + b"LIST" + struct.pack("<I", 1001) + bytes(1002) + data[36:] + b"id3 \0\0\0\0"
    )
    piped = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    for each in extra, piped:
        assert_close(decoded(each), samples(data), 0)


@pytest.mark.parametrize("kind", SOUNDS)
def test_a_truncated_or_damaged_file_is_an_error_with_its_path(kind, tmp_path):
    data = sound(kind, 4)
    middle = len(data) // 2
    bad = [b"", data[:30], data[:middle], data[:-50], b"<html>" * 99]
    bad += [data[:middle] + bytes(900) + data[middle + 900 :]] * ("wav" not in kind)
    for number, each in enumerate([*bad, data]):
        write(tmp_path / f"{number}.{kind}", each)
    sounds = fl.audio.decode(fl.read(tmp_path))
    for number in range(len(bad)):
        with pytest.raises(ValueError, match=f"{number}.{kind}.*(empty|truncated|damaged)"):
            sounds[number]
    with fl.Loader(sounds, 8, on_error=fl.Skip(9), valid=False, workers=0) as loader:
        assert_close(next(iter(loader))["audio"][-1], samples(data))
        assert len(loader.stats().skipped) == len(bad)
    with pytest.raises(ValueError, match=f"0.{kind}.*empty"):
        fl.audio.durations(fl.read(tmp_path))


def test_a_path_in_a_manifest_is_named_in_the_error(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    write(tmp_path / "cut.wav", sound()[:-2])
    rows = fl.read(write(tmp_path / "a.csv", "audio,n\ngone.wav,1\npipe.wav,2\ncut.wav,3\n"))
    data = fl.audio.decode(rows.read_files("audio", root=tmp_path))
    for row, problem in enumerate(["gone.*No such file", "pipe.*not a regular", "cut.*truncated"]):
        with pytest.raises(ValueError, match=f"{tmp_path}/{problem}") as caught:
            data[row]
        assert f"a.csv, row {row}" in str(caught.value)
    with pytest.raises(ValueError, match="gone.wav.*root=folder"):
        fl.audio.decode(rows)[0]


def test_limits(tmp_path):
    def sparse(rate, size):
        header = sound()[:24] + struct.pack("<II", rate, 2 * rate) + sound()[32:40]
        path = write(tmp_path / f"{rate}.wav", header + struct.pack("<I", size))
        os.truncate(path, 44 + size)
        return path

    with pytest.raises(ValueError, match="100.wav.* 25.0 hours, and the limit is 24"):
        decoded(sparse(100, 25 * 3600 * 200), seconds=1)
    with pytest.raises(ValueError, match="over the limit of 4 GiB.*seconds="):
        decoded(large := sparse(48000, 3 * 2**30))
    assert not decoded(large, seconds=1, crop="center").any()
    with pytest.raises(ValueError, match="rate of 2 Hz"):
        decoded(sparse(2, 100), rate=16000)


@pytest.mark.parametrize(
    ("value", "options", "error", "message"),
    [
        (b"", {"rate": 0}, ValueError, "rate must be at least 1"),
        (b"", {"rate": 16e3}, TypeError, "rate must be an integer"),
        (b"", {"seconds": "3"}, TypeError, "seconds must be a number"),
        (b"", {"seconds": float("nan")}, ValueError, "seconds must be from"),
        (b"", {"seconds": 1e-5, "rate": 8000}, ValueError, "from one sample"),
        (b"", {"crop": "random"}, ValueError, "as in seconds=5"),
        (b"", {"crop": "middle", "seconds": 1}, ValueError, "crop must be one of"),
        (b"", {"field": "wav"}, KeyError, r"the fields are \['audio'\]"),
        (3, {}, TypeError, "sample 0: it must be a file's bytes or path, not 3"),
        ("http://127.0.0.1:9/a.wav", {}, TypeError, "read_files"),
        ({"array": [1, 2], "sampling_rate": 8}, {}, TypeError, "must hold floats"),
    ],
)
def test_bad_arguments(value, options, error, message):
    with pytest.raises(error, match=message):
        decoded(value, **options)


def test_durations_refuses_what_has_no_headers():
    files = fl.arrays(audio=[sound()])
    with pytest.raises(TypeError, match="before decode"):
        fl.audio.durations(fl.audio.decode(files))
    with pytest.raises(TypeError, match="needs indexable data"):
        fl.audio.durations(files.stream())


def test_memory_and_descriptors_stay_level_over_ten_thousand_files(tmp_path):
    files = [sound(kind, 0.01) for kind in ("wav", "wav", "flac", "mp3")] + [b"RIFF" * 9]
    paths = [str(write(tmp_path / f"{n}.wav", data)) for n, data in enumerate(files)]
    data = fl.audio.decode(
        fl.arrays(paths[:4] * 124 + paths[:3] + paths[4:]), rate=8000, seconds=0.01
    )
    assert_level(data)


@needs_speech
def test_real_speech_in_batches_by_duration():
    files = fl.read(SPEECH, columns=["audio", "path"]).select(slice(0, None, 4))
    seconds = fl.audio.durations(files)
    assert seconds.tolist() == [soundfile.info(path).duration for path in files.column("path")]
    collate = fl.Collate(fields={"audio": fl.Field(pad_value=0, lengths="length")})
    data, count = fl.audio.decode(files, rate=16000), 0
    for batch in fl.Loader(data, fl.Budget(80, seconds), shuffle=True, collate=collate, workers=0):
        assert batch["audio"].size <= 80 * 16000
        for row, length, path in zip(batch["audio"], batch["length"], batch["path"]):
            expected = soxr.resample(soundfile.read(path, dtype="float32")[0], 8000, 16000)
            assert_close(row[:length], expected, 0)
            count += 1
    assert count == len(files) > 100


@needs_samples
def test_real_recordings_in_three_formats():
    files = fl.read(SAMPLES / "audio?", columns=["audio", "label"])
    assert files.classes == ["audio1", "audio2"] and len(files) == 6
    crops = fl.audio.decode(files, rate=16000, seconds=1, crop="random")
    for file, crop, seconds in zip(files, crops, fl.audio.durations(files)):
        whole, rate = soundfile.read(file["audio"], dtype="float32")
        assert len(whole) == round(seconds * rate)
        start_of(crop["audio"], soxr.resample(whole, rate, 16000))
