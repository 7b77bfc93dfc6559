"""The compression formats: how each is recognised, and decoded from front to back."""

import re
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeAlias

from feedline.common import checks
from feedline.io import limits

Compression: TypeAlias = int | str | None
"""zlib's `wbits`, a key of `CODECS`, or None. Indexes store it."""
GZIP, DEFLATE = 31, -15
MAGIC_BYTES = 10
FEED_BYTES = 2**16
STEP_BYTES = 2**18
_MOST_WINDOW_BITS = 31


def _zstd() -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = checks.needs(module, "reading Zstandard", "backports.zstd")
    # The default refuses files made with `zstd --long=31`.
    options = {zstd.DecompressionParameter.window_log_max: _MOST_WINDOW_BITS}
    return zstd.ZstdDecompressor(options=options)


def _lz4() -> Any:
    return checks.needs("lz4.frame", "reading LZ4").LZ4FrameDecompressor()


def _bzip2() -> Any:
    import bz2  # Python can be built without this module, and without lzma.

    return bz2.BZ2Decompressor()


def _xz() -> Any:
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=2**_MOST_WINDOW_BITS)


class Codec(NamedTuple):
    """A compression format whose decoder, unlike zlib's, cannot be copied."""

    magic: bytes
    suffixes: tuple[str, ...]
    decoder: Callable[[], Any]
    """Makes a decoder for one frame, with the interface of `bz2.BZ2Decompressor`."""


CODECS = {
    # The second pattern is a skippable frame, which pzstd writes first.
    "zstd": Codec(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", (".zst", ".zstd"), _zstd),
    "lz4": Codec(rb"\x04\x22\x4d\x18", (".lz4",), _lz4),
    "bzip2": Codec(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", (".bz2", ".bzip2"), _bzip2),
    "xz": Codec(rb"\xfd7zXZ\0", (".xz",), _xz),
}
SUFFIXES = (".gz", ".gzip", *(suffix for codec in CODECS.values() for suffix in codec.suffixes))
_UNSUPPORTED = {
    b"\x02\x21\x4c\x18": "the legacy form of LZ4",
    b"7z\xbc\xaf\x27\x1c": "7-Zip",
    b"Rar!\x1a\x07": "RAR",
    b"\xff\x06\0\0sNaPpY": "Snappy",
}


def compression_of(head: bytes, file: object) -> Compression:
    """The compression of a file that begins with `head`, at least `MAGIC_BYTES` of it."""
    if head.startswith(b"\x1f\x8b"):
        return GZIP
    for magic, name in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise ValueError(f"{file} is compressed with {name}. Unpack it, or use gzip or zstd")
    return next((name for name, codec in CODECS.items() if re.match(codec.magic, head)), None)


def without_suffix(name: str) -> str:
    """`name` without the suffix of a compression, if it has one."""
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def truncated(file: object) -> ValueError:
    return ValueError(f"{file} is truncated: its compressed data stops short")


def decompress(
    codec: str, chunks: Iterable[bytes], file: object
) -> Generator[tuple[bytes, int], None, None]:
    """Decodes frame after frame. Yields pieces, each with the number of stored bytes used."""
    decoder, given, taken = None, 0, 0
    feeds = (c[at : at + FEED_BYTES] for c in chunks for at in range(0, len(c), FEED_BYTES))
    for fed in feeds:
        before, taken = taken, taken + len(fed)
        while True:
            if decoder is None:
                if not (fed := fed.lstrip(b"\0")):  # Zeros may pad a frame.
                    break
                decoder = CODECS[codec].decoder()
            try:
                data = decoder.decompress(fed, STEP_BYTES)
            except Exception as error:  # Each library has its own class of error.
                raise ValueError(f"{file} is damaged, after byte {before}: {error}") from None
            if data:
                given += len(data)
                limits.check_expansion(file, given, taken)
                yield data, taken
            fed = b""
            if decoder.eof:
                fed, decoder = decoder.unused_data or b"", None
            elif decoder.needs_input and not data:
                break
    if decoder is not None:
        raise truncated(file)
