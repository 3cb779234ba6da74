"""The commands that are functions of ``tdoanet.pipeline``, and their options."""

import argparse
import math
from pathlib import Path

POSITION_FORMATS = "CSV, or GeoJSON if FILE ends in .geojson"


def _locate(parser: argparse.ArgumentParser) -> None:
    add_recordings(parser)
    add_sensors(parser, required=False)
    events = parser.add_argument_group("events (default: the whole recording is one)").add_mutually_exclusive_group()
    events.add_argument(
        "--events",
        type=Path,
        action="append",
        metavar="TABLE",
        help="a detector's or an annotation program's table, or a folder of them; may be repeated",
    )
    events.add_argument("--window", type=positive, metavar="S", help="an event every S seconds")
    events.add_argument("--detect", action="store_true", help="find the sounds, and locate each")
    parser.add_argument("--sources", type=count, metavar="K", help="find K sources at once in each event")
    add_iq(parser)
    add_max_offset(parser)
    add_site(parser)
    add_output(parser, POSITION_FORMATS)
    add_workers(parser)


def _delays(parser: argparse.ArgumentParser) -> None:
    add_recordings(parser)
    add_iq(parser)
    add = parser.add_argument
    add("--sensors", type=Path, metavar="TABLE", help="names and start times for the recordings")
    add("--max-delay", type=positive, metavar="S", help="the longest delay to search (default: any)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--events", type=Path, metavar="TABLE", help="the stretches to use (default: the whole recording)")
    add("--window", type=positive, metavar="S", help="an event every S seconds")
    add_output(parser, "CSV")
    add_workers(parser)


def _solve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        type=Path,
        nargs="+",
        metavar="TABLE",
        help="arrivals, delays or detections; a folder; - for standard input",
    )
    add_sensors(parser, required=False)
    add("--method", default="auto", metavar="M", help="auto (default), sgd, sgd_momentum, rmsprop, adam or rmsprop_af")
    add_std(parser)
    add("--no-pool", action="store_true", help="estimate each event's noise from that event alone")
    add_ticks(parser)
    add_site(parser)
    add_output(parser, POSITION_FORMATS)


def _calibrate(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without --clock-std the clocks are free, and with 0 they are one. Without --position-std the survey's error "
        "is estimated, and without --sensors the positions are found from nothing. The speed is only a first guess, "
        "unless --speed-std is 0. Every command takes the result as --sensors."
    )
    _check(parser, "the calibrated sensor table, as CSV")


def _check(
    parser: argparse.ArgumentParser, result: str = "a row for each finding and each sound sensor, as CSV"
) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="recordings, an arrival table or a detection table")
    add_sensors(parser, required=False)
    add("--known", type=Path, metavar="TABLE", help="sources at known places: sync tags, playbacks, claps")
    add("--reference", metavar="SENSOR", help="the clock that is taken to be right (default: the clocks' median)")
    add_iq(parser)
    add_ticks(parser)
    add_site(parser)
    add_output(parser, result)


def _track(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="recordings; a table of arrivals, detections or timed pairs; or - for live sound",
    )
    add_sensors(parser, required=False)
    add("--sources", type=count, metavar="K", help="follow at most K at once (default: as many as there are)")
    sound = parser.add_argument_group("sound")
    add_estimator(sound)
    add_iq(sound)
    sound.add_argument("--channels", type=count, metavar="N", help="of a raw stream (default: one for each sensor)")
    add_max_offset(sound)
    add = sound.add_mutually_exclusive_group().add_argument
    add("--window", type=positive, metavar="S", help="the sound in each measurement (default: 0.1)")
    add("--detect", action="store_true", help="locate each separate sound first, and join those into tracks")
    add("--events", type=Path, action="append", metavar="TABLE", help="the same for the sounds that a table marks")
    tables = parser.add_argument_group("tables")
    add_std(tables)
    tables.add_argument("--no-pool", action="store_true", help="fit no offsets of the sensors, and no speed")
    add_ticks(tables)
    add_site(parser)
    add_output(parser, POSITION_FORMATS)
    add_workers(parser)


