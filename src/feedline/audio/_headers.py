"""What libsndfile does not tell: whether a WAV file is whole, and how long some MP3 files are."""

import re
import struct
from typing import NamedTuple

from feedline.formats.media.containers import require_size
from feedline.formats.media.media_file import MediaFile

_MOST_CHUNKS = 64
# What FFmpeg, SoX and arecord give as the size when they write to a pipe.
_UNKNOWN_SIZES = (0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000)
_MP3_KBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_MP3_RATES = (44100, 48000, 32000, 0)
_MP3_END = re.compile(rb"TAG|APETAGEX|LYRICS|\0*\Z")


class Pcm16(NamedTuple):
    """Where a WAV file's 16-bit samples lie."""

    start: int
    frames: int
    channels: int
    rate: int


def checked_wav(file: MediaFile, head: bytes) -> Pcm16 | None:
    """Raises if the WAV file is truncated. Returns None unless it holds plain 16-bit samples."""
    start, encoding = 12, (0, 0, 0, 0, 0)
    for _ in range(_MOST_CHUNKS):
        chunk = head[start : start + 24] if start + 24 <= len(head) else file.read(start, 24)
        kind, size = chunk[:4], int.from_bytes(chunk[4:8], "little")
        start += 8
        if kind == b"data":
            if size in _UNKNOWN_SIZES or not size:
                return None
            require_size(file, start + size)
            tag, channels, rate, block, bits = encoding
            if (tag, bits) == (1, 16) and rate and block == 2 * channels > 0:
                return Pcm16(start, size // block, channels, rate)
        if kind == b"data" or len(chunk) < 24:
            break
        if kind == b"fmt ":
            encoding = struct.unpack_from("<HHI4xHH", chunk, 8)
        start += size + size % 2
    return None


class CountedMp3(NamedTuple):
    """An MP3 file that does not state its length, which libsndfile then only estimates."""

    frames: int
    """Of samples, as everywhere here. The file's own frames are called packets."""
    packets: int
    data: bytes

    def with_length(self) -> bytes:
        """The file behind a Xing header, as encoders write it when they can seek."""
        header = bytes([0xFF, self.data[1] | 1, self.data[2] & 0x0C | 0x90, self.data[3]])
        xing = header + bytes(_side_bytes(header)) + b"Xing" + struct.pack(">II", 1, self.packets)
        return xing.ljust(_packet_bytes(header), b"\0") + self.data


def counted_mp3(file: MediaFile, head: bytes) -> CountedMp3 | None:
    """Counts the packets of an MP3 file, unless its first one states their number."""
    start, first = 0, head[:64]
    for _ in range(_MOST_CHUNKS):
        if not (skipped := _tag_bytes(first) or len(first) - len(first.lstrip(b"\0"))):
            break
        first = file.read(start := start + skipped, 64)
    if not _packet_bytes(first[:4]) or b"Xing" in first or b"Info" in first:
        return None
    data, at, packets = file.read(start, file.size), 0, 0
    while size := _packet_bytes(data[at : at + 4]) or _tag_bytes(data[at : at + 10]):
        at, packets = at + size, packets + (data[at] == 0xFF)
    require_size(file, start + at)
    if not _MP3_END.match(data, at):
        raise ValueError(f"the file is damaged at byte {start + at:,}")
    return CountedMp3(packets * (1152 if _is_mpeg1(first) else 576), packets, data[:at])


def _tag_bytes(header: bytes) -> int:
    """The size of the ID3 tag that begins here, or 0."""
    if not header.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(header[9:5:-1]))


def _is_mpeg1(header: bytes) -> bool:
    return header[1] & 0x18 == 0x18


def _side_bytes(header: bytes) -> int:
    is_mono = header[3] >> 6 == 3
    return ((17, 9), (32, 17))[_is_mpeg1(header)][is_mono]


def _packet_bytes(header: bytes) -> int:
    """The size of the Layer III packet with this header, or 0 if it is none."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    is_mpeg1 = _is_mpeg1(header)
    rate = _MP3_RATES[header[2] >> 2 & 3] >> (0 if is_mpeg1 else 1 if header[1] & 0x10 else 2)
    kbits = _MP3_KBITS[is_mpeg1][header[2] >> 4]
    return rate and kbits and (144_000 if is_mpeg1 else 72_000) * kbits // rate + header[2] // 2 % 2
