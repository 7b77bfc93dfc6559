"""The members of a zip archive, as files. Nothing is extracted."""

import contextlib
import dataclasses
import functools
import struct
import zipfile
import zlib
from collections.abc import Generator
from typing import Any, NamedTuple

from feedline.io import limits
from feedline.io.compression import DEFLATE, Compression, decompress
from feedline.io.content import Content
from feedline.io.file import File, Seekable
from feedline.io.remote import Remote

_METHODS: dict[int, Compression] = {0: None, 8: DEFLATE, 12: "bzip2", 93: "zstd"}
_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8 = 0x1, 0x800


class Location(NamedTuple):
    """Where a member lies in its archive, and how to decode it."""

    start: int
    """The offset of its header."""
    stop: int
    """The offset of whatever follows it."""
    stored_size: int
    size: int
    method: int
    checksum: int

    def data_range(self, header: bytes) -> tuple[int, int]:
        """Where the data begins and ends, counted from the header."""
        magic, name, extra = _HEADER.unpack(header[: _HEADER.size].ljust(_HEADER.size))
        first = _HEADER.size + name + extra
        if magic != b"PK\3\4" or first + self.stored_size > self.stop - self.start:
            raise ValueError("its header in the archive is damaged")
        return first, first + self.stored_size

    def extract(self, stored: bytes) -> bytes:
        """The member's bytes, given those of the archive from `start` to `stop`."""
        data, compression = stored[slice(*self.data_range(stored))], _METHODS[self.method]
        if isinstance(compression, str):
            parts = bytearray()
            for piece, _ in decompress(compression, [data], "it"):
                parts += piece
                if len(parts) > self.size:
                    break
            data = bytes(parts)
        elif compression:
            try:
                data = zlib.decompressobj(compression).decompress(data, self.size + 1)
            except zlib.error as error:
                raise ValueError(f"it is damaged in the archive: {error}") from None
        if (len(data), zlib.crc32(data)) != (self.size, self.checksum):
            raise ValueError("it is damaged in the archive: its checksum is wrong")
        return data


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Member(File):
    """One member. It has a `remote` even in a local archive, since its path cannot be opened."""

    archive: File
    location: Location
    is_encrypted: bool

    def __reduce__(self) -> Any:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return functools.partial(Member, **fields), ()

    @property
    def on_disk(self) -> str | None:
        return self.archive.on_disk

    def require_readable(self) -> None:
        if self.is_encrypted:
            raise ValueError(f"{self} is encrypted. Unpack the archive first")
        if self.location.method not in _METHODS:
            raise ValueError(
                f"{self} is compressed with zip method {self.location.method}, which is not "
                "supported. Unpack the archive first"
            )

    @functools.cached_property
    def _content(self) -> Content:
        self.require_readable()
        start = self.location.start
        try:
            first, stop = self.location.data_range(self.archive.read(start, _HEADER.size))
        except ValueError as error:
            raise ValueError(f"{self}: {error}") from None
        compression = _METHODS[self.location.method]
        return Content(self.archive, compression, start=start + first, stop=start + stop)

    def read(self, start: int, length: int) -> bytes:
        length = min(length, self.size - start)
        return self._content.read(start, length) if length > 0 else b""

    def chunks(
        self, start: int = 0, stop: int | None = None, ahead: int = 4
    ) -> Generator[bytes, None, None]:
        """Decodes from the member's beginning, and verifies the checksum on reaching its end."""
        stop = self.size if stop is None else min(stop, self.size)
        size = checksum = 0
        with contextlib.closing(self._content.pieces()) as pieces:
            for data, _ in pieces:
                if wanted := data[max(start - size, 0) : max(stop - size, 0)]:
                    yield wanted
                size, checksum = size + len(data), zlib.crc32(data, checksum)
                if size > self.size:
                    break
                if stop <= size < self.size:
                    return
        if (size, checksum) != (self.size, self.location.checksum):
            raise ValueError(f"{self} is damaged: its checksum is wrong")

    def scanning(self, ahead: int) -> contextlib.AbstractContextManager[None]:
        return self.archive.scanning(ahead)


def members(archive: File) -> dict[str, Member]:
    """By name. Those of folders end in a slash. Of two with one name, the later counts."""
    stream: Any = Seekable(archive.read, archive.size)
    try:
        directory = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, struct.error, NotImplementedError, UnicodeError) as error:
        raise ValueError(f"{archive} is truncated, or no zip archive: {error}") from None
    infos = directory.infolist()
    limits.check_expansion(archive, sum(info.file_size for info in infos), archive.size)
    starts = sorted({info.header_offset for info in infos})
    if len(starts) < len(infos) or min(starts, default=0) < 0:
        raise ValueError(f"{archive} is damaged: its members overlap")
    stops = dict(zip(starts, [*starts[1:], directory.start_dir]))
    found, remote, path = {}, Remote("zip", {}), str(archive)
    for info in infos:
        name, start, size = _name(info), info.header_offset, info.file_size
        found[name] = Member(
            f"{path}/{name}",
            size,
            f"{archive.version} {info.CRC:08x}",
            remote,
            archive=archive,
            location=Location(
                start, stops[start], info.compress_size, size, info.compress_type, info.CRC
            ),
            is_encrypted=bool(info.flag_bits & _ENCRYPTED),
        )
    return found


def _name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not (info.flag_bits & _UTF8 or name.isascii()):
        with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag.
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")
