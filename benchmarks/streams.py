"""Prints how shuffled streams and tables compare with a library that reads the same in order.

Each run is the first epoch of a new loader with default settings, `fl.read` included, and with an
empty cache folder. The serial share is the CPU time of the loop's thread, plus the time for which
other threads hold the GIL, as py-spy samples it.
"""

import argparse
import functools
import io
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

import feedline as fl

FILES, BATCH, SAMPLES_A_SECOND = 8, 1024, 200


class Workload(NamedTuple):
    title: str
    ours: Callable[..., int]
    """Takes options for the loader. It gives a count of the work done, as `peer` does."""
    peer: Callable[[], int]
    peer_name: str
    unit: str = "rows"


def _floats(rng: Any, rows: int) -> Any:
    return pa.table({f"x{n}": rng.random(rows, np.float32) for n in range(20)})


def _numbers(rng: Any, rows: int) -> Any:
    """A click log: 13 floats and 26 ids."""
    floats = {f"x{n}": rng.random(rows, np.float32) for n in range(13)}
    return pa.table(floats | {f"c{n}": rng.zipf(1.2, rows).astype(np.int32) for n in range(26)})


def _records(rng: Any, rows: int) -> Any:
    words = np.array(re.findall(r"[a-z]{3,}", corpora.paragraphs()[5000] * 9)[:50], object)
    names = (
        words[rng.integers(len(words), size=rows)]
        + " "
        + words[rng.integers(len(words), size=rows)]
    )
    numbers = {f"x{n}": rng.random(rows).round(5) for n in range(6)}
    return pa.table({"id": rng.integers(10**9, size=rows), "name": names, **numbers})


def _write_lines(table: Any, path: Path) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


_WRITERS = {"parquet": pq.write_table, "csv": pyarrow.csv.write_csv, "jsonl": _write_lines}


