"""``tdoanet evaluate`` and ``python evaluate.py``."""

import argparse
import logging
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tdoanet.cli.commands import count

log = logging.getLogger(__name__)

PAPERS = ("delays", "solvers")
SAMPLES = 1000  # pairs a set: the bare study then takes under a minute
# The studies that each option belongs to.
OWNERS = {
    "checkpoint": ("delays", "rooms"),
    "sweep": ("delays",),
    "samples": ("delays",),
    "data": ("rooms",),
    "windows": ("rooms",),
}


def main(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    studies = (options.study,) if options.study else PAPERS
    for name, owners in OWNERS.items():
        if getattr(options, name) is not None and not set(owners) & set(studies):
            raise ValueError(f"--{name} belongs to the study {' or '.join(owners)}. Name that study, or leave it out.")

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


SETTINGS = {"delays": _delays, "solvers": lambda _: {}, "rooms": _rooms}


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
    add("--data", type=Path, metavar="FOLDER", help="rooms: the sounds and room responses (default: $TDOANET_DATA)")
    add("--windows", type=count, metavar="N", help="rooms: windows a set")
    return parser
