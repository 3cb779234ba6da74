"""A run's settings, from YAML files and flags."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentError, ArgumentParser, Namespace
from lightning import LightningDataModule, Trainer

from tdoanet.networks import DelayNetwork
from tdoanet.networks.checkpoint import shipped_folder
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
    parser.add_class_arguments(Trainer, "trainer", skip={"enable_checkpointing", "plugins"}, instantiate=False)
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str]) -> Namespace:
    """The settings that ``argv`` asks for. A resumed run starts from those that it saved."""
    arguments = [part for argument in argv for part in _split(argument)]
    for index, argument in enumerate(arguments[:-1]):
        if argument == "--config":
            arguments[index + 1] = str(_find(arguments[index + 1]))
    try:
        config = parser.parse_args(arguments)
        if config.resume is not None:
            folder = run_folder(config.resume)
            config = parser.parse_args(["--config", str(folder / CONFIG), *arguments])
    except (ArgumentError, argparse.ArgumentTypeError) as error:
        raise ValueError(f"{error}\nSee the settings with --help, and their values with --print_config.") from error
    if not re.fullmatch(r"\w[\w.+ -]*", config.name):
        raise ValueError(f"name must be letters, digits and . + - _, as it names a folder, got {config.name!r}.")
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


def _find(config: str) -> Path:
    """A config by its path or, so that an installed copy has them too, a shipped one as NAME or configs/NAME.yaml."""
    path = Path(config).expanduser()
    shipped = {file.stem: file for file in sorted(shipped_folder("configs").glob("*.yaml"))}
    if path.is_file():
        return path
    if path.parent.as_posix() in (".", "configs") and path.name.removesuffix(".yaml") in shipped:
        return shipped[path.name.removesuffix(".yaml")]
    raise ValueError(f"There is no config at {path}. Give a YAML file or a shipped config: {', '.join(shipped)}.")
