"""Checks that named arrays make a table: one length in each file, and one type in all files."""

from collections.abc import Mapping, Sequence

from feedline.formats.core.options import Options
from feedline.formats.core.reader import differing
from feedline.io.file import File


def common_schema(
    files: Sequence[File], schemas: Sequence[Mapping[str, str]], options: Options, *fix: str
) -> dict[str, str]:
    """The chosen columns, each with its type in words."""
    first = schemas[0]
    chosen = options.chosen(first, str(files[0]))
    for file, schema in zip(files, schemas):
        for name in options.columns or {**first, **schema}:
            if (one := first.get(name, "absent")) != (other := schema.get(name, "absent")):
                how = f"{name!r} is {one} in one and {other} in the other"
                raise differing(files[0], file, how, *fix)
    return {name: first[name] for name in chosen}


def common_length(file: File, shapes: Mapping[str, tuple[int, ...]]) -> int:
    lengths = {name: shape[0] if shape else None for name, shape in shapes.items()}
    first = next(iter(lengths.values()))
    alike = [name for name in lengths if lengths[name] == first]
    if first is None or len(alike) < len(lengths):
        found = (f"{name!r} has {n or 'no'} rows" for name, n in list(lengths.items())[:20])
        fix = f". Choose some, as in columns={alike[:20]}" if len(alike) < len(lengths) else ""
        raise ValueError(f"in {file}, {', '.join(found)}{fix}")
    return first
