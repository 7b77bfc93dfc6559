"""Finds the columns of recordings and films, and checks and describes their files."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.audio import _sound as sound
from feedline.cli.columns import encoded_columns, first_heads
from feedline.common import checks
from feedline.formats.core.detection import by_name
from feedline.formats.core.source import Files
from feedline.formats.media.unread import left_unread
from feedline.video import _film as film


class Facts(NamedTuple):
    """What a file's headers say."""

    seconds: float | None
    others: dict[str, str]


def _sound_facts(value: Any) -> Facts:
    with sound.opened(value) as each:
        others = {"rate": f"{each.rate:,} Hz", "channels": str(each.channels)}
        return Facts(each.frames / each.rate, others)


def _film_facts(value: Any) -> Facts:
    with film.opened(value) as each:
        rate = f"{each.rate:.3g} frames/s" if each.rate else "unknown"
        size = f"{each.codec.width} x {each.codec.height}"
        return Facts(each.seconds, {"rate": rate, "size": size, "codec": each.codec.name})


class Kind(NamedTuple):
    """Sound or film."""

    name: str
    package: str
    magic: bytes
    facts: Callable[[Any], Facts]
    read_through: Callable[[Any], None]


_KINDS = (
    Kind(
        "audio",
        "soundfile",
        rb"RIFF....WAVE|fLaC|ID3[\x02-\x04]\0"
        rb"|\xff[\xfb\xf3].{11,34}(Xing|Info)|OggS.{24}(\x01vorbis|Opus)",
        _sound_facts,
        sound.read_through,
    ),
    Kind(
        "video",
        "av",
        rb"....ftyp(iso|mp4|qt|avc|M4V|3gp)|\x1aE\xdf\xa3|RIFF....AVI |\0\0\x01\xba",
        _film_facts,
        film.read_through,
    ),
)


def media_columns(files: Files) -> dict[str, Kind]:
    """The columns that hold recordings or films, judged by their names or their first values."""
    schema, found = files.reader.schema, {}
    for kind in _KINDS:
        if schema.get(kind.name) == "file":
            checks.needs(kind.package, f"reading {kind.name}")
            return {kind.name: kind}
    for name in encoded_columns(files):
        named = by_name(f"a.{name}", last_resorts=True)
        heads = [] if named or by_name(f"a.{name}") == "images" else first_heads(files, name)
        for kind in _KINDS:
            if named == kind.name or any(re.match(kind.magic, each, re.DOTALL) for each in heads):
                if importlib.util.find_spec(kind.package):
                    found[name] = kind
                else:
                    checks.warn(f"column {name!r} is not decoded: pip install {kind.package}")
    return found


def without_reading(files: Files, columns: dict[str, Kind]) -> Files:
    """Large members of tar files are then opened one at a time, not read by the hundred."""
    for name in columns:
        node = left_unread(files, name)
        assert isinstance(node, Files)
        files = node
    return files
