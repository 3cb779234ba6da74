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
        description="Write a network as ONNX. A delay network's graph takes `signals`, float32 (batch, 2, N) at the "
        "model's rate, and gives `delay` in seconds and `confidence`. A position network's takes `signals`, `sensors` "
        "and `points`, and gives `logits`.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="general, echoes, chirp_mlp, chirp_tuned, or a checkpoint's path")
    add("--samples", type=int, required=True, metavar="N", help="the window's length")
    add("--max-delay", type=float, metavar="S", help="a delay network's lag limit, in seconds")
    add("--sensors", type=int, metavar="N", help="a position network's channels (default: its own number, or 6)")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="such as model.onnx")
    add("--import", dest="modules", action="append", default=[], metavar="MODULE", help="holds your network's class")
    options = parser.parse_args(argv)

    from tdoanet.estimators.export import export_onnx  # only now, so that help and usage errors come at once
    from tdoanet.networks import import_networks, load

    for name in ("torch.onnx", "onnxscript"):  # their notices are about torchvision and their own optimizer
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")  # torch's use of itself
    warnings.filterwarnings("ignore", message=".*The axis name: batch")  # the inputs share their batch axis
    with guarding(options.output):
        import_networks(options.modules)
        sizes = {name: getattr(options, name) for name in ("samples", "max_delay", "sensors")}
        export_onnx(load(options.model), options.output, **sizes)
    log.info(f"Wrote {options.output}")
