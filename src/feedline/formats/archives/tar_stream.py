"""WebDataset shards read from front to back. A sample's members must lie next to each other."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.formats.archives.tar_members import PICTURES, Members, field_kind, split_name
from feedline.formats.core.chunks import BadRecord, Chunks, of_samples
from feedline.formats.core.options import NO_FILL, Options
from feedline.io.file import File
from feedline.io.listing import Listing

_RUN_BYTES, _RUN_SAMPLES = 2**20, 256
_PARSERS: dict[str, Callable[[bytes], Any]] = {
    "int64": lambda data: np.int64(int(data)),
    "string": bytes.decode,
    "bytes": bytes,
}


def tar_runs(listing: Listing, options: Options, start: Any) -> Chunks:
    """A run's start is the offset of its first header."""
    (file,), start = listing.files(), start or 0
    file = dataclasses.replace(file, is_read_once=True)
    members, samples = Members(file, lambda _: None, start), list[Any]()
    key, fields = "", dict[str, bytes]()
    for member in members:
        if member.isdir() or not (name := split_name(member.name)):
            continue
        if not member.isreg() or member.issparse():
            raise ValueError(
                f"{member.name} in {file} is a link or a special file, which a stream cannot "
                "follow. Pack with tar -h --hard-dereference"
            )
        if name[0] != key and fields:
            samples.append(_sample(file, key, fields, options))
            fields = {}
            if member.offset - start >= _RUN_BYTES or len(samples) >= _RUN_SAMPLES:
                yield of_samples(start, samples, file)
                start, samples = member.offset, []
        key, field = name
        if field in fields:
            raise ValueError(f"{file} holds {member.name} twice")
        fields[field] = members.read(member.offset_data, member.size)
    yield of_samples(
        start, [*samples, _sample(file, key, fields, options)] if fields else samples, file
    )


def _sample(file: File, key: str, members: dict[str, bytes], options: Options) -> Any:
    sample: dict[str, Any] = {}
    for name in options.columns or ["__key__", *members]:
        kind, value = field_kind(name), members.get(name)
        if name == "image" and value is None and len(found := PICTURES & members.keys()) == 1:
            value = members[found.pop()]
        try:
            if name == "__key__":
                sample[name] = key
            elif value is not None:
                sample[name] = _PARSERS[kind](value)
            elif (fill := options.fill_if_absent(name)) is not NO_FILL:
                sample[name] = fill
            else:
                raise ValueError(f"it has only {list(members)}. Give fill={{{name!r}: ...}}")
        except (ValueError, OverflowError) as error:
            return BadRecord(f"{file}, sample {key}, column {name!r}: {error}")
    return sample
