"""An open recording, from which any part can be read."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.audio import _headers as headers
from feedline.common import checks
from feedline.common.tensors import Array
from feedline.formats.media.containers import require_whole
from feedline.formats.media.media_file import MediaFile
from feedline.io import limits

_HEAD_BYTES = 512
_UNKNOWN_FRAMES = 2**63 - 1
_CHECKED_SAMPLES = 2**24
# An MP3 packet may keep its bits in earlier ones, which the decoder must have seen.
_MP3_LEAD_FRAMES = 2**14
# libsndfile seeks to the wrong place within the last page of Vorbis, which can be this long.
_VORBIS_PAGE_FRAMES = 2**18


class Sound(NamedTuple):
    """A frame is one sample of each channel."""

    frames: int
    channels: int
    rate: int
    read: Callable[[int, int], Array]
    """Gives the frames from a start to a stop, as float32 of shape (frames, channels)."""


@contextlib.contextmanager
def opened(value: Any) -> Iterator[Sound]:
    if isinstance(value, dict) and "array" in value and "sampling_rate" in value:
        yield _checked(_from_array(np.asarray(value["array"]), value["sampling_rate"]))
        return
    with MediaFile(value) as file:
        head = file.read(0, _HEAD_BYTES)
        is_wav = head[:4] == b"RIFF" and head[8:12] == b"WAVE"
        if is_wav and (pcm := headers.checked_wav(file, head)):
            yield _checked(_from_pcm16(file, pcm))
            return
        require_whole(file, head)
        with _from_libsndfile(file, head) as sound:
            yield _checked(sound)


def read_through(value: Any) -> None:
    """Decodes the whole recording in parts, to find any damage."""
    with opened(value) as sound:
        step = _CHECKED_SAMPLES // sound.channels
        for start in range(0, sound.frames, step):
            sound.read(start, min(start + step, sound.frames))


def _checked(sound: Sound) -> Sound:
    if not sound.frames:
        raise ValueError("it holds no samples")
    if sound.frames == _UNKNOWN_FRAMES:
        raise ValueError(
            "its header has no length, as when it is written to a pipe. Encode it again"
        )
    limits.require_duration(sound.frames / sound.rate)
    return sound


def _from_array(samples: Array, rate: Any) -> Sound:
    """Hugging Face's decoded form, which has the channels first."""
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
        raise TypeError(f"its array must hold floats, not {samples.dtype} of shape {samples.shape}")
    frames = np.atleast_2d(samples).T
    rate = checks.whole("sampling_rate", rate, 1)
    return Sound(len(frames), frames.shape[1], rate, lambda a, b: frames[a:b].astype(np.float32))


def _from_pcm16(file: MediaFile, pcm: headers.Pcm16) -> Sound:
    """Needs no decoder, and NumPy converts it four times as fast as libsndfile does."""

    def read(start: int, stop: int) -> Array:
        size = 2 * pcm.channels
        data = file.view(pcm.start + start * size, (stop - start) * size)
        samples = np.frombuffer(data, "<i2").astype(np.float32)
        samples *= 2**-15
        return samples.reshape(stop - start, pcm.channels)

    return Sound(pcm.frames, pcm.channels, pcm.rate, read)


@contextlib.contextmanager
def _from_libsndfile(file: MediaFile, head: bytes) -> Iterator[Sound]:
    import soundfile

    source, counted = file.for_library(), headers.counted_mp3(file, head)
    with contextlib.ExitStack() as stack:
        try:
            reader = soundfile.SoundFile(os.fsencode(source) if isinstance(source, str) else source)
        except soundfile.LibsndfileError:
            raise ValueError(
                f"it is damaged or no recording of a known format, and begins with {head[:16]!r}"
            ) from None
        frames = stack.enter_context(reader).frames
        if counted and counted.frames > frames:  # libsndfile would stop at its estimate.
            reader = stack.enter_context(soundfile.SoundFile(io.BytesIO(counted.with_length())))
            frames = reader.frames
        elif counted:
            frames = counted.frames

        def read(start: int, stop: int) -> Array:
            first = start - _MP3_LEAD_FRAMES * (reader.format == "MP3")
            if reader.subtype == "VORBIS":
                first = min(first, frames - _VORBIS_PAGE_FRAMES)
            try:
                if first := max(first, 0):
                    reader.seek(first)
                samples: Array = reader.read(stop - first, "float32", always_2d=True)
            except soundfile.LibsndfileError as error:
                raise ValueError(
                    f"the file is truncated or damaged: {error.error_string}"
                ) from None
            has_hole = reader.format == "OGG" and "reports a hole" in reader.extra_info
            if len(samples) < stop - first or has_hole:
                raise ValueError("the file is truncated or damaged: some samples are missing")
            return samples[start - first :]

        yield Sound(frames, reader.channels, reader.samplerate, read)
