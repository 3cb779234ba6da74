"""``tdoanet evaluate`` and ``python evaluate.py``."""

import argparse
import logging
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tdoanet.cli.commands import add_deployment, count, positive

log = logging.getLogger(__name__)

PAPERS = ("delays", "solvers")
SAMPLES = 1000  # pairs a set: the bare study then takes under a minute
# The studies that each option belongs to.
OWNERS = {
    "checkpoint": ("delays", "rooms", "positions"),
    "sweep": ("delays",),
    "samples": ("delays",),
    "data": ("rooms", "positions"),
    "windows": ("rooms", "positions"),
    **dict.fromkeys(
        ["method", "predictions", "truth", "sensors", "sources", "knows", "seed", "within", "within_degrees"],
        ("positions",),
    ),
}
POSITION_WINDOWS, WITHIN, WITHIN_DEGREES = 200, 0.3, 10.0
MOST_TALKERS = 4  # that fit a metre apart in the smallest simulated room


def main(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    studies = (options.study,) if options.study else PAPERS
    for name, owners in (OWNERS | dict.fromkeys(_site_flags(options), ("positions",))).items():
        if getattr(options, name) is not None and not set(owners) & set(studies):
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} belongs to the study {' or '.join(owners)}. Name that study, or leave it out.")

    import torch  # only now, so that help and usage errors come at once

    from tdoanet.networks import import_networks
    from tdoanet.pipeline.site import read_device

    import_networks(options.modules)
    device = read_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    for study in studies:
        settings = SETTINGS[study](options)
        options.output.mkdir(parents=True, exist_ok=True)
        import_module(f"tdoanet.evaluation.{study}").run(output=options.output, device=device, **settings)
    log.info(f"The tables and figures are in {options.output}")


def _delays(options: argparse.Namespace) -> dict[str, object]:
    return {"samples": options.samples or SAMPLES, "checkpoints": options.checkpoint or [], "sweep": options.sweep}


def _rooms(options: argparse.Namespace) -> dict[str, object]:
    data = options.data or os.environ.get("TDOANET_DATA")
    if not data:
        raise ValueError("The rooms study needs --data FOLDER, with the folders sounds and room_responses in it.")
    return {"data": Path(data), "checkpoints": options.checkpoint or [], "windows": options.windows}


def _positions(options: argparse.Namespace) -> dict[str, object]:
    from tdoanet.evaluation.position_sets import recorded_cases, simulated_cases
    from tdoanet.io.truth import read_places
    from tdoanet.networks.positions import SPEED
    from tdoanet.pipeline.site import SiteOptions, required

    site = SiteOptions(**{name: getattr(options, name) for name in _site_flags(options)})
    others = (
        ["sources", "knows", "seed", "data", "windows"] if options.truth else ["predictions", *_site_flags(options)]
    )
    if given := [name.replace("_", "-") for name in others if getattr(options, name) is not None]:
        what, remedy = ("simulated rooms", "leave out --truth") if options.truth else ("recordings", "add --truth")
        raise ValueError(f"--{given[0]} is for {what}. Leave it out, or {remedy}.")
    survey, predictions = site.survey(options.sensors), []
    if options.truth:
        survey = required(survey)
        speed = site.stated_speed or survey.speed or SPEED
        truth, *predictions = (
            read_places(path, survey, required=not index)
            for index, path in enumerate([options.truth, *(options.predictions or [])])
        )
        cases = recorded_cases(truth, survey, lambda recordings: site.of_recordings(recordings, speed), speed)
    else:
        windows, knows = options.windows or POSITION_WINDOWS, options.knows or "bounds"
        cases = simulated_cases(windows, options.sources or 1, knows, options.data, survey, options.seed or 0)
    return {
        "cases": cases,
        "methods": [*(options.method or []), *(options.checkpoint or [])],
        "predictions": predictions,
        "within": options.within or WITHIN,
        "within_degrees": options.within_degrees or WITHIN_DEGREES,
    }


def _site_flags(options: argparse.Namespace) -> list[str]:
    add_deployment(site := argparse.ArgumentParser())
    return [name for name in vars(site.parse_args([])) if getattr(options, name) is not None]


SETTINGS = {"delays": _delays, "solvers": lambda _: {}, "rooms": _rooms, "positions": _positions}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tdoanet evaluate", description="Run a study: print its tables, and write its CSV files and figures."
    )
    add = parser.add_argument
    add("study", nargs="?", choices=list(SETTINGS), help="the default is both papers' studies, delays and solvers")
    add("-o", "--output", type=Path, default=Path("results"), metavar="FOLDER", help="(default: results)")
    add("--device", help="cpu, cuda, cuda:1, ... (default: CUDA if there is one)")
    add("--checkpoint", action="append", metavar="PATH", help="also evaluate this model; may be repeated")
    add("--import", dest="modules", action="append", default=[], metavar="MODULE", help="holds your network's class")
    add("--sweep", type=Path, metavar="RUN", help="delays: also evaluate MLPA to MLPD of this checkpoints/RUN folder")
    add("--samples", type=count, metavar="N", help=f"delays: pairs a set (default: {SAMPLES}; the paper: 400000)")
    add("--data", type=Path, metavar="FOLDER", help="public sounds and responses (rooms: $TDOANET_DATA)")
    add("--windows", type=count, metavar="N", help=f"windows a set (positions: {POSITION_WINDOWS})")
    add = parser.add_argument_group("positions").add_argument
    add(
        "--method",
        action="append",
        metavar="M",
        help="an estimator, a checkpoint, or a pattern for several seeds' checkpoints; may be repeated",
    )
    add("--predictions", action="append", type=Path, metavar="RESULT", help="another tool's table; may be repeated")
    add("--truth", type=Path, metavar="TABLE", help="recordings and their sources' places (default: simulated rooms)")
    add("--sensors", type=Path, metavar="TABLE", help="of the recordings, or to place in the simulated rooms")
    add("--within", type=positive, metavar="M", help=f"a larger error is a miss (default: {WITHIN})")
    add(
        "--within-degrees",
        type=positive,
        metavar="D",
        help=f"likewise for true directions (default: {WITHIN_DEGREES:g})",
    )
    add("--sources", type=int, choices=range(1, MOST_TALKERS + 1), help="in each simulated window (default: 1)")
    add("--knows", choices=("nothing", "bounds", "room", "wrong-room"), help="of a simulated room (default: bounds)")
    add("--seed", type=count, metavar="N", help="chooses other simulated rooms")
    add_deployment(parser)
    return parser
