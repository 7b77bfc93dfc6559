"""Real data for the benchmarks, from Debian's packages or from paths in the environment."""

import gzip
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BUILD = Path(__file__).parent.parent / "build/benchmarks"
RESULTS = BUILD / "results"


def locate(variable: str, default: str, package: str) -> Path:
    path = Path(os.environ.get(variable, default))
    if not path.exists():
        raise SystemExit(f"{path} is missing. Run `apt-get install {package}`, or set {variable}")
    return path


def fashion_mnist() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    folder = locate("FASHION_MNIST", "/usr/share/datasets/fashion-mnist", "dataset-fashion-mnist")

    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784).astype(np.float32) / 255
    return images, read("train-labels-idx1-ubyte.gz", 8).astype(np.int64)


def paragraphs() -> list[str]:
    path = locate("GCIDE", "/usr/share/dictd/gcide.dict.dz", "dict-gcide")
    return re.split(r"\n\s*\n", gzip.decompress(path.read_bytes()).decode("latin-1"))


def token_rows(count: int, most: int = 128) -> list[NDArray[np.int32]]:
    """Paragraphs of an English dictionary, one id from 1 up for each word."""
    split = filter(None, map(re.compile(r"\w+").findall, map(str.lower, paragraphs())))
    vocabulary: dict[str, int] = {}
    rows = [
        np.array([vocabulary.setdefault(w, len(vocabulary) + 1) for w in words[:most]], np.int32)
        for words in itertools.islice(split, count)
    ]
    if len(rows) < count:
        raise SystemExit(f"The text has {len(rows)} paragraphs, and the benchmark needs {count}")
    return rows


def made(name: str, make: Callable[[Path], object]) -> Path:
    """Generated files are kept in the build folder for the next run."""
    path = BUILD / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_name(f"partial-{os.getpid()}-{name}"))
        partial.rename(path)
    return path


def parquet_file(scale: int) -> Path:
    """Random float32 columns, written with pyarrow's defaults."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = 2_000_000 * scale

    def make(path: Path) -> None:
        rng = np.random.default_rng(0)
        columns = {f"x{n:02}": rng.standard_normal(rows, np.float32) for n in range(20)}
        pq.write_table(pa.table(columns), path)

    return made(f"{rows}.parquet", make)


def json_lines_file(scale: int) -> Path:
    rows = 200_000 * scale

    def make(path: Path) -> None:
        texts = zip(range(rows), itertools.cycle(paragraphs()))
        records = ({"id": n, "label": len(text) % 10, "text": text} for n, text in texts)
        with path.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    return made(f"{rows}.jsonl", make)


def jpeg_folder(scale: int) -> Path:
    """The folder in IMAGES, or crops of photographs with the sizes and sampling of ImageNet."""
    if chosen := os.environ.get("IMAGES"):
        return Path(chosen)
    folder = made("2048-images", lambda path: _write_crops(path, 2048))

    def repeat(larger: Path) -> None:
        for path, number in itertools.product(folder.glob("*/*"), range(scale)):
            (larger / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, larger / path.parent.name / f"{number}-{path.name}")

    return made(f"{2048 * scale}-images", repeat)


def small_images(scale: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """As many as CIFAR has, and of its size: tiles of the photographs."""
    from PIL import Image

    paths = itertools.islice(itertools.cycle(sorted(jpeg_folder(1).glob("*/*"))), 500)
    sheets = np.stack([Image.open(path).convert("RGB").resize((320, 320)) for path in paths])
    tiles = sheets.reshape(-1, 10, 32, 10, 32, 3).swapaxes(2, 3).reshape(-1, 32, 32, 3)
    return np.concatenate([tiles] * scale), np.arange(len(tiles) * scale) % 10


def images_with_masks(scale: int) -> list[dict[str, str | int]]:
    """Paths of the photographs, each with a palette PNG of its regions of like colour."""
    from PIL import Image

    images = sorted(jpeg_folder(1).glob("*/*"))[:1024]

    def make(folder: Path) -> None:
        folder.mkdir()
        for number, path in enumerate(images):
            photo = Image.open(path).convert("RGB")
            smooth = photo.resize((12, 9), Image.Resampling.BOX).resize(photo.size)
            smooth.quantize(8).save(folder / f"{number}.png", bits=8)

    masks = made(f"masks-of-{jpeg_folder(1).name}", make)
    # The harness tells rows apart by their labels, as each loader draws its own crops.
    return scale * [
        {"image": str(path), "mask": f"{masks}/{number}.png", "label": number}
        for number, path in enumerate(images)
    ]


def _write_crops(folder: Path, count: int) -> None:
    from PIL import Image

    source = locate("PHOTOS", "/usr/share/backgrounds/mate/nature", "mate-backgrounds")
    photos = [Image.open(path).convert("RGB") for path in sorted(source.glob("*.jpg"))]
    rng, excess = np.random.default_rng(0), 0.0
    for number in range(count):
        photo = photos[number % len(photos)]
        area = 200_000 * rng.lognormal(-0.045, 0.3)
        ratio = rng.choice([4 / 3, 3 / 2, 3 / 4, 1], p=[0.5, 0.2, 0.2, 0.1])
        size = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        zoom = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.7, 1)
        left, top = (rng.uniform(0, room - side * zoom) for room, side in zip(photo.size, size))
        box = left, top, left + size[0] * zoom, top + size[1] * zoom
        image = photo.resize(size, Image.Resampling.LANCZOS, box)
        sampling = rng.choice(["4:4:4", "4:2:0", "4:2:2", "grey"], p=[0.76, 0.2, 0.02, 0.02])
        path = folder / f"class{number % 16:02}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        # The quality is steered so that the files average 110 KB.
        quality = int(np.clip(97 - excess / 200_000, 85, 100))
        if sampling == "grey":
            image.convert("L").save(path, quality=quality)
        else:
            image.save(path, quality=quality, subsampling=str(sampling))
        excess += path.stat().st_size - 110_000
