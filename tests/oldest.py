"""Prints the lowest versions that pyproject.toml allows, as requirements for `make test-oldest`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"].values()
for requirement in [*project["dependencies"], *(each for extra in extras for each in extra)]:
    if not (
        found := re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)(?:,<[\d.]+)?(;.*)?", requirement)
    ):
        raise SystemExit(f"{requirement} must give its lowest version, as in name>=1.2")
    print(f"{found[1]}=={found[2]}{found[3] or ''}")