def _group(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, metavar="RESULT", help="a table that locate, solve or track wrote, or the map saved")
    add("--rows", type=Path, metavar="FILE", help="also write RESULT again, with each row's spot")
    add("--turns", type=Path, metavar="FILE", help="also write each stretch of time in which a spot sounded")
    add_sensors(parser, required=False)
    add_crs(parser)
    add("--plot", type=Path, metavar="FILE", help="draw the spots and their times: .png, .pdf or .svg")
    add_table(parser, POSITION_FORMATS)


def _extract(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="RECORDING", help="a multichannel file, a file a sensor or a folder")
    add_sensors(parser, required=True)
    add("--rows", type=Path, metavar="RESULT", required=True, help="the calls, tracks or spots to steer at")
    add("-o", "--output", type=Path, metavar="FOLDER", required=True, help="where the clips and index.csv go")
    add_deployment(parser)
    add_column(parser)
    add_device(parser)


def _plan(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sensors", dest="inputs", type=Path, metavar="TABLE", required=True, help="names and positions")
    add("--std", type=positive, metavar="S", required=True, help="an arrival time's error, in seconds")
    add("--range", type=positive, metavar="M", help="how far the source is heard (default: by every sensor)")
    add_site(parser)
    add_output(parser, "the bound at each point of the map as CSV, or the map itself if FILE is a picture")


def _simulate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, metavar="FOLDER", help="where to put recordings, sensors and truth")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="which scene (default: 0)")
    parser.add_argument("--free-clocks", action="store_true", help="clocks that are off by up to 0.5 s, and drift")
    parser.add_argument("--rough-survey", action="store_true", help="positions that are off by about 2 m")
    parser.add_argument("--moving", action="store_true", help="sources that move, for tdoanet track")
    parser.add_argument("--nodes", action="store_true", help="three small arrays, each on a clock of its own")
    parser.add_argument("--season", action="store_true", help="birds at their song posts, with a detector's tables")
    parser.add_argument("--example", metavar="NAME", help="a guide's job: howls, bats, room, tags, towed or radio")


# Each command's summary, and what adds its options.
COMMANDS = {
    "locate": ("find positions from recordings", _locate),
    "delays": ("estimate time delays between the channels of recordings", _delays),
    "solve": ("find positions from a table of arrival times or delays", _solve),
    "calibrate": ("find the clocks, the survey and the speed from the data", _calibrate),
    "check": ("find mistakes in a deployment: swapped, moved or dead sensors, wrong clocks and units", _check),
    "track": ("follow moving sources through recordings, a table or live sound", _track),
    "group": ("join rows into the spots that sources keep to: song posts, talkers and their turns", _group),
    "extract": ("write each call's, track's or spot's own sound, with its received and source level", _extract),
    "plan": ("map the best accuracy that an array can reach (the Cramer-Rao bound)", _plan),
    "simulate": ("write a small scene to try the other commands on", _simulate),
}


def add_recordings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="RECORDING", help="a multichannel file, a file a sensor or a folder"
    )
    add_estimator(parser)


