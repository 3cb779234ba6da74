"""The options of ``tdoanet locate``."""

import argparse
from pathlib import Path

from tdoanet.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_recordings(parser)
    options.add_sensors(parser, required=True)
    events = parser.add_argument_group("events (default: the whole recording is one)").add_mutually_exclusive_group()
    events.add_argument("--events", type=Path, metavar="TABLE", help="a Raven, BirdNET, Audacity or locaR table")
    events.add_argument("--window", type=options.positive, metavar="S", help="an event every S seconds")
    events.add_argument("--detect", action="store_true", help="find the sounds, and locate each")
    parser.add_argument("--sources", type=options.count, metavar="K", help="find K sources at once in each event")
    options.add_site(parser)
    options.add_output(parser, options.POSITION_FORMATS)