@functools.cache
def _tables(make: Callable[..., Any], suffix: str, rows: int) -> Path:
    def write(folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(FILES):
            table = make(np.random.default_rng(number), rows // FILES)
            _WRITERS[suffix](table, folder / f"{number}.{suffix}")

    return corpora.made(f"streams{make.__name__}-{rows}-{suffix}", write)


@functools.cache
def _shards() -> Path:
    def write(folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        images = sorted(corpora.jpeg_folder(1).glob("*/*"))
        for shard in range(2 * FILES):
            with tarfile.open(folder / f"{shard:02}.tar", "w") as archive:
                for row, path in enumerate(images[shard % FILES :: FILES]):
                    for suffix, data in ("cls", b"%d" % row), ("jpg", path.read_bytes()):
                        info = tarfile.TarInfo(f"{shard}-{row}.{suffix}")
                        info.size = len(data)
                        archive.addfile(info, io.BytesIO(data))

    return corpora.made("streams-shards", write)


@functools.cache
def _texts() -> Path:
    """A dictionary and Python's library, in documents of about 3 KB. No text is repeated."""

    def write(folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        library = Path(sysconfig.get_path("stdlib"))
        code = (path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts)
        whole = "\n".join([*corpora.paragraphs(), *(p.read_text("utf-8", "ignore") for p in code)])
        ends = np.random.default_rng(0).lognormal(7.5, 1, len(whole) // 1000).astype(int).cumsum()
        texts = [whole[a:b] for a, b in itertools.pairwise([0, *ends[ends < len(whole)]])]
        for number in range(FILES):
            _write_lines(pa.table({"text": texts[number::FILES]}), folder / f"{number}.jsonl")

    return corpora.made("streams-texts", write)


def _epoch(data: Any, size: int, **options: Any) -> int:
    with fl.Loader(data, size, shuffle=True, seed=0, **options) as loader:
        return sum(len(next(iter(batch.values()))) for batch in loader)


def _table(title: str, files: tuple[Any, ...], read: Any, name: str, size: int = BATCH) -> Workload:
    def ours(**options: Any) -> int:
        return _epoch(fl.read(_tables(*files), stream=size == BATCH), size, **options)

    def peer() -> int:
        folder = _tables(*files)
        paths = [folder] if read is pq.read_table else sorted(folder.iterdir())
        return sum(read(path).num_rows for path in paths)

    return Workload(title, ours, peer, name)


def _mix(stream: bool, **options: Any) -> int:
    streamed = fl.read(_tables(_floats, "parquet", 2_000_000), stream=stream)
    rows = _floats(np.random.default_rng(9), 100_000)
    in_memory = fl.arrays(**{name: rows[name].to_numpy() for name in rows.column_names})
    mixed = fl.mix({"files": streamed, "memory": in_memory}, epoch_size=4_000_000)
    return _epoch(mixed, BATCH, **options)


def _images(stream: bool, **options: Any) -> int:
    data = fl.vision.decode(fl.read(_shards(), stream=stream), field="jpg", size=224)
    return _epoch(data, 64, **options)


@functools.cache
def _tokenizer() -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")


def _packed(tokenizer: Any, **options: Any) -> Any:
    rows = fl.tokenize(fl.read(_texts(), stream=True), tokenizer).pack(1024)
    return fl.Loader(rows, 32, shuffle=True, seed=0, **options)


def _tokens(**options: Any) -> int:
    with _packed(_tokenizer(), **options) as loader:
        return sum(np.count_nonzero(batch["segment_ids"]) for batch in loader)


@functools.cache
def _strings() -> list[str]:
    return pyarrow.json.read_json(_texts() / "0.jsonl")["text"].to_pylist()


def _bare_tokens() -> int:
    """Of one file, from strings that are in memory."""
    return sum(map(len, _tokenizer().encode_batch_fast(_strings(), add_special_tokens=False)))


WORKLOADS = {
    "parquet": _table(
        "Streamed Parquet of 20 floats",
        (_floats, "parquet", 8_000_000),
        pq.read_table,
        "`pq.read_table`",
    ),
    "jsonl": _table(
        "Streamed JSON Lines",
        (_records, "jsonl", 2_000_000),
        pyarrow.json.read_json,
        "`pyarrow.json`",
    ),
    "csv": _table(
        "Streamed CSV", (_records, "csv", 4_000_000), pyarrow.csv.read_csv, "`pyarrow.csv`"
    ),
    "indexed": _table(
        "Parquet of 39 numbers by index",
        (_numbers, "parquet", 3_000_000),
        pq.read_table,
        "`pq.read_table`",
        65_536,
    ),
    "mix": Workload(
        "A mix with a stream in it",
        functools.partial(_mix, True),
        functools.partial(_mix, False),
        "The same by index",
    ),
    "tar": Workload(
        "Streamed tars of JPEGs",
        functools.partial(_images, True),
        functools.partial(_images, False),
        "The same by index",
    ),
    "tokens": Workload(
        "JSON Lines to packed GPT-2 batches", _tokens, _bare_tokens, "The bare tokenizer", "tokens"
    ),
}


def _run(work: Callable[[], int]) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as os.environ["FEEDLINE_CACHE"]:
        began = time.perf_counter()
        return work(), time.perf_counter() - began


def _rates(workload: Workload, repeats: int) -> tuple[float, float]:
    """The medians of ours and the peer's, which take turns after one run to warm the files."""
    runs = [(_run(workload.ours), _run(workload.peer)) for _ in range(repeats + 1)][1:]
    (done, _), (theirs, _) = runs[0]
    if workload.unit == "rows" and done != theirs:
        raise SystemExit(f"{workload.title}: {done} rows, but the peer has {theirs}")
    ours, peer = (
        statistics.median(count / seconds for count, seconds in side) for side in zip(*runs)
    )
    return ours, peer


def _serial_share(workload: Workload, seconds: int = 4) -> float:
    """On a thread for each core, since on two cores the default may keep work on the loop's."""
    work = functools.partial(workload.ours, executor="thread", workers=os.cpu_count())
    with tempfile.NamedTemporaryFile("r") as file:
        how = f"record --gil --threads --nonblocking -f raw -r {SAMPLES_A_SECOND} -d {seconds}"
        command = [Path(sys.executable).with_name("py-spy"), *how.split(), "-o", file.name]
        spy = subprocess.Popen([*command, "-p", str(os.getpid())], stdout=subprocess.DEVNULL)
        began, loop, total = time.perf_counter(), -time.thread_time(), -time.process_time()
        while spy.poll() is None:
            _run(work)
        loop, total = loop + time.thread_time(), total + time.process_time()
        stacks = [line for line in file if f"{Path(__file__).name}:" not in line]
    held = sum(int(line.rpartition(" ")[2]) for line in stacks) / SAMPLES_A_SECOND
    return (loop + held * (time.perf_counter() - began) / seconds) / total


def _first_batch_seconds() -> float:
    """In a new interpreter, from before Feedline is imported. The tokenizer is given by name."""
    program = (
        "import sys, time; began = time.perf_counter(); import feedline as fl\n"
        "texts = fl.read(sys.argv[1], stream=True)\n"
        "rows = fl.tokenize(texts, 'openai-community/gpt2').pack(1024)\n"
        "with fl.Loader(rows, 32, shuffle=True) as loader:\n"
        "    next(iter(loader)); print(time.perf_counter() - began)"
    )
    command, env = [sys.executable, "-c", program, _texts()], os.environ | {"HF_HUB_OFFLINE": "1"}
    return statistics.median(float(subprocess.check_output(command, env=env)) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description="Times streams and tables.")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="three runs, and no serial share")
    arguments = parser.parse_args()
    lines = ["| Workload | Feedline | Against | Ratio | Serial share |", "| --- " * 5 + "|"]
    for name in (names := arguments.workloads or WORKLOADS):
        workload = WORKLOADS[name]
        ours, peer = _rates(workload, 3 if arguments.quick else 7)
        share = "" if arguments.quick else f"{_serial_share(workload):.0%}"
        lines.append(
            f"| {workload.title} | {ours:,.0f} {workload.unit}/s "
            f"| {workload.peer_name}, {peer:,.0f} | {ours / peer:.2f}x | {share} |"
        )
    if "tokens" in names:
        lines += ["", f"The first batch of packed tokens takes {_first_batch_seconds():.2f} s."]
    print(table := "\n".join(lines))
    corpora.RESULTS.mkdir(parents=True, exist_ok=True)
    (corpora.RESULTS / "streams.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