def add_iq(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--iq", action="store_true", default=None, help="a file's two channels are I and Q")
    parser.add_argument("--rate", type=positive, metavar="HZ", help="the sample rate of raw files")
    kinds = "cu8, cs8, cs16 or cf32 for raw IQ; s16 (default), s24, s32 or f32 for a raw stream"
    parser.add_argument("--format", metavar="F", help=kinds)


def add_max_offset(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--max-offset", type=error, metavar="HZ", help="how far each IQ receiver's tuning may be off")


def add_estimator(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--method",
        default="auto",
        metavar="M",
        help="auto (default), neural, phat, scot, roth, ml, ncc, xcorr, unbiased, aed, onset, or a checkpoint's path",
    )
    parser.add_argument("--band", type=finite, nargs=2, metavar=("LOW", "HIGH"), help="the band to use, in hertz")
    add = parser.add_argument
    add("--import", dest="modules", action="append", metavar="MODULE", help="where a checkpoint's network is defined")


def add_std(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--std", type=positive, metavar="S", help="each time's or delay's error (default: estimated)")


def add_ticks(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--tick-rate", type=positive, metavar="HZ", help="the rate of the counter in a column of ticks")
    parser.add_argument("--tick-bits", type=int, metavar="N", help="the bits at which that counter wraps")


def add_sensors(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--sensors", type=Path, metavar="TABLE", required=required, help="names and positions, in metres or WGS 84"
    )


def add_deployment(parser: argparse.ArgumentParser) -> None:
    """The fields of ``tdoanet.pipeline.site.SiteOptions``, but for the device."""
    medium = parser.add_argument_group("medium (default: a speed or temperature column, and the errors typical of it)")
    speed = medium.add_mutually_exclusive_group()
    speed.add_argument("--speed", type=_speed, metavar="M_PER_S|light", help="how fast the signal travels")
    speed.add_argument("--temperature", type=finite, metavar="C", help="of the air or water, for the speed of sound")
    add = medium.add_argument
    add("--salinity", type=error, metavar="PPT", help="of the water: 0 if it is fresh, about 35 at sea")
    add("--speed-std", type=error, metavar="M_PER_S", help="the error of the speed")
    add("--wind", type=finite, nargs=2, metavar=("EAST", "NORTH"), help="metres a second, the way that it blows")
    add("--wind-std", type=error, metavar="M_PER_S", help="the error of each of those")
    add("--weather", type=Path, metavar="TABLE", help="a log of the temperature, humidity, speed or wind, with times")
    add("--path-std", type=error, metavar="SHARE", help="what bending adds to each path, as a share of its length")
    add = (geometry := parser.add_argument_group("geometry")).add_argument
    add("--height", type=finite, metavar="M", help="the source's known z or height")
    add(
        "--bounds",
        type=finite,
        nargs="+",
        metavar="V",
        help="a box that holds the source, in the sensors' coordinates: XMIN YMIN [ZMIN] XMAX YMAX [ZMAX], "
        "or SOUTH WEST [LOW] NORTH EAST [HIGH]",
    )
    add("--room", type=finite, nargs="+", metavar="V", help="like --bounds, for a box whose faces reflect the sound")
    add("--dims", type=int, choices=(2, 3), help="2 ignores the sensors' heights")
    add_crs(geometry)
    add("--clock-std", type=error, metavar="S", help="the error of the sensors' clocks")
    add("--position-std", type=error, metavar="M", help="the error of each sensor's position")
    add("--survey-std", type=error, metavar="M", help="the error that all their positions share")


def add_site(parser: argparse.ArgumentParser) -> None:
    add_deployment(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a map: .png, .pdf, .svg or .html")


def add_crs(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--crs", metavar="CODE", help="the map projection of eastings and northings, as in EPSG:32612")


def add_output(parser: argparse.ArgumentParser, formats: str) -> None:
    add_table(parser, formats)
    add_device(parser)


def add_table(parser: argparse.ArgumentParser, formats: str) -> None:
    parser.add_argument("-o", "--output", default="-", metavar="FILE", help=f"{formats} (default: standard output)")
    add_column(parser)
    parser.set_defaults(collect=False)


def add_column(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--column", action="append", metavar="ROLE=HEADING", help="what an input table's column holds")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda, cuda:1, ...")


def add_workers(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("long runs")
    place = group.add_mutually_exclusive_group().add_argument
    place("--workers", type=_workers, default="auto", metavar="N", help="processes (default: auto, up to 8 cores)")
    place("--scheduler", metavar="ADDRESS", help="a Dask scheduler, as in tcp://node1:8786")
    group.add_argument("--resume", action="store_true", help="go on with an interrupted -o FILE")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def finite(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number like 12.5")
    return value


def error(text: str) -> float:
    if finite(text) < 0:
        raise argparse.ArgumentTypeError(f"{text!r} must not be negative")
    return float(text)


def positive(text: str) -> float:
    if finite(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be above zero")
    return float(text)


def _speed(text: str) -> float | str:
    return "light" if text.lower() == "light" else positive(text)


def _workers(text: str) -> int | str:
    return text if text == "auto" else count(text)
