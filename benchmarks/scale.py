"""Prints how time and memory behave as data and epochs grow, as Markdown. Needs Linux."""

import collections
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import contenders
import corpora
import numpy as np
import token_contenders
from corpora import RESULTS
from user_datasets import LargeImages, Rows

import feedline as fl
from feedline.engine.engine import LoaderEngine


def megabytes(key: str, file: str = "/proc/self/status") -> float:
    lines = Path(file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def workers() -> list[str]:
    return Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()


def shared_megabytes() -> float:
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    files = [link for link in links if "memfd:feedline" in os.path.realpath(link)]
    return sum(os.stat(link).st_blocks for link in files) * 512 / 1e6


def huge_orders() -> str:
    def first_batch(rows: int, position: int) -> float:
        began = time.perf_counter()
        loader = fl.Loader(np.broadcast_to(np.arange(8), (rows, 8)), 32, shuffle=True)
        if position:
            loader.load_state_dict(loader.state_dict() | {"position": position})
        next(iter(loader))
        return time.perf_counter() - began

    lines = []
    for title, depth in (("First batch", 0), ("Resume 90% into an epoch", 0.9)):
        times = [[first_batch(n, int(n * depth)) for n in (10**5, 10**10)] for _ in range(200)]
        small, large = (statistics.median(each) * 1e6 for each in zip(*times))
        lines.append(
            f"| {title}, 10^10 shuffled rows against 10^5 | {large:.0f} us against {small:.0f} us "
            f"({large / small:.2f}x); the process peaks at {megabytes('VmHWM'):.0f} MB "
            "| at most 2x, under 100 MB |"
        )
    return "\n".join(lines)


def many_epochs() -> str:
    def after(epochs: int) -> str:
        while loader.epoch < epochs:
            for _ in loader:
                pass
        private = sum(megabytes("RssAnon", f"/proc/{pid}/status") for pid in ["self", *workers()])
        descriptors = len(os.listdir("/proc/self/fd"))
        return f"{private + shared_megabytes():.0f} MB and {descriptors} descriptors"

    with fl.Loader(LargeImages(), 64, shuffle=True) as loader:
        sizes = f"{after(8)}, then {after(80)}; {len(workers())} workers"
        return f"| Large samples after 8 epochs, then 80 | {sizes} | level |"


def shared_array(mapped: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        shape = (250_000, 1000)
        x: Any = np.ones(shape, np.float32)
        if mapped:
            np.save(f"{folder}/x.npy", x)
            x = np.load(f"{folder}/x.npy", mmap_mode="r")
        with fl.Loader(Rows(x, np.arange(len(x))), 32, shuffle=True, workers=2) as loader:
            for _ in loader:
                pass
            private = max(megabytes("RssAnon", f"/proc/{pid}/status") for pid in workers())
            return (
                f"| 2 worker processes over a 1 GB {'memmap' if mapped else 'array'} "
                f"| {shared_megabytes():.0f} MB shared, batch buffers included; "
                f"{private:.0f} MB in each worker | {'no copy' if mapped else 'one copy'} |"
            )


def endless_stream() -> str:
    def after(steps: int) -> str:
        sizes = [megabytes("RssAnon") for n, _ in enumerate(loader.steps(steps)) if n % 500 == 0]
        return f"{statistics.median(sizes):.0f} MB"

    rows = fl.stream(lambda: ((np.full(256, index), index) for index in itertools.count()))
    with fl.Loader(rows, 32, shuffle=True) as loader:
        first, later = after(30_000), after(300_000)
        return f"| An endless stream over 30k steps, then 300k | {first}, then {later} | level |"


def overlap() -> str:
    """Steps of 10 ms that wait, as for a GPU, on batches of 8 that take 10 ms to load."""

    def wait() -> None:
        time.sleep(0.01)

    def waits_for_storage() -> Iterator[int]:
        for index in itertools.count():
            if index % 8 == 0:
                wait()
            yield index

    def computes(index: int) -> int:
        end = time.thread_time() + 0.01 / 8
        while time.thread_time() < end:
            pass
        return index

    def seconds(batches: Iterable[Any]) -> float:
        began = time.perf_counter()
        for _ in batches:
            wait()
        return time.perf_counter() - began

    cases = {
        "a generator that waits": fl.stream(waits_for_storage),
        "a stream's map in pure Python": fl.stream(itertools.count).map(computes),
    }
    lines = []
    for title, data in cases.items():
        runs = []
        for _ in range(3):
            with fl.Loader(data, 8) as loader:
                start_up = seconds(loader.steps(100)) - seconds(range(100))
                runs.append((start_up, seconds(loader.steps(400)) / seconds(range(400))))
        start_up, ratio = map(statistics.median, zip(*runs))
        lines.append(
            f"| Steps of 10 ms, with 10 ms of loading in {title} | {ratio:.2f}x the steps alone, "
            f"after 100 steps that lose {start_up:.2f} s | at most 1.15x |"
        )
    return "\n".join(lines)


def epoch_ends() -> str:
    """Steps of 1 ms that wait, as for a GPU, over 1,000 epochs of 100 rows."""
    data, lines = Rows(*(column[:100] for column in corpora.fashion_mnist())), []
    loaders = {
        "the default": fl.Loader(data, 32, shuffle=True),
        "2 workers": fl.Loader(data, 32, shuffle=True, workers=2),
        "PyTorch with 0 workers": contenders.pytorch(data, 32, 0).__self__,
    }
    waits: dict[str, list[float]] = {name: [] for name in loaders}
    for _, (name, loader) in itertools.product(range(10), loaders.items()):
        for _ in range(100):
            waited, began = 0.0, time.perf_counter()
            for _ in loader:
                waited += time.perf_counter() - began
                time.sleep(0.001)
                began = time.perf_counter()
            waits[name].append((waited + time.perf_counter() - began) * 1e3)
    for name, each in waits.items():
        median, rare = np.percentile(each, [50, 99])
        lines.append(f"{name} {median:.2f} ms ({rare:.2f} at the 99th percentile)")
    return (
        "| All the waiting in an epoch of 100 rows, over 1,000 epochs with steps of 1 ms "
        f"| {'; '.join(lines)} | no stall |"
    )


def importing() -> str:
    def seconds(statement: str) -> float:
        timed = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", timed]))

    statements = "import numpy", "import feedline", "from feedline import Loader"
    times = [list(map(seconds, statements)) for _ in range(21)]
    numpy, bare, loader = map(statistics.median, zip(*times))
    return (
        f"| `import feedline`, against {numpy * 1e3:.0f} ms for `import numpy` "
        f"| {bare / numpy:.2f}x, as names load on first use; {loader / numpy:.2f}x with `Loader` "
        "and NumPy | at most 1.5x |"
    )


def _medians(*cases: Callable[[], object]) -> list[float]:
    """Microseconds for each, taking turns."""
    times = [[timeit.timeit(case, number=1) * 1e6 for case in cases] for _ in range(100)]
    return list(map(statistics.median, zip(*times)))


def token_batches() -> str:
    texts = token_contenders.three_sources()
    data = token_contenders.mixed(texts)

    def resume(step: int) -> Callable[[], object]:
        def run() -> object:
            loader = fl.Loader(data, 16, shuffle=True)
            epoch, within = divmod(step, len(loader))
            place = {"epoch": epoch, "step": within, "position": 16 * within}
            loader.load_state_dict(loader.state_dict() | place)
            return next(iter(loader))

        return run

    early, late = _medians(resume(10), resume(10**6))
    tracemalloc.start()
    fitted = fl.arrays(texts[0]).pack(2048, strategy="fit")
    held = tracemalloc.get_traced_memory()[0] / len(texts[0])
    tracemalloc.stop()
    tokens = len(texts[0].values)
    budgeted = fl.Loader(
        texts[0], fl.Budget(4096, 0), shuffle=True, collate=fl.Collate(pad_value=0)
    )
    loader, sizes = fl.Loader(data, 16, shuffle=True), []
    for steps in 5_000, 50_000:
        collections.deque(loader.steps(steps), 0)
        sizes.append(megabytes("RssAnon"))
    return (
        f"| Resume a mixed, packed pipeline at step 10^6 against 10 | {late:.0f} us against "
        f"{early:.0f} us ({late / early:.2f}x) | at most 2x |\n"
        f"| Its memory at steps 5k and 55k | {sizes[0]:.0f} MB, then {sizes[1]:.0f} MB | level |\n"
        f'| `"fit"` into rows of 2,048 | {1 - tokens / (2048 * len(fitted)):.2%} padding; '
        f"{held:.0f} bytes a document | under 2% |\n"
        f"| `Budget(4096)` | {1 - tokens / sum(batch.size for batch in budgeted):.2%} padding "
        "| under 5% |"
    )


def many_ranks() -> str:
    def steps(ranks: int) -> Callable[[], object]:
        data = np.broadcast_to(np.arange(8), (10**11, 8))
        loader = fl.Loader(data, 32, shuffle=True, shard=(1, ranks), workers=0)
        return lambda: list(loader.steps(1024))

    few, many = (each / 1024 for each in _medians(steps(2), steps(1024)))
    return (
        "| A batch of 10^11 rows on one of 1,024 ranks, against one of 2 "
        f"| {many:.2f} us against {few:.2f} us | level |"
    )


def cost_of_stats() -> str:
    """Too small to show in throughput, so the work that it does is counted and timed."""
    loader = fl.Loader(fl.arrays(*corpora.fashion_mnist()), 32, shuffle=True)
    for _ in range(5):
        seconds = timeit.timeit(lambda: collections.deque(loader, 0), number=4)
    clock, note, calls, spent = time.perf_counter, LoaderEngine._note, itertools.count(), []
    for module in list(sys.modules.values()):  # Some have imported the clock by its name.
        if module.__name__.startswith(("time", "feedline")) and "perf_counter" in vars(module):
            module.perf_counter = lambda: (next(calls), clock())[1]
    LoaderEngine._note = lambda *given: spent.append(timeit.timeit(lambda: note(*given), number=1))
    for _ in range(4):
        collections.deque(loader, 0)
    each = timeit.timeit(
        "sums['a'] += clock() - 1.0", "sums = {'a': 0}", number=10**5, globals={"clock": clock}
    )
    share = (sum(spent) + next(calls) * each / 10**5) / seconds
    return f"| The counting behind `stats()`, arrays at batch 32 | {share:.2%} | under 2% |"


def main() -> None:
    lines = ["| Case | Measured | Target |\n| --- | --- | --- |"]
    for case in (
        importing,
        epoch_ends,
        huge_orders,
        many_epochs,
        functools.partial(shared_array, False),
        functools.partial(shared_array, True),
        endless_stream,
        overlap,
        token_batches,
        many_ranks,
        cost_of_stats,
    ):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            lines.append(pool.submit(case).result())
        print(lines[-1], flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / "scale.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
