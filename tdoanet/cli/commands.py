"""The commands that are functions of ``tdoanet.pipeline``, and the options of each."""

import argparse
from pathlib import Path

from tdoanet.cli import options


def _locate(parser: argparse.ArgumentParser) -> None:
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
    options.add_workers(parser)


def _delays(parser: argparse.ArgumentParser) -> None:
    options.add_recordings(parser)
    options.add_iq(parser)
    add = parser.add_argument
    add("--sensors", type=Path, metavar="TABLE", help="names and start times for the recordings")
    add("--max-delay", type=options.positive, metavar="S", help="the longest delay to search (default: any)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--events", type=Path, metavar="TABLE", help="the stretches to use (default: the whole recording)")
    add("--window", type=options.positive, metavar="S", help="an event every S seconds")
    options.add_output(parser, "CSV")
    options.add_workers(parser)


def _solve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, metavar="TABLE", help="arrival times, delays or detections; - for standard input")
    options.add_sensors(parser, required=False)
    add("--method", default="auto", metavar="M", help="auto (default), sgd, sgd_momentum, rmsprop, adam or rmsprop_af")
    options.add_std(parser)
    add("--no-pool", action="store_true", help="estimate each event's noise from that event alone")
    options.add_ticks(parser)
    options.add_site(parser)
    options.add_output(parser, options.POSITION_FORMATS)


def _calibrate(parser: argparse.ArgumentParser) -> None:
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


def _track(parser: argparse.ArgumentParser) -> None:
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
    add = sound.add_mutually_exclusive_group().add_argument
    add("--window", type=options.positive, metavar="S", help="the sound in each measurement (default: 0.1)")
    add("--detect", action="store_true", help="locate each separate sound first, and join those into tracks")
    add("--events", type=Path, action="append", metavar="TABLE", help="the same for the sounds that a table marks")
    tables = parser.add_argument_group("tables")
    options.add_std(tables)
    tables.add_argument("--no-pool", action="store_true", help="fit no offsets of the sensors, and no speed")
    options.add_ticks(tables)
    options.add_site(parser)
    options.add_output(parser, options.POSITION_FORMATS)
    options.add_workers(parser)


def _plan(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sensors", dest="inputs", type=Path, metavar="TABLE", required=True, help="names and positions")
    add("--std", type=options.positive, metavar="S", required=True, help="an arrival time's error, in seconds")
    options.add_site(parser)
    options.add_output(parser, "the bound at each point of the map as CSV, or the map itself if FILE is a picture")


def _simulate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, metavar="FOLDER", help="where to put recordings, sensors and truth")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="which scene (default: 0)")
    parser.add_argument("--free-clocks", action="store_true", help="clocks that are off by up to 0.5 s, and drift")
    parser.add_argument("--rough-survey", action="store_true", help="positions that are off by about 2 m")
    parser.add_argument("--moving", action="store_true", help="sources that move, for tdoanet track")


# Each command's summary, and what adds its options.
COMMANDS = {
    "locate": ("find positions from recordings", _locate),
    "delays": ("estimate time delays between the channels of recordings", _delays),
    "solve": ("find positions from a table of arrival times or delays", _solve),
    "calibrate": ("find the clocks, the survey and the speed from the data", _calibrate),
    "track": ("follow moving sources through recordings, a table or live sound", _track),
    "plan": ("map the best accuracy that an array can reach (the Cramer-Rao bound)", _plan),
    "simulate": ("write a small scene to try the other commands on", _simulate),
}
