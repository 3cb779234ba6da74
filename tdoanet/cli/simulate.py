"""The options of ``tdoanet simulate``."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, metavar="FOLDER", help="where to put recordings, sensors and truth")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="which scene (default: 0)")
    parser.add_argument("--free-clocks", action="store_true", help="clocks that are off by up to 0.5 s, and drift")
    parser.add_argument("--rough-survey", action="store_true", help="positions that are off by about 2 m")
    parser.add_argument("--moving", action="store_true", help="sources that move, for tdoanet track")
