"""Time every feature beside its peer, and print a Markdown table for each."""

import argparse
import os
from importlib import import_module

SUITES = (
    "delays",
    "solve",
    "arrival_tables",
    "locate",
    "directions",
    "recordings",
    "training",
    "commands",
    "long_runs",
    "files",
    "calibration",
    "surveys",
    "tracking",
    "results",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    # The peers' libraries read these when they are imported.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"))
    import torch

    for suite in options.suites or SUITES:
        torch.set_num_threads(1)
        print(f"\n## {suite}\n\n| job | tdoanet | against | its time | speed-up | target | note |\n|{' --- |' * 7}")
        for row in import_module(f"benchmarks.{suite}").run(torch.device(options.device)):
            print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
