"""The options of a command that works through long recordings."""

import argparse

from tdoanet.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("long runs")
    place = group.add_mutually_exclusive_group().add_argument
    place("--workers", type=_workers, default="auto", metavar="N", help="processes (default: auto, up to 8 cores)")
    place("--scheduler", metavar="ADDRESS", help="a Dask scheduler, as in tcp://node1:8786")
    group.add_argument("--resume", action="store_true", help="go on with an interrupted -o FILE")


def _workers(text: str) -> int | str:
    return text if text == "auto" else options.count(text)
