"""Shows the schema, counts, classes, lengths and durations, and draws an augmented batch."""

import argparse
import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline import vision
from feedline.batch.columns import Slices
from feedline.cli import grid
from feedline.cli.columns import files_of, image_columns, readable_rows, values
from feedline.cli.media import Facts, Kind, media_columns, without_reading
from feedline.common.tensors import Array
from feedline.datasets.dataset import Dataset
from feedline.formats.core.source import Files
from feedline.formats.core.table import Lists

_SAMPLE_BLOCKS = 8
_OPENED_IN_A_BLOCK = 64
_MOST_CLASSES = 20
_MOST_PROBLEMS = 5
_BINS = 8
_BAR = 40


def run(read: Callable[[], Dataset], arguments: argparse.Namespace) -> int:
    if arguments.recipe and not arguments.grid:
        raise ValueError("--recipe is drawn in the grid. Give --grid OUT.png too")
    recipe = grid.named_recipe(arguments.recipe) if arguments.recipe else None
    data = read()
    files = files_of(data)
    reader, images = files.reader, image_columns(files, decoded_too=True)
    if arguments.grid and not images:
        raise ValueError(f"--grid needs images, and the columns are {list(reader.schema)}")
    print(f"format   {files.format}")
    print(f"files    {len(reader.files) or len(files):,}")
    print(f"rows     {len(files):,}")
    blocks = files.traits.blocks
    by_blocks = blocks and f"{len(blocks.firsts) - 1:,} blocks, {blocks.window} at a time"
    print(f"shuffle  {by_blocks or 'over all rows'}")
    if images:
        print("decoder  {} for JPEG, {} resize".format(*vision.backend()))
    print("\ncolumns")
    for name, kind in reader.schema.items():
        print(f"  {name:{max(map(len, reader.schema))}}  {kind}")
    if files.reader.classes:
        counts = np.bincount(reader.labels, minlength=len(files.reader.classes))
        print(f"\n{len(counts):,} classes")
        _bars(dict(zip(files.reader.classes[:_MOST_CLASSES], counts.tolist())))
        if len(counts) > _MOST_CLASSES:
            print(f"  and more, with from {counts.min():,} to {counts.max():,} rows each")
    media = media_columns(files)
    sample = _sample(without_reading(files, media), media)
    if sample.problems:
        _list_problems(sample, len(files))
    for name, lengths in sample.lengths.items():
        print(f"\nlength of {name}, over {len(lengths):,} rows")
        _bars(_histogram(lengths))
    for name, facts in sample.facts.items():
        _describe_media(name, facts)
    if arguments.grid:
        grid.draw(data, images[0], recipe, arguments.size, arguments.grid)
    return 0


class _Sample(NamedTuple):
    """Statistics from a sample of the rows."""

    rows: int
    lengths: dict[str, Array]
    """For each variable-length column, the lengths of the readable rows."""
    problems: collections.Counter[str]
    facts: dict[str, list[Facts | None]]
    """For each column of recordings or films, those of some rows. None if one cannot be opened."""


def _sample(files: Files, media: Mapping[str, Kind]) -> _Sample:
    """Collects lengths and read errors from blocks spread over the data."""
    rows, found, problems = 0, collections.defaultdict(list), collections.Counter[str]()
    facts = collections.defaultdict[str, list[Facts | None]](list)
    for ids, table in files.sweep(_SAMPLE_BLOCKS):
        rows += len(ids)
        opened = readable_rows(ids, table)[:: -(-len(ids) // _OPENED_IN_A_BLOCK)]
        for name, kind in media.items():
            facts[name] += [_facts(kind, value) for value in values(table, name, opened)]
        problems.update(problem for _, problem in table.faults)
        for name, lengths in _ragged(table.columns, ""):
            found[name].append(lengths[readable_rows(ids, table)])
    joined = {name: np.concatenate(each) for name, each in found.items()}
    return _Sample(rows, {n: each for n, each in joined.items() if len(each)}, problems, facts)


def _facts(kind: Kind, value: Any) -> Facts | None:
    try:
        return kind.facts(value)
    except (ValueError, TypeError):
        return None


def _describe_media(name: str, sampled: list[Facts | None]) -> None:
    facts = [each for each in sampled if each is not None]
    if bad := len(sampled) - len(facts):
        print(f"\n{bad:,} of {len(sampled):,} files tried in {name} cannot be opened")
        print("  `feedline check` lists them all")
    if seconds := [each.seconds for each in facts if each.seconds]:
        mean = np.mean(seconds)
        print(f"\nduration of {name}, over {len(seconds):,} rows: {mean:,.2f} s on average")
        hundredths = np.round(np.array(seconds) * 100).astype(np.int64)
        _bars({f"{span} s": count for span, count in _histogram(hundredths, 2).items()})
    for fact in facts[0].others if facts else ():
        counts = collections.Counter(each.others[fact] for each in facts)
        print(f"\n{fact} of {name}")
        _bars(dict(counts.most_common(_BINS)))
        if len(counts) > _BINS:
            print(f"  and {len(counts) - _BINS:,} more")


def _list_problems(sample: _Sample, total: int) -> None:
    among = f"{sample.rows:,} {'sampled ' * (sample.rows < total)}rows"
    effect = ", and are left out of the lengths" * bool(sample.lengths)
    print(f"\n{sample.problems.total():,} of {among} cannot be read{effect}")
    for problem, count in sample.problems.most_common(_MOST_PROBLEMS):
        print(f"  in {count:,}, {problem}")
    print("  `feedline check` lists them all")


def _ragged(columns: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Array]]:
    for name, column in columns.items():
        if isinstance(column, dict):
            yield from _ragged(column, f"{prefix}{name}.")
        elif isinstance(column, Slices | Lists) and name != "__key__":
            assert column.lengths is not None
            in_bytes = isinstance(column, Slices) and column.form != "array"
            yield f"{prefix}{name}{' in bytes' * in_bytes}", column.lengths


def _histogram(lengths: Array, decimals: int = 0) -> dict[str, int]:
    """With `decimals`, the lengths count tenths or hundredths of what is shown."""

    def shown(length: int) -> str:
        return f"{length / 10**decimals:,.{decimals}f}"

    low, high = int(lengths.min()), int(lengths.max()) + 1
    spacing = np.geomspace if high > 100 * max(low, 1) else np.linspace
    edges = np.unique([low, *spacing(max(low, 1), high, _BINS + 1)[1:-1].astype(int), high])
    counts = np.histogram(lengths, edges)[0].tolist()
    spans = zip(edges.tolist(), (edges[1:] - 1).tolist())
    return {shown(a) + f" to {shown(b)}" * (a < b): count for (a, b), count in zip(spans, counts)}


def _bars(counts: Mapping[str, int]) -> None:
    width, most = max(map(len, counts)), max(*counts.values(), 1)
    for name, count in counts.items():
        bar = "#" * -(-count * _BAR // most)
        print(f"  {name:{width}}  {count:>{len(f'{most:,}')},}  {bar}".rstrip())
