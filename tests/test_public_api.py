"""What programs may rely on. A line of the fixture may gain options, but never lose one."""

import re

import public_api
import pytest
from support import ROOT

from feedline.cli.main import main

PINNED = (ROOT / "tests/fixtures/public-api.txt").read_text().splitlines()


def test_names_and_signatures_are_those_pinned():
    assert public_api.lines() == [line for line in PINNED if not line.startswith("feedline ")]


@pytest.mark.parametrize("command", ["inspect", "check", "bench", "index"])
def test_flags_are_those_pinned(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = sorted(set(re.findall(r"--[\w-]+", capsys.readouterr().out)))
    assert f"feedline {command}: {' '.join(flags)}" in PINNED


def test_the_reference_is_up_to_date():
    assert public_api.PAGE.read_text() == public_api.page(), "run tests/public_api.py"
