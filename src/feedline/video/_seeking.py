"""Finds the frames of a clip, and decodes as few others as it can.

Packets are read first, which is cheap. Their times then tell which are shown in the clip.
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from feedline.video._film import Film, Frame, Packet

_SMALL_BYTES = 2**23
"""Up to this size all of a film's packets are read, which places a clip by count, not by time."""
# No codec lets more frames than this be stored ahead of one that is shown before them.
_MOST_REORDERED = 16
# In HEVC, a frame that is marked as no reference may still be one for another layer.
_SKIPPABLE = ("h264", "mpeg1video", "mpeg2video")


class Clip(NamedTuple):
    """Which frames are wanted."""

    frames: int
    stride: int
    place: Callable[[int], int]
    """Given how many frames the film has beyond the clip's span, the number of the first."""

    @property
    def span(self) -> int:
        return (self.frames - 1) * self.stride + 1

    def first(self, count: int) -> int:
        return self.place(max(count - self.span, 0))

    def numbers(self, first: int, count: int) -> list[int]:
        """Moved back to fit into `count` frames. If it cannot fit, the last one is repeated."""
        first = max(min(first, count - self.span), 0)
        return [min(first + step * self.stride, count - 1) for step in range(self.frames)]


def frames_of(film: Film, clip: Clip) -> list[Frame]:
    if film.size <= _SMALL_BYTES:
        packets = list(film.packets())
        first = clip.first(len(times := _times(packets)))
        frames = _by_time(film, packets, times, clip, first)
        return frames or _by_count(film, lambda: packets, clip, first)
    start, length, count = _extent(film)
    number = clip.first(count)
    time = start + math.ceil((number - 0.5) * length / count)
    packets = _packets_around(film, clip, time, start)
    first = bisect.bisect_left(times := _times(packets), time)
    frames = _by_time(film, packets, times, clip, first)
    with contextlib.suppress(ValueError):
        frames = frames or _by_count(film, lambda: packets, clip, first, least=clip.span)
    # A keyframe may not be enough to begin at, as with H.264's gradual refresh.
    return frames or _by_count(film, film.packets, clip, number)


def _timed(packets: Iterable[Packet]) -> Iterator[tuple[int, Packet]]:
    """A packet without a time gets that of the one before it."""
    time = 0
    for packet in packets:
        if (own := packet.pts) is not None or (own := packet.dts) is not None:
            time = own
        yield time, packet


def _times(packets: list[Packet]) -> list[int]:
    """Those of the frames that are shown. A frame ahead of the first keyframe lacks its past."""
    timed = list(_timed(packets))
    return sorted(time for time, packet in timed if time >= timed[0][0] and not packet.is_discard)


def _extent(film: Film) -> tuple[int, float, int]:
    """The film's first time, its length and its number of frames, from the headers if they tell."""
    if film.seconds and film.rate:
        count = max(round(film.seconds * film.rate), 1)
        return film.stream.start_time or 0, film.seconds / float(film.stream.time_base), count
    times = [time for time, _ in _timed(film.packets())] or [0]
    return min(times), (max(times) - min(times)) * len(times) / max(len(times) - 1, 1), len(times)


def _packets_around(film: Film, clip: Clip, time: int, start: int) -> list[Packet]:
    """From a keyframe on, the packets of a clip at `time`, or of the film's last clip."""
    back = 0
    while True:
        is_start = time - back <= start
        packets: list[Packet] = []
        later = 0
        for own, packet in _timed(film.packets(None if is_start else time - back)):
            has_overshot = own > time and not (packets or is_start)
            if has_overshot or later > clip.span + _MOST_REORDERED:
                break
            packets.append(packet)
            later += own >= time
        if is_start or len(_times(packets)) >= clip.span:
            return packets
        back = 2 * back or max(round(1 / film.stream.time_base), 1)


def _by_time(
    film: Film, packets: list[Packet], times: list[int], clip: Clip, first: int
) -> list[Frame] | None:
    """Decodes from the clip's keyframe. Returns None if the packets' times prove unreliable."""
    stamps = [packet.pts for packet in packets]
    if None in stamps or len(set(stamps)) < len(stamps) or not times:
        return None
    # FFmpeg makes up most times in MPEG program streams, and all in AVI, where H.264's are wrong.
    format, are_rising = film.container.format.name, stamps == sorted(stamps)
    if format == "mpeg" or (format in ("avi", "asf") and film.codec.has_b_frames and are_rising):
        return None
    wanted = [times[number] for number in clip.numbers(first, len(times))]
    found = dict.fromkeys(wanted)
    begin = max(n for n, each in enumerate(packets) if each.is_keyframe and each.pts <= wanted[0])
    end = max(n for n, stamp in enumerate(stamps) if stamp in found)

    may_skip = film.codec.name in _SKIPPABLE

    def needed() -> Iterator[Packet]:
        for packet in packets[begin : end + 1]:
            if may_skip:
                film.codec.skip_frame = "DEFAULT" if packet.pts in found else "NONREF"
            yield packet

    shown = []
    with contextlib.suppress(ValueError):  # If that is damage, decoding by count meets it too.
        for frame in film.frames(needed()):
            shown.append(frame.pts)
            if frame.pts in found:
                found[frame.pts] = frame
        if None not in (*shown, *found.values()) and shown == sorted(shown):
            return [found[time] for time in wanted]
    return None


def _by_count(
    film: Film, packets: Callable[[], Iterable[Packet]], clip: Clip, first: int, least: int = 1
) -> list[Frame]:
    """Decodes from the first packet. It does so twice if the film ends before the clip does."""
    count = first + clip.span
    for _ in range(2):
        numbers = clip.numbers(first, count)
        found, decoded = dict.fromkeys(numbers), 0
        for decoded, frame in enumerate(itertools.islice(film.frames(packets()), count), 1):
            if decoded - 1 in found:
                found[decoded - 1] = frame
        if decoded == count:
            return [found[number] for number in numbers]
        if (count := decoded) < least:
            break
    raise ValueError("it holds no frames")
