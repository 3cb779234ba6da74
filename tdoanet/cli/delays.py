"""The options of ``tdoanet delays``."""

import argparse
from pathlib import Path

from tdoanet.cli import options, workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_recordings(parser)
    options.add_iq(parser)
    add = parser.add_argument
    add("--sensors", type=Path, metavar="TABLE", help="names and start times for the recordings")
    add("--max-delay", type=options.positive, metavar="S", help="the longest delay to search (default: any)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--events", type=Path, metavar="TABLE", help="the stretches to use (default: the whole recording)")
    add("--window", type=options.positive, metavar="S", help="an event every S seconds")
    options.add_output(parser, "CSV")
    workers.add_arguments(parser)
