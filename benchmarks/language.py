"""Prints the tokens a second of two language-model pipelines, beside their peers'.

python benchmarks/language.py [stream] [chats] [--quick]

Every set-up runs in a process of its own, on the same two cores. Each loader's settings are tried
once, and the best of each are then timed in turn. The tokenizer is GPT-2's, from the Hugging Face
hub, or the one that TOKENIZER names.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import jobs
import language_contenders as contenders
import language_data
from language_contenders import Batches

BARE, DATASETS, ZEPHON = "The bare tokenizer", "datasets and PyTorch", "Zephon"


class Setup(NamedTuple):
    loader: str
    setting: str
    make: Callable[..., Batches]
    arguments: tuple[Any, ...] = ()
    threads: bool = True
    """Whether the tokenizer may use threads of its own."""


class Workload(NamedTuple):
    title: str
    prepare: Callable[[], object]
    """Writes the data and downloads the tokenizer, as the set-ups run offline."""
    setups: list[Setup]
    summary: Callable[[Batches], object]
    """What was delivered. It must be the same for every loader."""
    targets: dict[str, float]
    lead_in: float
    """The seconds that are not timed, in which workers start."""
    seconds: float


def _text_is_the_corpus(epoch: Batches) -> object:
    with contextlib.closing(_endless(epoch)) as batches:
        rows = next(batches)["input_ids"]
    text, pieces = language_data.whole_text(), []
    for row in rows.tolist():
        pieces += contenders.tokenizer().decode(row, False).split("<|endoftext|>")
    # A row may begin or end within a character.
    if not all(each[2:-2] in text for each in pieces):
        raise SystemExit("A batch holds text that is not in the corpus")
    return tuple(rows.shape), str(rows.dtype)


def _sums(epoch: Batches) -> object:
    names = "input_ids", "labels", "position_ids"
    each = [[int(batch[name].sum()) for name in names] for batch in epoch()]
    return list(map(sum, zip(*each)))


WORKLOADS = {
    "stream": Workload(
        "zstd JSON Lines, tokenised, packed and mixed as streams",
        lambda: (language_data.documents(), contenders.tokenizer(), contenders.wrapped_tokenizer()),
        [
            Setup("Feedline", "the default", contenders.feedline_stream, ("auto",)),
            Setup(BARE, "its own threads", contenders.bare, (0,)),
            Setup(BARE, "2 processes", contenders.bare, (2,), False),
            Setup(DATASETS, "no workers", contenders.datasets_stream, (0,)),
            Setup(DATASETS, "2 workers", contenders.datasets_stream, (2,), False),
            Setup(ZEPHON, "2 threads, `tokenize`", contenders.zephon_stream, ("threads", 2, True)),
            Setup(ZEPHON, "2 processes, a map", contenders.zephon_stream, ("process", 2, False)),
        ],
        _text_is_the_corpus,
        {BARE: 10, DATASETS: 1, ZEPHON: 1},
        # Tokens that were made while the workers started still come out some seconds later.
        lead_in=7,
        seconds=8,
    ),
    "chats": Workload(
        "Cached chats, packed with labels, as flat batches",
        language_data.chats,
        [
            Setup("Feedline", "the default", contenders.feedline_chats),
            Setup(DATASETS, "no workers", contenders.datasets_chats, (0, None)),
            Setup(DATASETS, "2 workers", contenders.datasets_chats, (2, None)),
            Setup(DATASETS, "2 workers, NumPy format", contenders.datasets_chats, (2, "numpy")),
        ],
        _sums,
        {DATASETS: 10},
        lead_in=0.5,
        seconds=2,
    ),
}


def _endless(epoch: Batches) -> Any:
    while True:
        yield from epoch()


def _rate(epoch: Batches, lead_in: float, seconds: float) -> float:
    """Tokens a second. The loader is started anew, and stopped, so it takes no other's time."""
    with contextlib.closing(_endless(epoch)) as batches:
        next(batches)
        for duration in lead_in, seconds:
            began, tokens = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < duration:
                batch = next(batches)
                tokens += batch if isinstance(batch, int) else batch["input_ids"].numel()
    return tokens / elapsed


