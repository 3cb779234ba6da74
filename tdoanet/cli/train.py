"""``tdoanet train`` and ``python train.py``."""

import logging
import warnings
from collections.abc import Sequence

import torch

from tdoanet.training.config import build_parser, parse
from tdoanet.training.run import train


def main(argv: Sequence[str]) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)  # its notices are about its own services
    warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")  # Lightning's use of torch
    torch.set_flush_denormal(True)  # decaying weights and tails reach denormals, on which some CPUs crawl
    parser = build_parser()
    train(parser, parse(parser, argv))
