"""Installs the package as a user would, away from the checkout, and runs the README's example.

Give any of sdist, git and the path of a wheel. Each goes into a new venv, without extras.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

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
# Without Pillow, only the extension can have decoded the picture.
WHEEL_CHECKS = """
import importlib.metadata, importlib.util, shutil
from feedline import _native
assert not importlib.util.find_spec("PIL") and not any(map(shutil.which, ["cc", "c++", "gcc"]))
files = [pathlib.Path("red.jpg").read_bytes()]
(pixels,) = fl.Loader(fl.vision.decode(files, size=8), 1, workers=0)
assert pixels.shape == (1, 8, 8, 3) and np.allclose(pixels, [200, 30, 30], atol=2)
rows, crop = np.arange(1), fl.vision.CenterCrop(8)._spec
arguments = files, [(crop, 0, np.empty_like(pixels))], rows, rows, rows, 3, False, None, True
assert _native.render(*arguments, 2, True) == ([], 1), "our entropy decoder was left out"

mapped = {line.split()[-1] for line in pathlib.Path("/proc/self/maps").read_text().splitlines()}
assert all(path.startswith(sys.prefix) for path in mapped if "libjpeg" in path), mapped
package = importlib.metadata.distribution("feedline")
assert "Independent JPEG Group" in package.read_text("licenses/licenses/libjpeg-turbo.txt")
assert ("-abi3-" if sys.version_info >= (3, 12) else "-cp311-") in package.read_text("WHEEL")
assert "-manylinux" in package.read_text("WHEEL")
"""


def run(*command, folder, **environment):
    environment = os.environ | environment
    subprocess.run(command, check=True, cwd=folder, env=environment, stdout=subprocess.DEVNULL)


def example():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    return code.replace("shuffle=True", "shuffle=True, executor='process', workers=2")


def package_of(source, folder):
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    if source == "sdist":
        run(sys.executable, "-m", "build", "-q", "--sdist", "-o", "dist", ROOT, folder=folder)
        return next((folder / "dist").iterdir())
    return Path(source).resolve()


def check(source, folder):
    is_wheel, programs = source.endswith(".whl"), folder / "venv/bin"
    # A wheel must install and run with no program but those of its venv.
    path = {"PATH": str(programs)} if is_wheel else {}
    run(sys.executable, "-m", "venv", "--without-pip", "venv", folder=folder)
    pip = sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile"
    run(*pip, package_of(source, folder), folder=folder, **path)
    Image.new("RGB", (40, 30), (200, 30, 30)).save(folder / "red.jpg")
    (folder / "example.py").write_text(example() + CHECKS + WHEEL_CHECKS * is_wheel)
    run(programs / "python", "-I", "-W", "error", "example.py", folder=folder, **path)
    run(programs / "feedline", "check", "x.npy", folder=folder, **path)


for source in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as folder:
        check(source, Path(folder).resolve())
    print(f"Installed from {Path(source).name}, the README's example runs on worker processes")
