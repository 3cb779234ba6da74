"""Every command's options. Nothing heavy is imported here, so that help and usage errors come at once."""

import argparse
import math
from pathlib import Path

# Commands that parse their own options, shared with train.py and evaluate.py.
OWN_PARSERS = {"train": "train a delay network", "evaluate": "run the studies and write their tables and figures"}
MAX_SOURCES = 16


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tdoanet",
        description="Find where a sound or radio signal came from, with an error bar.",
        epilog="Try it: tdoanet simulate scene && "
        "tdoanet locate scene --sensors scene/sensors.csv --detect --plot map.png",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    locate = add("locate", "find positions from recordings")
    _add_recordings(locate)
    _add_sensors(locate, required=True)
    _add_events(locate).add_argument("--detect", action="store_true", help="find the sounds, and locate each")
    locate.add_argument("--sources", type=_source_count, metavar="K", help="find K sources at once in each event")
    _add_geometry(locate)
    _add_output(locate, "CSV, or GeoJSON if FILE ends in .geojson")

    delays = add("delays", "estimate time delays between the channels of recordings")
    _add_recordings(delays)
    delays.add_argument("--sensors", type=Path, metavar="TABLE", help="names and start times for the recordings")
    delays.add_argument("--max-delay", type=_positive, metavar="S", help="the longest delay to search (default: any)")
    _add_events(delays)
    _add_output(delays, "CSV")

    solve = add("solve", "find positions from a table of arrival times or delays")
    solve.add_argument("table", type=Path, metavar="TABLE", help="arrival times or delays; - for standard input")
    _add_sensors(solve, required=False)
    solve.add_argument(
        "--method", default="auto", metavar="M", help="auto (default), sgd, sgd_momentum, rmsprop, adam or rmsprop_af"
    )
    solve.add_argument(
        "--std", type=_positive, metavar="S", help="each time's or delay's error, in seconds (default: estimated)"
    )
    solve.add_argument("--no-pool", action="store_true", help="estimate each event's noise from that event alone")
    _add_geometry(solve)
    _add_output(solve, "CSV, or GeoJSON if FILE ends in .geojson")

    plan = add("plan", "map the best accuracy that an array can reach (the Cramer-Rao bound)")
    _add_sensors(plan, required=True)
    plan.add_argument("--std", type=_positive, metavar="S", required=True, help="an arrival time's error, in seconds")
    _add_geometry(plan)
    _add_output(plan, "the bound at each point of the map as CSV, or the map itself if FILE is a picture")

    simulate = add("simulate", "write a small scene to try the other commands on")
    simulate.add_argument("folder", type=Path, metavar="FOLDER", help="where to put recordings, sensors and truth")
    simulate.add_argument("--seed", type=int, default=0, metavar="N", help="which scene (default: 0)")

    for name, summary in OWN_PARSERS.items():
        add(name, summary)
    return parser


def _add_recordings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recordings", type=Path, nargs="+", metavar="RECORDING", help="a multichannel file, a file a sensor or a folder"
    )
    parser.add_argument(
        "--method",
        default="auto",
        metavar="M",
        help="auto (default), neural, phat, scot, roth, ml, ncc, xcorr, unbiased, aed, onset, or a checkpoint's path",
    )
    parser.add_argument("--band", type=_finite, nargs=2, metavar=("LOW", "HIGH"), help="the band to use, in hertz")


def _add_events(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    events = parser.add_argument_group("events (default: the whole recording is one)").add_mutually_exclusive_group()
    events.add_argument("--events", type=Path, metavar="TABLE", help="a Raven, BirdNET, Audacity or locaR table")
    events.add_argument("--window", type=_positive, metavar="S", help="an event every S seconds")
    return events


def _add_sensors(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--sensors", type=Path, metavar="TABLE", required=required, help="names and positions, in metres or WGS 84"
    )


def _add_geometry(parser: argparse.ArgumentParser) -> None:
    speed = parser.add_argument_group("speed (default: a speed or temperature column)").add_mutually_exclusive_group()
    speed.add_argument("--speed", type=_speed, metavar="M_PER_S|light", help="how fast the signal travels")
    speed.add_argument("--temperature", type=_finite, metavar="C", help="of the air, for the speed of sound")
    group = parser.add_argument_group("geometry")
    group.add_argument("--height", type=_finite, metavar="M", help="the source's known z or height")
    group.add_argument(
        "--bounds",
        type=_finite,
        nargs="+",
        metavar="V",
        help="a box that holds the source, in the sensors' coordinates: XMIN YMIN [ZMIN] XMAX YMAX [ZMAX], "
        "or SOUTH WEST [LOW] NORTH EAST [HIGH]",
    )
    group.add_argument("--dims", type=int, choices=(2, 3), help="2 ignores the sensors' heights")
    group.add_argument("--crs", metavar="CODE", help="the map projection of eastings and northings, as in EPSG:32612")
    group.add_argument("--clock-std", type=_error, default=0.0, metavar="S", help="the error of the sensors' clocks")
    group.add_argument("--position-std", type=_error, default=0.0, metavar="M", help="the error of their positions")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a map: .png, .pdf or .svg")


def _add_output(parser: argparse.ArgumentParser, formats: str) -> None:
    parser.add_argument("-o", "--output", type=_output, metavar="FILE", help=f"{formats} (default: standard output)")
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda, cuda:1, ...")


def _output(text: str) -> Path | None:
    return None if text == "-" else Path(text)


def _finite(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number like 12.5")
    return value


def _error(text: str) -> float:
    if _finite(text) < 0:
        raise argparse.ArgumentTypeError(f"{text!r} must not be negative")
    return float(text)


def _positive(text: str) -> float:
    if _finite(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be above zero")
    return float(text)


def _speed(text: str) -> float | str:
    return "light" if text.lower() == "light" else _positive(text)


def _source_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_SOURCES:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 1 to {MAX_SOURCES}")
    return int(text)
