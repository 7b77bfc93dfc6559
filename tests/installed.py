"""Installs the package as a user would, away from the checkout, and runs the README's example.

Give any of wheel, sdist and git. Each goes into a new venv, without extras.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
CHECKS = """
import pathlib, sys
home = pathlib.Path(fl.__file__).parent
assert home.is_relative_to(sys.prefix), home
assert (home / "py.typed").exists() and (home / "_native.pyi").exists()
assert loader.stats().executor == "process" and loader.stats().rows == 3000
np.save("x.npy", x)
assert sum(len(*batch.values()) for batch in fl.Loader(fl.read("x.npy"), 64, workers=2)) == 1000
pathlib.Path("x.csv").write_text("a,b\\n1,2\\n")
try:
    fl.read("x.csv")
except ImportError as error:
    assert "pip install pyarrow" in str(error)
else:
    sys.exit("an extra was installed unasked")
"""


def run(*command, folder):
    subprocess.run(command, check=True, cwd=folder, stdout=subprocess.DEVNULL)


def example():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    return code.replace("shuffle=True", "shuffle=True, executor='process', workers=2")


def check(kind, folder):
    package = f"git+{ROOT.as_uri()}"
    if kind != "git":
        run(sys.executable, "-m", "build", "-q", f"--{kind}", "-o", "dist", ROOT, folder=folder)
        (package,) = (folder / "dist").iterdir()
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", folder=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", package, folder=folder)
    (folder / "example.py").write_text(example() + CHECKS)
    run(python, "-I", "-W", "error", "example.py", folder=folder)
    run(folder / "venv/bin/feedline", "check", "x.npy", folder=folder)


for kind in sys.argv[1:] or ["wheel", "sdist", "git"]:
    with tempfile.TemporaryDirectory() as folder:
        check(kind, Path(folder))
    print(f"Installed from {kind}, the README's example runs on worker processes")
