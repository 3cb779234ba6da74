"""The options of ``tdoanet track``."""

import argparse
from pathlib import Path

from tdoanet.cli import options, workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="recordings; a table of arrivals, detections or timed pairs; or - for live sound",
    )
    options.add_sensors(parser, required=False)
    add("--sources", type=options.count, metavar="K", help="follow at most K at once (default: as many as there are)")
    sound = parser.add_argument_group("sound")
    options.add_estimator(sound)
    options.add_iq(sound)
    options.add_max_offset(sound)
    events = sound.add_mutually_exclusive_group()
    events.add_argument(
        "--window", type=options.positive, metavar="S", help="the sound in each measurement (default: 0.1)"
    )
    events.add_argument(
        "--detect", action="store_true", help="locate each separate sound first, and join those into tracks"
    )
    events.add_argument(
        "--events", type=Path, action="append", metavar="TABLE", help="the same for the sounds that a table marks"
    )
    tables = parser.add_argument_group("tables")
    tables.add_argument(
        "--std", type=options.positive, metavar="S", help="each time's or delay's error (default: estimated)"
    )
    tables.add_argument("--no-pool", action="store_true", help="fit no offsets of the sensors, and no speed")
    options.add_ticks(tables)
    options.add_site(parser)
    options.add_output(parser, options.POSITION_FORMATS)
    workers.add_arguments(parser)
