"""Writes the recordings and films that the tests share, and finds Debian's real ones."""

import fractions
import functools
import io
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import soundfile

import feedline as fl

SPEECH = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
SAMPLES = Path("/usr/share/forensics-samples/original-files")
needs_speech = pytest.mark.skipif(not SPEECH.exists(), reason="needs asterisk-core-sounds-en-wav")
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs forensics-samples-files")

SOUNDS = {
    "wav": ("WAV", "PCM_16"),
    "24.wav": ("WAVEX", "PCM_24"),
    "flac": ("FLAC", "PCM_16"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
}


def signal(frames, channels=1):
    """A rising tone in noise, so that no two parts are alike."""
    phase = np.linspace(10, 10 + frames**0.5 / 3, frames)[:, None] ** 2 + np.arange(channels)
    noise = np.random.default_rng(frames).normal(0, 0.02, (frames, channels))
    return (0.4 * np.sin(phase) + noise).astype(np.float32)


@functools.cache
def sound(kind="wav", seconds=1.0, rate=16000, channels=1):
    stream, (format, subtype) = io.BytesIO(), SOUNDS[kind]
    soundfile.write(stream, signal(round(seconds * rate), channels), rate, subtype, format=format)
    return stream.getvalue()


def samples(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


@functools.cache
def film(format="mp4", codec="libx264", count=60, size=(64, 48), uneven=False, title="", **options):
    """A texture that moves a pixel in each frame. Options that start with _ are the muxer's."""
    stream, rng = io.BytesIO(), np.random.default_rng(count)
    muxing = {name[1:]: value for name, value in options.items() if name[0] == "_"}
    coding = {name.replace("_p", "-p"): value for name, value in options.items() if name[0] != "_"}
    cells = rng.integers(0, 256, (size[1] // 4 + 1, (size[0] + count) // 4 + 1, 3), np.uint8)
    texture = cells.repeat(4, 0).repeat(4, 1)[: size[1]]
    steps = rng.choice([1, 1, 2, 7], count) if uneven else np.ones(count, int)
    with av.open(stream, "w", format=format, options=muxing) as container:
        coding = {"g": "12", "bf": "2", "threads": "1", **coding}
        pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        video = container.add_stream(
            codec, 25, coding, width=size[0], height=size[1], pix_fmt=pixel_format
        )
        if title:
            container.metadata["title"] = video.metadata["title"] = title
        for number, time in enumerate((np.cumsum(steps) - steps[0]).tolist()):
            pixels = np.ascontiguousarray(texture[:, number : number + size[0]])
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = time, fractions.Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return stream.getvalue()


def each_frame(data):
    """A full decode, as C x H x W."""
    with av.open(io.BytesIO(data)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        codec = container.streams.video[0].codec_context
        for packet in *packets, None:
            for frame in codec.decode(packet):
                yield frame.to_ndarray(format="rgb24").transpose(2, 0, 1)


def all_frames(data):
    return np.stack(list(each_frame(data)))


def assert_level(data):
    """Memory and descriptors do not grow in twenty epochs of 500 files, of which one is bad."""
    loader = fl.Loader(data, 10, workers=0, on_error=fl.Skip(1), with_info=True)
    process, levels = psutil.Process(), []
    for _ in range(22):
        assert sum(info.valid.sum() for _, info in loader) == 499
        levels.append((process.num_fds(), process.memory_info().rss))
    assert levels[-1][0] <= levels[1][0] and levels[-1][1] - levels[1][1] < 2**22


def bytes_read(work):
    """How much this thread reads from files. The process's count takes in workers as they end."""

    def total():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = total()
    work()
    return total() - before
