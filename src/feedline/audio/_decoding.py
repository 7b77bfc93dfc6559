"""The decoder for recordings, and the scan of their durations."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, overload

import numpy as np

from feedline.audio._sound import Sound, opened
from feedline.batch.columns import Columns, DeferredColumn, Record, samples_of
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.datasets.dataset import Dataset
from feedline.datasets.decoding import Decode, Decoder, EncodedRows
from feedline.datasets.documents import field_of
from feedline.datasets.mixed import Mix
from feedline.datasets.scan import scan
from feedline.datasets.source import Mapped, Source
from feedline.formats.media.media_file import attempt
from feedline.formats.media.unread import left_unread
from feedline.io import limits
from feedline.streams.combine import as_node, as_public
from feedline.streams.stream import Stream

# soxr's filter reaches about 100 samples to each side, at the lower of the two rates.
_FILTER_REACH = 256
_MOST_RATIO = 1000


@overload
def decode(ds: Dataset, field: Any = "audio", **options: Any) -> Dataset: ...
@overload
def decode(ds: Stream, field: Any = "audio", **options: Any) -> Stream: ...
@overload
def decode(ds: object, field: Any = "audio", **options: Any) -> Dataset | Stream: ...
def decode(  # type: ignore[misc]
    ds: Any,
    field: Any = "audio",
    *,
    rate: int | None = None,
    mono: bool = True,
    seconds: float | None = None,
    crop: Literal["center", "random"] | None = None,
) -> Dataset | Stream:
    """The dataset or stream with one field turned into float32 samples, lazily.

    ds: the dataset or stream.
    field: a key or tuple index. It holds the bytes or paths of WAV, FLAC, Ogg, Opus or MP3 files,
        or Hugging Face audio structs.
    rate: resample to this many samples a second. Without it, each file keeps its own.
    mono: average the channels, for the shape (samples,). Otherwise it is (samples, channels).
    seconds: decode only this much. A shorter file is padded with zeros at its end.
    crop: where those seconds lie: "center", "random", or None for the start.
    """
    checks.one_of("crop", crop, (None, "center", "random"))
    rate = None if rate is None else checks.whole("rate", rate, 1)
    if seconds is not None:
        seconds = _checked_seconds(seconds, rate)
    elif crop:
        raise ValueError(f"{crop=} needs the length of the crop, as in seconds=5")
    checks.needs("soundfile", "fl.audio")
    if rate:
        checks.needs("soxr", "resampling")
    node = left_unread(as_node(ds), field)
    decoder = _Samples(field, _Recipe(rate, checks.flag("mono", mono), seconds, crop))
    return as_public(node.transformed(Decode(node, decoder)))


def durations(ds: Any, field: Any = "audio") -> Array | dict[str, Any]:
    """Each row's duration in seconds, from the files' headers, as `fl.Budget` takes them.

    A mix has other rows in every epoch, so it gives a dict with the durations of each dataset.

    ds: an indexable dataset, before `decode`.
    field: as for `decode`.
    """
    if not isinstance(node := as_node(ds), Source):
        raise TypeError(
            "durations needs indexable data. For a stream, decode it and give fl.Budget the "
            "field's name, with a limit in samples"
        )
    checks.needs("soundfile", "fl.audio")
    if any((each.name, each.writes) == (_Samples.name, field) for each in node.transforms()):
        raise TypeError("durations reads the files' headers. Give it the dataset before decode")
    return _durations(node, field)


def _durations(node: Source, field: Any) -> Array | dict[str, Any]:
    if node.traits.moves_rows:
        return {name: _durations(part, field) for name, part in _mixed_parts(node).items()}
    unread = left_unread(node.narrowed(field), field)
    assert isinstance(unread, Source)

    def seconds_of(rows: object, columns: Columns) -> Array:
        if isinstance(columns, Record):  # The other fields need not be copied.
            columns = columns.fields[columns.layout.keys.index(field)]
        return np.array([field_of(sample, field) for sample in samples_of(columns)], np.float64)

    measured = unread.transformed(Decode(unread, _Durations(field)))
    return np.concatenate([np.empty(0), *scan(measured, "durations", seconds_of, is_located=True)])


def _mixed_parts(node: Source) -> dict[str, Source]:
    """A mix's datasets, each with the transforms that follow the mix."""
    if isinstance(node, Mapped):
        parts = _mixed_parts(node.inputs[0])
        return {name: part.transformed(node.transform) for name, part in parts.items()}
    if not isinstance(node, Mix):
        raise ValueError(
            "durations cannot follow a selection or a join of a mix, whose rows change every "
            "epoch. Select from each dataset, and then mix them"
        )
    return dict(zip(node.names, node.inputs))


