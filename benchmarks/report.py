"""Writes the results of the latest runs into docs/benchmarks.md, and draws its chart."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import jobs
from corpora import RESULTS
from harness import Result
from workloads import FEEDLINE, FIXED, NOT_PEERS, STAND_IN, WORKLOADS

ROOT = Path(__file__).parent.parent
_WORTH_TELLING = 1.1

Results = dict[str, list[Result]]


def _markdown(head: str, aligned: str, rows: Iterable[Iterable[str]]) -> str:
    rule = ["---:" if side == "r" else "---" for side in aligned]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head.split(", "), rule, *rows))


def _rate(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}"


def _cpu(result: Result) -> str:
    micro = result.cpu_per_row * 1e6
    return f"{micro:.3g}" if micro < 100 else _rate(micro)


def _megabytes(result: Result) -> str:
    return f"{result.peak_bytes / 1e6:,.0f}"


def peers_in(results: list[Result]) -> list[Result]:
    return [r for r in results if r.loader not in NOT_PEERS and not r.loader.startswith(FEEDLINE)]


def _ratio_and_goals(name: str, result: Result, results: list[Result]) -> tuple[str, str]:
    workload, rates = WORKLOADS[name], {each.loader: each.median for each in results}
    ratio = rates[FEEDLINE] / result.median
    shown = "" if result.loader.startswith(FEEDLINE) else f"{ratio:.2f}x"
    if result.loader == STAND_IN and "PyTorch" in rates:
        ratio = result.median / rates["PyTorch"]
        shown = f"{ratio:.2f}x PyTorch"
    goals = {"": {FIXED: 0.9, **workload.targets}, "aim ": workload.aims}
    return shown, "; ".join(
        f"{kind}{goal:g}x {'met' if ratio >= goal else '**missed**'}"
        for kind, each in goals.items()
        if (goal := each.get(result.loader))
    )


def table(name: str, results: list[Result]) -> str:
    rows = [
        (
            *result[:2],
            _rate(result.median),
            f"{_rate(result.lowest)} to {_rate(result.highest)}",
            _cpu(result),
            _megabytes(result),
            *_ratio_and_goals(name, result, results),
        )
        for result in results
    ]
    head = "Loader, Best setting, Rows/s, Range, CPU us/row, Peak MB, Feedline's ratio, Target"
    return f"### {WORKLOADS[name].title}\n\n{_markdown(head, 'llrrrrrl', rows)}"


def _losses(usual: Results) -> Iterator[tuple[str, ...]]:
    for name, results in usual.items():
        own, peers, label = results[0], peers_in(results), WORKLOADS[name].label
        cells = (
            [f"{p.loader} {_rate(p.median)}" for p in peers if p.median > own.median],
            [
                f"{p.loader} {_cpu(p)}"
                for p in peers
                if p.cpu_per_row * _WORTH_TELLING < own.cpu_per_row
            ],
            [
                f"{p.loader} {_megabytes(p)}"
                for p in peers
                if p.peak_bytes * _WORTH_TELLING < own.peak_bytes
            ],
        )
        if any(cells):
            ours = _rate(own.median), _cpu(own), _megabytes(own)
            yield (
                label,
                *(f"{', '.join(c)}; Feedline {o}" if c else "" for c, o in zip(cells, ours)),
            )
        for variant in (r for r in results[1:] if r.loader.startswith(FEEDLINE)):
            if faster := [
                f"{p.loader} {_rate(p.median)}" for p in peers if p.median > variant.median
            ]:
                yield (
                    label,
                    f"{', '.join(faster)}; {variant.loader} {_rate(variant.median)}",
                    "",
                    "",
                )


def _without_targets(text: str) -> str:
    """Targets are for those who work on Feedline, so the page leaves that last column out."""
    return re.sub(
        r"^.*\| Target \|\n(?:\|.*\n)+",
        lambda table: re.sub(r"[^|\n]*\|$", "", table[0], flags=re.M),
        text,
        flags=re.M,
    )


def _jobs_table(recorded: dict[str, jobs.Job]) -> str:
    rows = [
        (label, f"{_rate(ours)} {unit}/s", peer, _rate(theirs), f"{ours / theirs:.1f}x")
        for label, (unit, ours, peer, theirs) in recorded.items()
    ]
    return _markdown("Job, Feedline, Fastest peer, Its rate, Ratio", "lrlrr", rows)


def _draw(recorded: dict[str, jobs.Job], path: Path) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure((8, 0.36 * len(recorded) + 0.9), layout="constrained")
    axes = figure.add_subplot()
    for label, (_, ours, peer, theirs) in recorded.items():
        ratio = ours / theirs
        axes.barh(label, ratio - 1, left=1, color="#3b76af" if ratio >= 1 else "#c44e52")
        axes.text(1.04 * max(ratio, 1), label, f"{ratio:.1f}x {peer}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    end = 6 * max(job.ours / job.theirs for job in recorded.values())
    ticks = [2**power for power in range(int(end).bit_length())]
    axes.set(xscale="log", xlim=(0.8, end))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("Throughput on 2 cores, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    paths = {name: RESULTS / f"{name}.json" for name in WORKLOADS}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        raise SystemExit(f"There are no results yet of {', '.join(missing)}")
    saved = {name: json.loads(path.read_text()) for name, path in paths.items()}
    usual = {name: [Result(*row) for row in each["results"]] for name, each in saved.items()}
    images = {name: usual[name] for name in usual if WORKLOADS[name].augmented}
    others = {name: usual[name] for name in usual if name not in images}
    tables = "scale", "parallel", "storage", "streams", "language", "media"
    versions = sorted({v for each in saved.values() for v in each["versions"]}, key=str.lower)
    sections = {
        "versions": ", ".join(versions) + ".\n",
        "jobs": _jobs_table(jobs.recorded()),
        "losses": _markdown("Workload, Rows/s, CPU us/row, Peak MB", "llll", _losses(usual)),
        "images": "\n".join(table(name, results) for name, results in images.items()),
        "throughput": "\n".join(table(name, results) for name, results in others.items()),
        **{name: (RESULTS / f"{name}.md").read_text() for name in tables},
    }
    page = ROOT / "docs/benchmarks.md"
    text = re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{sections[found[1]]}\n<!-- end -->",
        page.read_text(),
        flags=re.S,
    )
    page.write_text(_without_targets(text))
    _draw(jobs.recorded(), ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
