"""``tdoanet train`` and ``python train.py``."""

import logging
import threading
import warnings
from collections.abc import Sequence

import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from tdoanet.networks.contract import working_folder_first
from tdoanet.training.config import build_parser, parse
from tdoanet.training.run import train


def main(argv: Sequence[str]) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)  # its notices are about its own services
    warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")  # Lightning's use of torch
    warnings.filterwarnings("ignore", message=".*smaller than the logging interval")  # step 0 is always logged
    torch.set_flush_denormal(True)  # decaying weights and tails reach denormals, on which some CPUs crawl
    # On a full disk TensorBoard's thread prints a traceback, and then raises the same error in this one.
    threading.excepthook = lambda fault: isinstance(fault.exc_value, OSError) or threading.__excepthook__(fault)
    parser = build_parser()
    try:
        with working_folder_first():
            train(parser, parse(parser, argv))
    except MisconfigurationException as error:
        raise ValueError(f"The trainer's settings are wrong: {error}") from error
