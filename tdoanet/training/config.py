"""A run's settings, from YAML files and flags."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from jsonargparse import ArgumentError, ArgumentParser, Namespace
from lightning import LightningDataModule, Trainer

from tdoanet.networks import DelayNetwork, import_networks, load
from tdoanet.networks.checkpoint import class_path
from tdoanet.training.config_files import find_config, read_config
from tdoanet.training.module import OptimizerSettings
from tdoanet.training.saving import CONFIG, LAST
from tdoanet.training.sweep import SweepSettings

DEFAULT_NETWORK = {"class_path": "tdoanet.networks.ChirpMLP"}
DEFAULT_DATA = {"class_path": "tdoanet.training.ChirpDataModule"}
TRAINER_DEFAULTS = {
    "max_epochs": 10,
    "devices": 1,  # more processes mean a larger batch, so they are the user's choice
    "log_every_n_steps": 200,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="tdoanet train",
        description="Train a delay network. Later configs and flags override earlier ones.",
        epilog="--import MODULE: import this module, of the working folder, if --weights holds your own network.",
        exit_on_error=False,
    )
    parser.add_argument("--config", action="config", help="A YAML file, or the name of a shipped one.")
    parser.add_argument("--name", type=str, default="chirp_mlp", help="Names the run's folders, with a number added.")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the initial weights.")
    parser.add_argument("--resume", type=str | None, help="Go on with the run in this folder, checkpoints/RUN.")
    parser.add_argument("--weights", type=str | None, help="Start from this checkpoint's or shipped model's weights.")
    parser.add_argument("--monitor", type=str, default="error_mean", help="The best epoch has the lowest of this.")
    parser.add_argument("--compile", type=bool, default=False, help="Use torch.compile: CUDA graphs on a GPU.")
    parser.add_subclass_arguments(DelayNetwork, "network", default=DEFAULT_NETWORK)
    parser.add_subclass_arguments(LightningDataModule, "data", default=DEFAULT_DATA)
    parser.add_class_arguments(OptimizerSettings, "optimizer")
    parser.add_argument("--sweep", type=SweepSettings | None, help="Train a net for each set and learning rate.")
    parser.add_class_arguments(
        Trainer, "trainer", skip={"enable_checkpointing", "logger", "plugins", "precision"}, instantiate=False
    )
    parser.add_argument("--trainer.logger", type=bool, default=True, help="Whether to log to TensorBoard.")
    parser.add_argument(
        "--trainer.precision", type=int | str | None, help="Lightning's, or auto: bf16-mixed where that is fast."
    )
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str]) -> Namespace:
    """The settings that ``argv`` asks for. A resumed run starts from those that it saved."""
    imports = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)  # they are no settings to save
    imports.add_argument("--import", dest="modules", action="append", default=[])
    known, others = imports.parse_known_args(argv)
    import_networks(known.modules)
    arguments = [part for argument in others for part in _split(argument)]
    sources = []
    for index, argument in enumerate(arguments[:-1]):
        if argument == "--config":
            sources.append(find_config(arguments[index + 1]))
            arguments[index + 1] = read_config(sources[-1])
    try:
        config = parser.parse_args(arguments)
        if config.resume is not None:
            folder = run_folder(config.resume)
            config = parser.parse_args(["--config", read_config(folder / CONFIG), *arguments])
        elif config.weights is not None:  # the checkpoint's network, with whatever the settings change
            config = _with_network_of(load(config.weights), parser, arguments)
    except (ArgumentError, argparse.ArgumentTypeError) as error:
        where = " and ".join([*map(str, sources), "the flags"])
        raise ValueError(
            f"In {where}: {error}\nSee the settings with --help, and their values with --print_config."
        ) from error
    if not re.fullmatch(r"[^./\\][^/\\]*", config.name or ""):
        raise ValueError(
            f"name names a folder, so it must hold no slash and not start with a dot, got {config.name!r}."
        )
    return config


def _with_network_of(trained: DelayNetwork, parser: ArgumentParser, arguments: list[str]) -> Namespace:
    network = {"class_path": class_path(type(trained)), "init_args": trained.settings}
    config = parser.parse_args(["--network", json.dumps(network), *arguments])
    if resolve_name(config.network.class_path) is type(trained):
        # A config that names the class resets the arguments that it leaves out to the class's defaults.
        words = set(re.findall(r"\w+", " ".join(arguments)))
        for name in trained.settings.keys() - words:
            config.network.init_args[name] = trained.settings[name]
    return config


def run_folder(resume: str) -> Path:
    """The folder of the run that ``resume`` names: the folder itself, or its last checkpoint."""
    path = Path(resume).expanduser()
    folder = path.parent if path.name == LAST else path
    if not ((folder / LAST).is_file() and (folder / CONFIG).is_file()):
        raise ValueError(
            f"There is no run to resume at {path}. Give a folder that holds {LAST} and {CONFIG}, checkpoints/RUN, "
            "or use --weights to start a new run from a checkpoint."
        )
    return folder


def _split(argument: str) -> list[str]:
    return argument.split("=", 1) if argument.startswith("--config=") else [argument]
