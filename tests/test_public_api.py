"""What programs may rely on. A line of the fixture may gain options, but never lose one."""

import public_api
import pytest

PINNED = public_api.RECORD.read_text().splitlines()


@pytest.mark.heavy  # The integrations' names import their trainers.
def test_names_and_signatures_are_those_pinned():
    assert public_api.lines() == [line for line in PINNED if not line.startswith("feedline ")]


@pytest.mark.parametrize("command", public_api.COMMANDS)
def test_flags_are_those_pinned(command):
    assert public_api.flags(command) in PINNED
