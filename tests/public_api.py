"""Lists the public API. Run as a program, it rewrites the record of signatures."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
from functools import cached_property
from pathlib import Path

import feedline as fl
from feedline.batch.field import Options
from feedline.batch.structure import RaggedBatch
from feedline.cli.main import main
from feedline.engine.stats import Stats
from feedline.execute.context import WorkerInfo
from feedline.plan.task import Info, Skipped

RECORD = Path(__file__).parent / "fixtures/public-api.txt"
MODULES = [
    "feedline",
    *(f"feedline.{name}" for name in ("vision", "audio", "video")),
    "feedline.formats",
    *(f"feedline.integrations.{name}" for name in ("lightning", "transformers", "accelerate")),
    *(f"feedline.compat.{name}" for name in ("torch", "chainer", "paddle", "mxnet")),
]
COMMANDS = ["inspect", "check", "bench", "index"]
RESULTS = {
    "info": Info,
    "loader.stats()": Stats,
    "loader.stats().skipped[i]": Skipped,
    "worker_info()": WorkerInfo,
    "vision.backend()": type(fl.vision.backend()),
    "Field(stack='ragged')": RaggedBatch,
}
# Their constructors are private, or their signatures are another library's.
NAME_ONLY = ("Dataset", "Stream", "Trainer", "FeedlineMixin", "LoaderState")
SPECIAL = ("__len__", "__getitem__", "__iter__", "__next__", "__call__", "__enter__")


def signature(function):
    """Without annotations, which may change."""
    try:
        found = inspect.signature(function)
    except ValueError:
        return ""
    parameters = [p for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(name, kind):
    """Each public member's name, and the member itself if it is a method."""
    for key in dir(kind):
        owner = next(base for base in kind.__mro__ if key in vars(base))
        if owner.__module__.startswith("feedline") and (key[0] != "_" or key in SPECIAL):
            value = getattr(kind, key)
            is_method = inspect.isroutine(value) and not isinstance(value, cached_property)
            yield f"{name}.{key}", value if is_method else None


def entries(module):
    """Each public name of a module, and what it names if its signature is public."""
    for name in module.__all__:
        value = getattr(module, name)
        if name in NAME_ONLY:
            yield name, None
        elif not inspect.ismodule(value):
            yield name, value
            if isinstance(value, type):
                yield from members(name, value)


def sections():
    found = {}
    for module in map(importlib.import_module, MODULES):
        found[f"`{module.__name__}`"] = entries(module)
        if module is fl:
            found["Indexable datasets"] = members("dataset", fl.Dataset)
            found["Streams"] = members("stream", fl.Stream)
    return found


def callables():
    """The public functions, classes and methods, by their full names."""
    found = dict([*members("feedline.Dataset", fl.Dataset), *members("feedline.Stream", fl.Stream)])
    for module in map(importlib.import_module, MODULES):
        found |= {f"{module.__name__}.{name}": thing for name, thing in entries(module)}
    return {name: thing for name, thing in found.items() if thing and ".__" not in name}


def fields():
    found = {
        name: getattr(kind, "_fields", None) or [each.name for each in dataclasses.fields(kind)]
        for name, kind in RESULTS.items()
    }
    ragged = [name for name in vars(fl.Ragged.from_list([[0]])) if name[0] != "_"]
    return {"Field(**options)": list(Options.__annotations__), "Ragged": ragged, **found}


def lines():
    return [
        *(
            f"{title}: {name}{signature(thing) if thing else ''}"
            for title, each in sections().items()
            for name, thing in each
        ),
        *(f"{name}: {', '.join(each)}" for name, each in fields().items()),
    ]


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return f"feedline {command}: " + " ".join(
        sorted(set(re.findall(r"--[\w-]+", shown.getvalue())))
    )


if __name__ == "__main__":
    RECORD.write_text("\n".join([*lines(), *map(flags, COMMANDS)]) + "\n")
