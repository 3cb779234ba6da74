"""``tdoanet export``."""

import argparse
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

from tdoanet.atomic import guarding

log = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="tdoanet export",
        description="Write a network as ONNX. The graph takes `signals`, float32 (batch, 2, N) at the model's rate, "
        "and gives `delay` in seconds and `confidence`.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="general, chirp_mlp, chirp_tuned, or a checkpoint's path")
    add("--samples", type=int, required=True, metavar="N", help="the window's length")
    add("--max-delay", type=float, required=True, metavar="S", help="the lag limit, in seconds")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="such as model.onnx")
    add("--import", dest="modules", action="append", default=[], metavar="MODULE", help="holds your network's class")
    options = parser.parse_args(argv)

    from tdoanet.estimators.export import export_onnx  # only now, so that help and usage errors come at once
    from tdoanet.networks import import_networks, load

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # its notices are about torchvision
    warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")  # torch's use of itself
    with guarding(options.output):
        import_networks(options.modules)
        export_onnx(load(options.model), options.output, samples=options.samples, max_delay=options.max_delay)
    log.info(f"Wrote {options.output}")
