"""A run's settings, from flags, and from YAML files as editors really save them."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace
from lightning import LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger

from tdoanet.io.delimited import decode
from tdoanet.networks import Network, PositionNetwork, import_networks, load
from tdoanet.networks.checkpoint import class_path, shipped_folder
from tdoanet.training.module import OptimizerSettings
from tdoanet.training.saving import CONFIG, LAST
from tdoanet.training.sweep import SweepSettings

MAX_CONFIG_BYTES = 10**6
DEFAULT_NETWORK = {"class_path": "tdoanet.networks.ChirpMLP"}
DEFAULT_DATA = {"class_path": "tdoanet.training.ChirpDataModule"}
POSITION_DATA = "tdoanet.training.arrays.ArrayDataModule"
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
        description="Train a delay or position network. Later configs and flags override earlier ones.",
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
    parser.add_subclass_arguments(Network, "network", default=DEFAULT_NETWORK)
    parser.add_subclass_arguments(LightningDataModule, "data", default=DEFAULT_DATA)
    parser.add_class_arguments(OptimizerSettings, "optimizer")
    parser.add_argument("--sweep", type=SweepSettings | None, help="Train a net for each set and learning rate.")
    parser.add_class_arguments(
        Trainer, "trainer", skip={"enable_checkpointing", "logger", "plugins", "precision"}, instantiate=False
    )
    parser.add_argument(
        "--trainer.logger",
        type=bool | Logger | list[Logger],
        default=True,
        help="Whether to log to TensorBoard, or Lightning loggers to use as well.",
    )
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
        arguments = [*_default_data(parser, arguments), *arguments]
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


def _default_data(parser: ArgumentParser, arguments: list[str]) -> list[str]:
    """Flags that give a position network whole arrays, unless later ones name other data."""
    deciding = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in ("--network", "--weights", "--resume"):
        deciding.add_argument(flag, default=argparse.SUPPRESS)
    deciding.add_argument("--config", action="append", default=[])
    flags, settings = deciding.parse_known_args(arguments)[0], dict[str, Any]()
    for layer in (*map(yaml.safe_load, flags.config), vars(flags)):
        settings |= layer
    network = yaml.safe_load(given) if isinstance(given := settings.get("network"), str) else given
    if name := network.get("class_path") if isinstance(network, dict) else network:
        kind = resolve_name(parser.parse_args(["--network", name]).network.class_path)
    else:
        kind = type(load(settings["weights"])) if settings.get("weights") else object
    return ["--data", POSITION_DATA] * (issubclass(kind, PositionNetwork) and not settings.get("resume"))


def _with_network_of(trained: Network, parser: ArgumentParser, arguments: list[str]) -> Namespace:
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


def find_config(config: str) -> Path:
    """A config by its path or, so that an installed copy has them too, a shipped one as NAME or configs/NAME.yaml."""
    path = Path(config).expanduser()
    shipped = {file.stem: file for file in sorted(shipped_folder("configs").glob("*.yaml"))}
    if path.is_file():
        return path
    if path.parent.as_posix() in (".", "configs") and path.name.removesuffix(".yaml") in shipped:
        return shipped[path.name.removesuffix(".yaml")]
    raise ValueError(f"There is no config at {path}. Give a YAML file or a shipped config: {', '.join(shipped)}.")


def read_config(path: Path) -> str:
    """The text of a file that holds one YAML mapping, in which no key stands twice."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, too large for a config. Give a YAML file.")
    text = decode(path.read_bytes()).replace("\xa0", " ")  # what is pasted from web pages has no-break spaces
    try:
        settings = yaml.load(text, _StrictLoader)
    except yaml.YAMLError as error:
        problem = str(error).replace('in "<unicode string>",', "at")
        advice = "\nYAML takes spaces, not tabs." if "\t" in text else ""
        raise ValueError(f"{path} is not valid YAML: {problem}{advice}") from error
    if not (isinstance(settings, dict) and settings):
        raise ValueError(f"{path} holds no settings. Write each as `name: value`, with a space after the colon.")
    return text


class _StrictLoader(yaml.SafeLoader):
    """Refuses two slips that YAML hides: a second equal key drops the first, and a forgotten value is null."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} stands twice; join the two", key.start_mark)
            if value.value == "" and not value.style:  # in quotes it is meant
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value!r} has no value; give one or delete it", key.start_mark
                )
            seen.add(str(key.value))
        return node
