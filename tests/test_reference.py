"""The site builds strictly, and its reference describes every public name and argument."""

import html
import inspect
import re
import subprocess
import sys

import public_api
import pytest
from support import ROOT

import feedline as fl
from feedline.batch.field import Options

pytestmark = pytest.mark.heavy  # The integrations' names import their trainers.


def arguments(thing):
    if thing is fl.Field:
        return set(Options.__annotations__)
    try:
        return set(inspect.signature(thing).parameters) - {"self"}
    except ValueError:  # A subclass of a built-in type has none of its own.
        return set()


def described(thing):
    """The names that begin lines of `name: text`, or of `name, name: text`."""
    lines = re.findall(r"^([a-z_]\w*(?:, \w+)*): \S", inspect.getdoc(thing) or "", re.M)
    return {name for line in lines for name in line.split(", ")}


def test_docstrings_describe_every_argument_and_no_other():
    wrong = {
        name: arguments(thing) ^ described(thing) or "no docstring"
        for name, thing in public_api.callables().items()
        if not inspect.getdoc(thing) or arguments(thing) != described(thing)
    }
    assert wrong == {}


def test_the_site_builds_and_shows_every_argument(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr

    reference = "".join(page.read_text("utf-8") for page in tmp_path.glob("api/*.html"))
    pieces = re.split(r'<h\d id="(feedline[\w.]*)"', reference)
    shown = {
        name: set(re.findall(r"\w+", " ".join(re.findall(r"<tr>\s*<td>(.*?)</td>", text))))
        for name, text in zip(pieces[1::2], pieces[2::2])
    }
    callables = public_api.callables()
    assert [name for name in callables if name not in shown] == []
    assert [name for name, thing in callables.items() if arguments(thing) - shown[name]] == []

    for page in tmp_path.rglob("*.html"):
        text = html.unescape(page.read_text("utf-8"))
        assert not re.search(r'<(script|link|img)\b[^>]*="(https?:)?//', text), page.name
