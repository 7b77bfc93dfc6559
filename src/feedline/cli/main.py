"""Parses the command line, and reports any failure as a one-line message."""

import argparse
import importlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from feedline.formats.core.read import read
from feedline.formats.core.registry import all_formats

_READ_OPTIONS = (
    *("format", "columns", "fill", "window", "storage_options", "encoding", "types"),
    *("delimiter", "decimal", "header", "quoted", "escaped", "keep_blank", "classes", "dtype"),
)


class _Parser(argparse.ArgumentParser):
    """An argument parser that reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"feedline: {message}. See {self.prog} --help\n")


def _value(text: str) -> Any:
    """Parses `text` as JSON, True, False or nan. Any other text is returned unchanged."""
    try:
        return json.loads({"nan": "NaN", "True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


def _names(text: str) -> list[str]:
    return text.split(",")


def _pairs(text: str) -> Any:
    if text.startswith("{") or "=" not in text:
        return _value(text)
    return {name: _value(value) for name, _, value in (p.partition("=") for p in _names(text))}


def _header(text: str) -> Any:
    return _names(text) if isinstance(_value(text), str) else _value(text)


def _positive(text: str) -> float:
    if not isinstance(number := _value(text), int | float) or not number > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def _parser() -> argparse.ArgumentParser:
    reading = _Parser(add_help=False)
    reading.add_argument("path", nargs="+", help="files, folders, patterns or URLs")
    add = reading.add_argument_group("the options of fl.read").add_argument
    add("--format", choices=list(all_formats()))
    add("--columns", type=_names, metavar="A,B")
    add("--fill", type=_pairs, metavar="VALUE|A=VALUE,B=VALUE")
    add("--window", type=int, metavar="ROWS")
    add("--storage-options", type=_pairs, metavar="JSON")
    add("--encoding")
    add("--types", type=_pairs, metavar="A=str,B=float")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"))
    add("--decimal")
    add("--header", type=_header, metavar="LINE|False|A,B")
    add("--quoted", type=_value, metavar="True|False")
    add("--escaped", action="store_true")
    add("--keep-blank", action="store_true")
    add("--dtype", metavar="uint16")
    add("--classes", type=_names, metavar="A,B")
    parser = _Parser(prog="feedline", description="Look at data as Feedline reads it.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Any:
        return commands.add_parser(name, parents=[reading], help=summary, description=summary)

    inspect = command("inspect", "show the schema, counts, classes, lengths and durations")
    inspect.add_argument("--grid", metavar="OUT.png", help="save a batch of augmented images")
    inspect.add_argument(
        "--recipe", metavar="MODULE:NAME|FILE.py:NAME", help="the operations that the grid shows"
    )
    command("check", "list every unreadable record, and exit with 1 if there is any")
    command("index", "store the index beside the data, so that other machines need no scan")
    bench = command("bench", "measure throughput, and where the time goes")
    bench.add_argument("--batch-size", type=int, default=64)
    bench.add_argument("--seconds", type=_positive, default=5, help="about how long to measure")
    bench.add_argument("--workers", type=_value, default="auto")
    for each in inspect, bench:
        each.add_argument(
            "--size", type=int, default=224, help="of the cropped images, or of the grid's tiles"
        )
    return parser


def _say(message: object) -> None:
    print("feedline:", " ".join(str(message).split()), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    options = {name: getattr(arguments, name) for name in _READ_OPTIONS}
    command = importlib.import_module(f"feedline.cli.{arguments.command}")
    if hasattr(sys.stdout, "reconfigure"):  # The terminal may be unable to encode some names.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(message)
            status: int = command.run(lambda: read(arguments.path, **options), arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        _say(error.args[0] if isinstance(error, KeyError) else str(error) or repr(error))
        return 2
    return status
