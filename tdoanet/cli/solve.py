"""The options of ``tdoanet solve``."""

import argparse
from pathlib import Path

from tdoanet.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, metavar="TABLE", help="arrival times, delays or detections; - for standard input")
    options.add_sensors(parser, required=False)
    add("--method", default="auto", metavar="M", help="auto (default), sgd, sgd_momentum, rmsprop, adam or rmsprop_af")
    add("--std", type=options.positive, metavar="S", help="each time's or delay's error (default: estimated)")
    add("--no-pool", action="store_true", help="estimate each event's noise from that event alone")
    options.add_ticks(parser)
    options.add_site(parser)
    options.add_output(parser, options.POSITION_FORMATS)
