"""Measures each workload beside its peers."""

import argparse
import importlib.metadata
import json
import platform

import jobs
import report
from corpora import RESULTS
from harness import Result, Setup, measure
from workloads import FEEDLINE, STAND_IN, WORKLOADS

PACKAGES = {
    *("numpy", "pyarrow", "pillow", "torch", "torchvision"),
    *("grain", "mlx-data", "paddlepaddle", "nvidia-dali-cuda120", "timm", "turboloader"),
}


def versions() -> list[str]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    found = [f"{name} {installed[name]}" for name in sorted(PACKAGES & set(installed))]
    return [f"Python {platform.python_version()}", *found]


def _for_the_larger_size(name: str, usual: list[Result]) -> list[Setup]:
    """Feedline, the fastest peer, and the fastest that a goal is set against."""
    goals = {*WORKLOADS[name].targets, *WORKLOADS[name].aims} - {STAND_IN}
    groups = report.peers_in(usual), [result for result in usual if result.loader in goals]
    fastest = [max(group, key=lambda result: result.median) for group in groups if group]
    return [result[:2] for result in usual if result.loader == FEEDLINE or result in fastest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        help=f"of {', '.join(WORKLOADS)}; by default all but those of images",
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least length of one repeat")
    parser.add_argument("--without", nargs="*", default=[], help="peers to leave out")
    parser.add_argument("--larger", action="store_true", help="also run ten times the data")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {unknown.pop()}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in arguments.workloads or [n for n, each in WORKLOADS.items() if not each.augmented]:
        workload = WORKLOADS[name]
        setups = [setup for setup in workload.setups if setup[0] not in arguments.without]
        usual = measure(name, setups, 1, arguments.repeats, arguments.seconds)
        print(report.table(name, usual), flush=True)
        if peers := report.peers_in(usual):
            peer = max(peers, key=lambda result: result.median)
            jobs.record(name, jobs.Job("images", usual[0].median, peer.loader, peer.median))
        saved = {"versions": versions(), "results": usual}
        (RESULTS / f"{name}.json").write_text(json.dumps(saved))
        if arguments.larger:
            setups = _for_the_larger_size(name, usual)
            larger = measure(name, setups, 10, min(arguments.repeats, 3), arguments.seconds)
            print(report.table(name, larger), flush=True)


if __name__ == "__main__":
    main()
