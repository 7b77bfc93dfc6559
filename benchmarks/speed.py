"""Prints each workload's throughput beside its peers', as Markdown."""

import argparse
import importlib.metadata
import os
import platform

from harness import Result, measure
from workloads import FEEDLINE, FIXED, STAND_IN, WORKLOADS

PACKAGES = {
    *("feedline", "numpy", "pyarrow", "pillow", "torch", "torchvision"),
    *("grain", "mlx-data", "paddlepaddle", "nvidia-dali-cuda120"),
}


def report(name: str, results: dict[tuple[str, str], Result]) -> None:
    workload = WORKLOADS[name]
    best: dict[str, tuple[str, Result]] = {}
    for (loader, setting), result in results.items():
        if loader not in best or result.median > best[loader][1].median:
            best[loader] = setting, result
    print(f"\n### {workload.title}\n")
    print("| Loader | Best setting | Rows/s | Range | Feedline's ratio | Target |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    for loader, (setting, result) in best.items():
        ratio = best[FEEDLINE][1].median / result.median
        target = 0.9 if loader == FIXED else workload.targets.get(loader)
        shown = "" if loader.startswith(FEEDLINE) else f"{ratio:.2f}x"
        if loader == STAND_IN and "PyTorch" in best:
            ratio = result.median / best["PyTorch"][1].median
            shown = f"{ratio:.2f}x PyTorch"
        verdict = f"{target}x, {'met' if ratio >= target else 'MISSED'}" if target else ""
        spread = f"{result.lowest:,.0f} to {result.highest:,.0f}"
        cells = loader, setting, f"{result.median:,.0f}", spread, shown, verdict
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        help=f"of {', '.join(WORKLOADS)}; by default all but those of images",
    )
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.5, help="the least length of one repeat")
    parser.add_argument("--without", nargs="*", default=[], help="peers to leave out")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {unknown.pop()}")
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in sorted(PACKAGES & set(installed)))
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(versions)
    for name in arguments.workloads or [n for n, each in WORKLOADS.items() if not each.augmented]:
        setups = [s for s in WORKLOADS[name].setups if s[0] not in arguments.without]
        report(name, measure(name, setups, arguments.repeats, arguments.seconds))


if __name__ == "__main__":
    main()
