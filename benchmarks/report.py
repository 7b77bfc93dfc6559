"""Writes the results of the latest runs into docs/benchmarks.md, and draws its chart."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from corpora import RESULTS
from harness import Result
from workloads import FEEDLINE, FIXED, NOT_PEERS, STAND_IN, WORKLOADS

ROOT = Path(__file__).parent.parent
_WORTH_TELLING = 1.1
_CHART_END = 16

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


def larger_table(larger: Results) -> str:
    rows = [
        (
            WORKLOADS[name].label,
            other.loader,
            *(f"{show(own)} / {show(other)}" for show in (lambda r: _rate(r.median), _cpu)),
            f"{_megabytes(own)} / {_megabytes(other)}",
            *_ratio_and_goals(name, other, results),
        )
        for name, results in larger.items()
        for own, other in itertools.product(results[:1], results[1:])
    ]
    head = "Workload, Against, Rows/s, CPU us/row, Peak MB, Feedline's ratio, Target"
    return _markdown(head, "llrrrrl", rows)


def _losses(usual: Results, larger: Results) -> Iterator[tuple[str, ...]]:
    for suffix, each in ("", usual), (", ten times", larger):
        for name, results in each.items():
            own, peers = results[0], peers_in(results)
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
                shown = (c and f"{', '.join(c)}; Feedline {o}" for c, o in zip(cells, ours))
                yield WORKLOADS[name].label + suffix, *(cell or "" for cell in shown)
            for variant in (r for r in results[1:] if r.loader.startswith(FEEDLINE)):
                if faster := [
                    f"{p.loader} {_rate(p.median)}" for p in peers if p.median > variant.median
                ]:
                    shown_rates = f"{', '.join(faster)}; {variant.loader} {_rate(variant.median)}"
                    yield WORKLOADS[name].label + suffix, shown_rates, "", ""


def _draw(usual: Results, path: Path) -> None:
    import matplotlib.figure

    bars = {}
    for name, results in usual.items():
        if peers := peers_in(results):
            fastest = max(peers, key=lambda peer: peer.median)
            bars[WORKLOADS[name].label] = results[0].median / fastest.median, fastest.loader
    figure = matplotlib.figure.Figure((8, 0.32 * len(bars) + 0.9), layout="constrained")
    axes = figure.add_subplot()
    for label, (ratio, peer) in bars.items():
        axes.barh(label, ratio - 1, left=1, color="#3b76af" if ratio >= 1 else "#c44e52")
        shown = f"{ratio:.2f}" if ratio < 100 else _rate(ratio)
        axes.text(1.04 * min(max(ratio, 1), _CHART_END), label, f"{shown}x {peer}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, _CHART_END))
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, _CHART_END], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("Feedline's throughput, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    paths = {name: RESULTS / f"{name}.json" for name in WORKLOADS}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        raise SystemExit(f"There are no results yet of {', '.join(missing)}")
    saved = {name: json.loads(path.read_text()) for name, path in paths.items()}
    usual, larger = (
        {name: [Result(*row) for row in each[size]] for name, each in saved.items()}
        for size in ("usual", "larger")
    )
    versions = sorted({v for each in saved.values() for v in each["versions"]}, key=str.lower)
    sections = {
        "versions": ", ".join(versions) + ".\n",
        "losses": _markdown(
            "Workload, Rows/s, CPU us/row, Peak MB", "llll", _losses(usual, larger)
        ),
        "throughput": "\n".join(table(name, results) for name, results in usual.items()),
        "larger": larger_table(larger),
        **{name: (RESULTS / f"{name}.md").read_text() for name in ("scale", "parallel", "storage")},
    }
    page = ROOT / "docs/benchmarks.md"
    text = re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{sections[found[1]]}\n<!-- end -->",
        page.read_text(),
        flags=re.S,
    )
    page.write_text(text)
    _draw(usual, ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
