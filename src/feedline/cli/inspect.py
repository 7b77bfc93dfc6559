"""Shows the schema, counts, classes and lengths, and draws an augmented batch."""

import argparse
import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline import vision
from feedline.cli.columns import files_of, image_columns, readable_rows
from feedline.common import checks
from feedline.common.tensors import Array
from feedline.datasets.dataset import Dataset
from feedline.engine.skipping import Skip
from feedline.formats.source import Files
from feedline.formats.table import Lists, Runs
from feedline.loader import Loader

_SAMPLE_BLOCKS = 8
_MOST_CLASSES = 20
_MOST_PROBLEMS = 5
_BINS = 8
_BAR = 40
_GRID = (4, 8)
_MOST_SKIPPED = 1000


def run(read: Callable[[], Dataset], arguments: argparse.Namespace) -> int:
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
    sample = _sample(files)
    if sample.problems:
        _list_problems(sample, len(files))
    for name, lengths in sample.lengths.items():
        print(f"\nlength of {name}, over {len(lengths):,} rows")
        _bars(_histogram(lengths))
    if arguments.grid:
        _draw_grid(data, images[0], arguments.size, arguments.grid)
    return 0


class _Sample(NamedTuple):
    """Statistics from a sample of the rows."""

    rows: int
    lengths: dict[str, Array]
    """For each variable-length column, the lengths of the readable rows."""
    problems: collections.Counter[str]


def _sample(files: Files) -> _Sample:
    """Collects lengths and read errors from blocks spread over the data."""
    rows, found, problems = 0, collections.defaultdict(list), collections.Counter[str]()
    for ids, table in files.sweep(_SAMPLE_BLOCKS):
        rows += len(ids)
        problems.update(problem for _, problem in table.faults)
        for name, lengths in _ragged(table.columns, ""):
            found[name].append(lengths[readable_rows(ids, table)])
    joined = {name: np.concatenate(each) for name, each in found.items()}
    return _Sample(rows, {name: each for name, each in joined.items() if len(each)}, problems)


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
        elif isinstance(column, Runs | Lists) and name != "__key__":
            in_bytes = isinstance(column, Runs) and column.form != "array"
            yield f"{prefix}{name}{' in bytes' * in_bytes}", column.lengths


def _histogram(lengths: Array) -> dict[str, int]:
    low, high = int(lengths.min()), int(lengths.max()) + 1
    spacing = np.geomspace if high > 100 * max(low, 1) else np.linspace
    edges = np.unique([low, *spacing(max(low, 1), high, _BINS + 1)[1:-1].astype(int), high])
    counts = np.histogram(lengths, edges)[0].tolist()
    spans = zip(edges.tolist(), (edges[1:] - 1).tolist())
    return {f"{a:,}" + f" to {b:,}" * (a < b): count for (a, b), count in zip(spans, counts)}


def _bars(counts: Mapping[str, int]) -> None:
    width, most = max(map(len, counts)), max(*counts.values(), 1)
    for name, count in counts.items():
        bar = "#" * -(-count * _BAR // most)
        print(f"  {name:{width}}  {count:>{len(f'{most:,}')},}  {bar}".rstrip())


def _draw_grid(data: Dataset, column: str, size: int, path: str) -> None:
    pillow = checks.needs("PIL.Image", "--grid", "pillow")
    rows, columns = _GRID
    crops = vision.decode(data, column, size, "random", flip=True).map(lambda row: row[column])
    options: Any = {"last": "wrap", "on_error": Skip(_MOST_SKIPPED), "with_info": True}
    with Loader(crops, rows * columns, shuffle=True, workers=0, **options) as loader:
        batch, info = loader.peek()
    # A readable image takes the place of each that is skipped.
    if not info.valid[: len(crops)].all():
        print("\nthe grid leaves out images that cannot be read. `feedline check` lists them")
    tiles = batch.reshape(rows, columns, size, size, 3)
    pillow.fromarray(tiles.swapaxes(1, 2).reshape(rows * size, columns * size, 3)).save(path)
    print(f"\nsaved {rows * columns} random crops in {path}")
