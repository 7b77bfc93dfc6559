"""An open film: what its headers say, its packets from any time on, and its frames."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from feedline.formats.media.containers import require_whole
from feedline.formats.media.media_file import MediaFile
from feedline.io import limits

Packet: TypeAlias = Any
Frame: TypeAlias = Any

_HEAD_BYTES = 512
# Playlists and scripts are left out, since they would make FFmpeg open other files and URLs.
_PLAIN_FILES = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf",
    "protocol_whitelist": "file",
}
# FFmpeg decodes a few frames to learn what the index of an ordinary MP4 file tells anyway.
_NO_PROBING = {"codec_whitelist": "none", "probesize": "32"}


class Film:
    """The first video stream of a file. Times are in that stream's units."""

    def __init__(self, file: MediaFile) -> None:
        self.size, self._file, self._head = file.size, file, file.read(0, _HEAD_BYTES)
        self.container: Any = None

    def open(self) -> None:
        if self._head[4:8] == b"ftyp":
            self._open(_NO_PROBING)
            if self.codec.name in ("h264", "hevc") and self.stream.frames and self.codec.width:
                return
        self._open({})

    def _open(self, options: dict[str, str], **decoding: Any) -> None:
        import av

        self.close()
        source = self._file.for_library()
        try:
            self.container = av.open(
                f"file:{source}" if isinstance(source, str) else source,
                container_options=_PLAIN_FILES | options,
                **decoding,
            )
        except UnicodeDecodeError:
            # Only PyAV before 19 fails on tags that are not UTF-8, and only it has this argument.
            self._open(options, metadata_errors="ignore")
            return
        except av.FFmpegError:
            raise ValueError(
                f"it is damaged or no film of a known format, and begins with {self._head[:16]!r}"
            ) from None
        cover = av.stream.Disposition.attached_pic
        streams = [each for each in self.container.streams.video if not each.disposition & cover]
        if not streams or streams[0].codec_context is None:
            raise ValueError("its video has an unknown codec" if streams else "it holds no video")
        self.stream, self.codec, self._has_moved = streams[0], streams[0].codec_context, False
        self.codec.thread_count = 1
        self.codec.options = {"max_pixels": str(limits.MOST_FRAME_PIXELS)}  # Sizes may change.

    def close(self) -> None:
        if self.container is not None:
            self.container.close()

    def open_checked(self) -> None:
        require_whole(self._file, self._head)
        self.open()
        limits.require_duration(self.seconds or 0)
        if (width := self.codec.width) * (height := self.codec.height) > limits.MOST_FRAME_PIXELS:
            raise ValueError(
                f"its frames have {width} x {height} pixels, and the limit is "
                f"{limits.MOST_FRAME_PIXELS:,}"
            )

    @property
    def seconds(self) -> float | None:
        """None for a live recording that was never given its length."""
        if self.stream.duration:
            return float(self.stream.duration * self.stream.time_base)
        return self.container.duration / 1e6 if self.container.duration else None

    @property
    def rate(self) -> float | None:
        rate = self.stream.average_rate or self.stream.guessed_rate
        return float(rate) if rate else None

    def packets(self, time: int | None = None) -> Iterator[Packet]:
        """From the first keyframe, or from one near `time`. Some formats seek past that time."""
        if time is not None:
            self.container.seek(time, stream=self.stream)
        elif self._has_moved:  # Not every format can seek to its very first packet.
            self.open()
        self._has_moved = True
        # The decoder would take an empty packet, Theora's repeated frame, for the end.
        packets = (packet for packet in self.container.demux(self.stream) if packet.size)
        return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)

    def frames(self, packets: Iterable[Packet]) -> Iterator[Frame]:
        """Decodes packets that begin with a keyframe."""
        self.codec.flush_buffers()
        self.codec.skip_frame = "DEFAULT"
        for packet in itertools.chain(packets, [None]):
            for frame in self.codec.decode(packet):
                if frame.is_corrupt:  # The decoder has filled in what was missing.
                    raise ValueError("the file is truncated or damaged: a frame is incomplete")
                yield frame


@contextlib.contextmanager
def opened(value: Any) -> Iterator[Film]:
    import av

    with MediaFile(value) as file, contextlib.closing(Film(file)) as film:
        try:
            film.open_checked()
            yield film
        except av.FFmpegError as error:
            raise ValueError(f"the file is truncated or damaged: {error.strerror}") from None


def read_through(value: Any) -> None:
    """Decodes every frame, to find any damage."""
    with opened(value) as film:
        if not sum(1 for _ in film.frames(film.packets())):
            raise ValueError("it holds no frames")