def _checked_seconds(seconds: Any, rate: int | None) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds must be a number, not {checks.brief(seconds)}")
    if not 0 < (value := float(seconds)) <= limits.MOST_SECONDS or (rate and value * rate < 1):
        raise ValueError(f"seconds must be from one sample up to 24 hours, not {seconds}")
    return value


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Makes one row's samples."""

    rate: int | None
    mono: bool
    seconds: float | None
    crop: str | None

    def part(self, value: Any, word: int) -> tuple[Array, int]:
        """The samples, and their number once padded. `word` is a random uint64."""
        with opened(value) as sound:
            rate = self.rate or sound.rate
            if not 1 / _MOST_RATIO <= rate / sound.rate <= _MOST_RATIO:
                raise ValueError(f"its rate of {sound.rate:,} Hz is too far from {rate:,} Hz")
            total = (2 * sound.frames * rate + sound.rate) // (2 * sound.rate)
            length = total if self.seconds is None else round(self.seconds * rate)
            if 4 * sound.channels * length * max(sound.rate / rate, 1) > limits.MOST_BLOCK_BYTES:
                raise ValueError(
                    f"{length / rate:,.0f} s of it are over the limit of 4 GiB of samples. "
                    "Decode a part, with seconds="
                )
            spare = max(total - length, 0)
            start = {None: 0, "center": spare // 2, "random": word * (spare + 1) >> 64}[self.crop]
            samples = self._resampled(sound, rate, start, min(start + length, total))
        return samples, length

    def padded(self, value: Any, word: int) -> Array:
        samples, length = self.part(value, word)
        if len(samples) == length:
            return samples
        return np.pad(samples, [(0, length - len(samples))] + [(0, 0)] * (samples.ndim - 1))

    def _resampled(self, sound: Sound, rate: int, start: int, stop: int) -> Array:
        """The samples from `start` to `stop` that resampling the whole recording would give."""
        if rate == sound.rate:
            return self._mixed(sound.read(start, stop))
        import soxr

        # Reading begins at a moment when both rates have a sample, which comes once in a period.
        common = math.gcd(rate, sound.rate)
        period_in, period_out = sound.rate // common, rate // common
        reach = _FILTER_REACH * -(-rate // sound.rate)
        periods = max(start - reach, 0) // period_out
        last = min(-(-(stop + reach) * period_in // period_out), sound.frames)
        samples = self._mixed(sound.read(periods * period_in, last))
        resampled: Array = soxr.resample(samples, sound.rate, rate)
        return resampled[start - periods * period_out : stop - periods * period_out]

    def _mixed(self, frames: Array) -> Array:
        if not self.mono:
            return frames
        first, *others = frames.T  # NumPy's mean is slow along so short an axis.
        mixed: Array = sum(others, first) / (1 + len(others)) if others else first
        return mixed


class _Samples(Decoder):
    name = "audio.decode"

    def __init__(self, field: Any, recipe: _Recipe) -> None:
        self.fields, self._recipe = [field], recipe
        self.varies = "a random crop" if recipe.crop == "random" else None

    def decode(self, encoded: EncodedRows) -> Mapping[Any, Columns]:
        recipe, ((field, values),) = self._recipe, encoded.values.items()
        rows = list(enumerate(zip(values, encoded.keys.words(1)[:, 0].tolist())))
        if not (recipe.seconds and recipe.rate and recipe.mono):
            return {field: [attempt(encoded, row, recipe.padded, *each) for row, each in rows]}

        def write(out: Array, slots: Ids) -> None:
            for (row, each), slot in zip(rows, slots.tolist()):
                samples, _ = attempt(encoded, row, recipe.part, *each)
                out[slot, : len(samples)] = samples
                out[slot, len(samples) :] = 0

        shape = len(rows), round(recipe.seconds * recipe.rate)
        return {field: DeferredColumn(shape, np.dtype(np.float32), write)}


class _Durations(Decoder):
    name = "audio.durations"

    def __init__(self, field: Any) -> None:
        self.fields = [field]

    def decode(self, encoded: EncodedRows) -> Mapping[Any, Columns]:
        ((field, values),) = encoded.values.items()
        return {field: [attempt(encoded, row, _seconds, each) for row, each in enumerate(values)]}


def _seconds(value: Any) -> float:
    with opened(value) as sound:
        return sound.frames / sound.rate
