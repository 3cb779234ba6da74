"""The options of ``tdoanet plan``."""

import argparse
from pathlib import Path

from tdoanet.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sensors", dest="inputs", type=Path, metavar="TABLE", required=True, help="names and positions")
    add("--std", type=options.positive, metavar="S", required=True, help="an arrival time's error, in seconds")
    options.add_site(parser)
    options.add_output(parser, "the bound at each point of the map as CSV, or the map itself if FILE is a picture")
