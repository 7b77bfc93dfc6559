"""Lists the public API. Run as a program, it writes docs/api.md."""

import dataclasses
import importlib
import inspect
from functools import cached_property
from pathlib import Path

import feedline as fl
from feedline.batch.field import Options
from feedline.batch.structure import RaggedBatch
from feedline.engine.stats import Stats
from feedline.execute.context import WorkerInfo
from feedline.plan.task import Info, Skipped

PAGE = Path(__file__).parent.parent / "docs/api.md"
MODULES = [
    "feedline",
    *(f"feedline.{name}" for name in ("vision", "audio", "video")),
    "feedline.formats",
    *(f"feedline.integrations.{name}" for name in ("lightning", "transformers", "accelerate")),
    *(f"feedline.compat.{name}" for name in ("torch", "chainer", "paddle", "mxnet")),
]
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
HEAD = """# API reference

These names, and the `feedline` command, are all that is public. Later releases keep them working.
`help()` describes each argument, and the [other pages](../README.md#docs) show them in use.
"""


def signature(function):
    """Without annotations, which may change."""
    try:
        found = inspect.signature(function)
    except ValueError:
        return ""
    parameters = [p for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def summary(thing):
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())


def members(name, kind):
    for key in dir(kind):
        owner = next(base for base in kind.__mro__ if key in vars(base))
        if owner.__module__.startswith("feedline") and (key[0] != "_" or key in SPECIAL):
            value = getattr(kind, key)
            is_method = inspect.isroutine(value) and not isinstance(value, cached_property)
            described = is_method or isinstance(value, property | cached_property | type)
            yield (
                f"{name}.{key}{signature(value) if is_method else ''}",
                described and summary(value),
            )


def sections():
    """By section, each name with its signature, and its summary."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        entries = found[f"`{module.__name__}`"] = []
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                is_bare = name in NAME_ONLY
                entries.append((name if is_bare else name + signature(value), summary(value)))
                if isinstance(value, type) and not is_bare:
                    entries += members(name, value)
        if module is fl:
            found["Indexable datasets"] = list(members("dataset", fl.Dataset))
            found["Streams"] = list(members("stream", fl.Stream))
    return found


def fields():
    found = {
        name: getattr(kind, "_fields", None) or [each.name for each in dataclasses.fields(kind)]
        for name, kind in RESULTS.items()
    }
    ragged = [name for name in vars(fl.Ragged.from_list([[0]])) if name[0] != "_"]
    return {"Field(**options)": list(Options.__annotations__), "Ragged": ragged, **found}


def lines():
    return [
        *(f"{title}: {name}" for title, entries in sections().items() for name, _ in entries),
        *(f"{name}: {', '.join(each)}" for name, each in fields().items()),
    ]


def page():
    text = HEAD
    for title, entries in sections().items():
        text += f"\n## {title}\n\n| Name | |\n| --- | --- |\n"
        # Members that several classes share are shown once, on the last.
        shown = {
            (name.partition("(")[0].rpartition(".")[2], about): name for name, about in entries
        }
        text += "".join(
            f"| `{name}` | {about} |\n"
            for name, about in entries
            if about and ".__" not in name and name in shown.values()
        )
    text += "\n## Options and results\n\n| Of | Fields |\n| --- | --- |\n"
    return text + "".join(
        f"| `{name}` | `{'`, `'.join(each)}` |\n" for name, each in fields().items()
    )


if __name__ == "__main__":
    PAGE.write_text(page())
