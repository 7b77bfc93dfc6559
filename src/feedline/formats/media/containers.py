"""Notices a truncated recording or film from the sizes that its container declares.

The libraries take the end of the file for the end of the data, and give what came before it.
"""

import struct

from feedline.formats.media.media_file import MediaFile

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"styp")
_DATA_BOXES = (b"moov", b"mdat", b"moof")
_MOST_BOXES = 64
_TS_PACKET = 188
_EBML, _SEGMENT = b"\x1aE\xdf\xa3", b"\x18S\x80g"
_OGG_HEADER, _MOST_OGG_PAGE, _OGG_LAST_PAGE = 27, 65307, 4


def require_whole(file: MediaFile, head: bytes) -> None:
    """Checks MP4, QuickTime, Matroska, WebM, AVI, Ogg and MPEG-TS. `head` is how it begins."""
    if head[4:8] in _FIRST_BOXES:
        require_size(file, _end_of_boxes(file))
    elif head.startswith(_EBML) and (segment := head.find(_SEGMENT, 0, 256)) > 0:
        require_size(file, _end_of_element(head, segment + len(_SEGMENT)))
    elif head[:4] == b"RIFF" and head[8:12] == b"AVI " and head[4:8] != b"\xff" * 4:
        require_size(file, int.from_bytes(head[4:8], "little"))
    elif head[::_TS_PACKET] == b"GGG":
        require_size(file, file.size + -file.size % _TS_PACKET)
    elif head.startswith(b"OggS") and not _ends_in_last_page(file):
        raise ValueError("the file is truncated: its last Ogg page is missing")


def require_size(file: MediaFile, declared: int) -> None:
    if declared > file.size:
        raise ValueError(f"the file is truncated: it has {file.size:,} of {declared:,} bytes")


def _end_of_boxes(file: MediaFile) -> int:
    """Where the last box of frames or of their index ends. Cameras put other bytes after those."""
    start = end = 0
    for _ in range(_MOST_BOXES):
        if len(header := file.read(start, 16)) < 16:
            break
        size, kind, long_size = struct.unpack(">I4sQ", header)
        if (size := long_size if size == 1 else size) < 8:
            break
        start += size
        end = start if kind in _DATA_BOXES else end
    return end


def _end_of_element(head: bytes, at: int) -> int:
    """An EBML size's leading zeros give its width. A live recording has all ones, for unknown."""
    width = 9 - int.from_bytes(head[at : at + 1]).bit_length()
    mask = (1 << 7 * width) - 1
    size = int.from_bytes(head[at : at + width]) & mask
    return 0 if size == mask else at + width + size


def _ends_in_last_page(file: MediaFile) -> bool:
    tail = file.read(max(file.size - _MOST_OGG_PAGE, 0), _MOST_OGG_PAGE)
    page = tail.rfind(b"OggS\0")
    if page < 0 or (table := page + _OGG_HEADER) > len(tail):
        return False
    body = table + tail[table - 1]
    return bool(tail[page + 5] & _OGG_LAST_PAGE) and body + sum(tail[table:body]) <= len(tail)