def _serve(setup: Setup, pipe: Connection) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    # PyTorch's workers are then forked, as they are in a program started by hand.
    multiprocessing.set_start_method(None, force=True)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    if not setup.threads:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    epoch = setup.make(*setup.arguments)
    while call := pipe.recv():
        pipe.send(call(epoch))


@contextlib.contextmanager
def _served(setup: Setup) -> Iterator[Callable[[Any], Any]]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(setup, theirs))
    process.start()
    theirs.close()

    def ask(call: Any) -> Any:
        pipe.send(call)
        return pipe.recv()

    try:
        yield ask
        pipe.send(None)
        process.join(10)
    finally:
        process.kill()


def _measure(workload: Workload, repeats: int) -> dict[Setup, list[float]]:
    workload.prepare()
    rate = functools.partial(_rate, lead_in=workload.lead_in, seconds=workload.seconds)
    with contextlib.ExitStack() as stack:
        asks, tried = {}, {}
        for setup in workload.setups:
            asks[setup] = stack.enter_context(_served(setup))
            tried[setup] = asks[setup](rate)
            print(f"{setup.loader}, {setup.setting}: {tried[setup]:,.0f} tokens/s", flush=True)
        by_speed = sorted(tried, key=tried.__getitem__)
        runs = {each: [tried[each]] for each in {s.loader: s for s in (*tried, *by_speed)}.values()}
        summaries = {each: asks[each](workload.summary) for each in runs if each.loader != BARE}
        if len(set(map(repr, summaries.values()))) > 1:
            raise SystemExit(f"The loaders did not deliver the same: {list(summaries.values())}")
        for _ in range(repeats - 1):
            for setup, rates in runs.items():
                rates.append(asks[setup](rate))
    return runs


def _first_batch_seconds() -> float:
    """From before a new interpreter imports NumPy and Feedline, to the stream's first batch."""
    program = (
        "import time; began = time.perf_counter(); import language_contenders as contenders\n"
        "with contenders.stream_loader() as loader:\n"
        "    next(iter(loader)); print(time.perf_counter() - began)"
    )
    how = {"cwd": Path(__file__).parent, "env": {**os.environ, "HF_HUB_OFFLINE": "1"}}
    return float(subprocess.check_output([sys.executable, "-c", program], **how))


def _lines(workload: Workload, runs: dict[Setup, list[float]]) -> Iterator[str]:
    ours = statistics.median(runs[workload.setups[0]])
    for number, (setup, rates) in enumerate(runs.items()):
        median, verdict = statistics.median(rates), " | "
        if target := workload.targets.get(setup.loader):
            verdict = f"{ours / median:.2f}x | {target:g}x "
            verdict += "met" if ours / median >= target else "**missed**"
        yield (
            f"| {workload.title * (not number)} | {setup.loader} | {setup.setting} "
            f"| {median / 1e6:.2f} ({min(rates) / 1e6:.2f} to {max(rates) / 1e6:.2f}) | {verdict} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Times two language-model pipelines.")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="one run of each")
    arguments = parser.parse_args()
    lines = [
        "| Workload | Loader | Best setting | Million tokens/s | Feedline against it | Target |",
        "| --- " * 6 + "|",
    ]
    for name in arguments.workloads or WORKLOADS:
        runs = _measure(WORKLOADS[name], 1 if arguments.quick else 3)
        lines += _lines(WORKLOADS[name], runs)
        rates = {each.loader: statistics.median(runs[each]) for each in runs if each.loader != BARE}
        ours, peer = rates.pop("Feedline"), max(rates, key=rates.__getitem__)
        jobs.record(name, jobs.Job("tokens", ours, peer, rates[peer]))
    if "stream" in (arguments.workloads or WORKLOADS):
        seconds = statistics.median(_first_batch_seconds() for _ in range(3))
        lines += ["", f"The stream's first batch takes {seconds:.2f} s."]
    print(table := "\n".join(lines))
    corpora.RESULTS.mkdir(parents=True, exist_ok=True)
    (corpora.RESULTS / "language.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
