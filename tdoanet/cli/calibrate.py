"""The options of ``tdoanet calibrate``."""

import argparse
from pathlib import Path

from tdoanet.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without --clock-std the clocks are free, and with 0 they are one. Without --position-std the survey's error "
        "is estimated, and without --sensors the positions are found from nothing. The speed is only a first guess, "
        "unless --speed-std is 0. Every command takes the result as --sensors."
    )
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="recordings, an arrival table or a detection table")
    options.add_sensors(parser, required=False)
    add("--known", type=Path, metavar="TABLE", help="sources at known places: sync tags, playbacks, claps")
    add("--reference", metavar="SENSOR", help="the clock that is taken to be right (default: the clocks' median)")
    options.add_iq(parser)
    options.add_ticks(parser)
    options.add_site(parser)
    options.add_output(parser, "the calibrated sensor table, as CSV")
