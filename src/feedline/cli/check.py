"""Lists every record that cannot be read."""

import argparse
import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

from feedline import vision
from feedline.cli.columns import files_of, image_columns, readable_rows, values, without_advice
from feedline.cli.media import media_columns, without_reading
from feedline.datasets.dataset import Dataset, source
from feedline.execute.machine import usable_cpus
from feedline.formats.core.reader import WrongFieldCount
from feedline.formats.core.source import Files
from feedline.formats.core.table import Faults
from feedline.io.concurrency import concurrently

_LISTED_SINGLY = 100


def run(read: Callable[[], Dataset], arguments: argparse.Namespace) -> int:
    # The check's own decoding drops channels and pages. The user's need not.
    warnings.filterwarnings("ignore", "an image loses its")
    try:
        files = files_of(read())
    except WrongFieldCount as error:
        return _list_odd_rows(error)
    total, advised = 0, collections.Counter[str]()
    # A damaged block gives thousands of rows the same error, so such rows are listed as a range.
    runs = itertools.groupby(enumerate(_problems(files)), lambda p: (p[1][0] - p[0], p[1][1]))
    for (_, messages), run in runs:
        ids = [index for _, (index, _) in run]
        total += len(ids)
        advised.update({each: len(ids) for each in messages if without_advice(each) != each})
        problem = "; ".join(map(without_advice, messages))
        if len(ids) > _LISTED_SINGLY:
            tqdm.write(
                f"{files.reader.locate(ids[0])} to {files.reader.locate(ids[-1])}: {problem}"
            )
            continue
        for index in ids:
            tqdm.write(f"{files.reader.locate(index)}: {problem}")
    print(
        f"{total:,} of {len(files):,} records cannot be read"
        if total
        else f"all {len(files):,} records can be read"
    )
    for message, count in advised.most_common():
        print(f"  in {count:,}, {message}")
    return int(total > 0)


def _list_odd_rows(error: WrongFieldCount) -> int:
    total = 0
    for problem in error.every():
        print(problem)
        total += 1
    print(
        f"{total:,} records have the wrong number of fields. Mend them, or give --delimiter or "
        "--header, and check again"
    )
    return 1


def _problems(files: Files) -> Iterator[tuple[int, list[str]]]:
    media = media_columns(files)
    finders: dict[str, Callable[[Any], str | None]] = {
        **{name: functools.partial(_problem, kind.read_through) for name, kind in media.items()},
        **dict.fromkeys(image_columns(files), _image_problem),
    }
    bar = tqdm(total=len(files), unit="record", delay=1, leave=False, disable=None)
    with bar:
        for ids, table in without_reading(files, media).sweep():
            found, rows = _by_row(table.faults), readable_rows(ids, table)
            for name, find in finders.items():
                problems = concurrently(find, values(table, name, rows), usable_cpus())
                for why, row in zip(problems, rows.tolist()):
                    if why:
                        found.setdefault(row, []).append(why)
            yield from ((int(ids[row]), found[row]) for row in sorted(found))
            bar.update(len(ids))


def _by_row(faults: Faults) -> dict[int, list[str]]:
    """Every faulty column of each row. A row that is damaged as a whole has only that fault."""
    found = {row: [message] for row, message in faults}
    for rows, message in faults.further:
        for row in rows.tolist():
            if found[row][0].startswith("column ") and message not in found[row]:
                found[row].append(message)
    return found


def _problem(read_through: Callable[[Any], None], value: Any) -> str | None:
    try:
        read_through(value)
    except (ValueError, TypeError) as error:
        return str(error)
    return None


def _image_problem(value: Any) -> str | None:
    try:
        vision.decode(source([(value,)]), 0, size=8)[0]
    except (ValueError, TypeError) as error:
        return str(error).partition(": ")[2]
    return None
