"""The options of ``tdoanet locate``."""

import argparse
from pathlib import Path

from tdoanet.cli import options, workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_recordings(parser)
    options.add_sensors(parser, required=False)
    events = parser.add_argument_group("events (default: the whole recording is one)").add_mutually_exclusive_group()
    events.add_argument(
        "--events",
        type=Path,
        action="append",
        metavar="TABLE",
        help="a Raven, BirdNET, Kaleidoscope, Audacity or locaR table, or a folder of them; may be repeated",
    )
    events.add_argument("--window", type=options.positive, metavar="S", help="an event every S seconds")
    events.add_argument("--detect", action="store_true", help="find the sounds, and locate each")
    parser.add_argument("--sources", type=options.count, metavar="K", help="find K sources at once in each event")
    options.add_iq(parser)
    options.add_max_offset(parser)
    options.add_site(parser)
    options.add_output(parser, options.POSITION_FORMATS)
    workers.add_arguments(parser)
