"""The checkpoint format.

A checkpoint is a dictionary that ``torch.load(path, weights_only=True)`` opens. Its entry ``"tdoanet"`` holds the
``format`` version, the ``architecture``, that class's ``settings``, the ``input`` that it is valid for, and the
``weights``. A run's checkpoints keep Lightning's entries beside it, for resuming.
"""

import io
import os
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from tdoanet.atomic import reading, replacing
from tdoanet.networks.base import Network
from tdoanet.networks.contract import check_saving, unwrap

FORMAT = 1
SHIPPED = ("chirp_mlp", "chirp_tuned", "echoes", "general", "general_v1")
# Checkpoints hold these names, so a class may move, but its name must stay.
ARCHITECTURES = {
    "mlp": "tdoanet.networks.mlp.ChirpMLP",
    "filter_bank": "tdoanet.networks.filter_bank.ChirpFilterBank",
    "echoes": "tdoanet.networks.echoes.EchoNetwork",
    "general": "tdoanet.networks.general.GeneralNetwork",
}


def shipped_folder(name: str) -> Path:
    """The folder ``checkpoints`` or ``configs``: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def load(checkpoint: str | os.PathLike[str]) -> Network:
    """Open a shipped model by name, or any checkpoint that training wrote, on the CPU and in evaluation mode.

    The weights are frozen, so that estimates build no graph; ``model.requires_grad_()`` makes them trainable.

    >>> load("chirp_mlp").valid_input()["samples"]
    704
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise ValueError(f"checkpoint must be a path or one of {', '.join(SHIPPED)}, got {checkpoint!r:.80}.")
    is_shipped = str(checkpoint) in SHIPPED
    path = shipped_folder("checkpoints") / f"{checkpoint}.ckpt" if is_shipped else Path(checkpoint).expanduser()
    entry = read(path)["tdoanet"]
    architecture = _architecture(entry.get("architecture"), path)
    try:
        with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's random numbers
            network = architecture(**entry["settings"])
        network.load_state_dict(entry["weights"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The checkpoint {path} does not fit its architecture, {architecture.__name__}: {error!s:.200}. "
            "Use the version of the code that trained it, or train it again."
        ) from error
    if not is_finite(network):
        raise ValueError(f"The checkpoint {path} holds weights that are not finite. Use an earlier one.")
    return network.eval().requires_grad_(False)


@cache
@torch.inference_mode(False)  # cached weights must also serve later calls that need gradients
def shipped(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A shipped model for the toolkit's own use, loaded once."""
    return load(name).to(device, dtype)


def save(network: Network, path: str | os.PathLike[str]) -> None:
    """Write ``network`` alone, without a run's optimizer state: the form in which models are shipped."""
    network = unwrap(network)
    check_saving(network)
    write({"tdoanet": describe(network)}, Path(path))


def describe(network: Network) -> dict[str, Any]:
    """The ``"tdoanet"`` entry of a checkpoint."""
    names = {path: name for name, path in ARCHITECTURES.items()}
    own = class_path(type(network))
    return {
        "format": FORMAT,
        "architecture": names.get(own, own),
        "settings": network.settings,
        "input": network.valid_input(),
        "weights": {name: weights.cpu() for name, weights in network.state_dict().items()},
    }


def is_finite(network: torch.nn.Module) -> bool:
    """Whether no weight is NaN or infinite."""
    return all(weights.isfinite().all() for weights in network.parameters())


def write(contents: dict[str, Any], path: Path) -> None:
    """Save ``contents``, whole or not at all."""
    torch.save(contents, buffer := io.BytesIO())  # on a file, torch hides a full disk and Ctrl-C behind its own error
    try:
        with replacing(path) as partial:
            partial.write_bytes(buffer.getbuffer())
    except OSError as error:
        raise OSError(f"{path} could not be saved: {error.strerror}. Earlier checkpoints are intact.") from error


def read(path: Path) -> dict[str, Any]:
    """A checkpoint's contents, if it is whole, ours, and of a format that this version knows."""
    if not reading(path).is_file():
        found = f"{path} is a folder" if path.is_dir() else f"There is no checkpoint at {path}"
        raise ValueError(
            f"{found}. Give a file that training wrote, such as checkpoints/RUN/best.ckpt, "
            f"or a shipped model: {', '.join(SHIPPED)}."
        )
    foreign = f"{path} is not a tdoanet checkpoint. Give a file that train.py or `tdoanet train` wrote."
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load does not verify checksums
                raise zipfile.BadZipFile(f"{member} fails its checksum")
    except Exception as error:  # damaged headers raise errors of many kinds
        raise ValueError(
            f"{path} is damaged, cut off or not a checkpoint ({error}). Copy it again, or use another of the run's."
        ) from error
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version = int(contents.get("tdoanet")["format"])
    except Exception as error:  # and so do other programs' archives and pickles
        raise ValueError(foreign) from error
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, newer than this tdoanet's {FORMAT}. Upgrade tdoanet.")
    return contents


def _architecture(name: Any, path: Path) -> type[Network]:
    if name in ARCHITECTURES:
        return resolve_name(ARCHITECTURES[name])
    # A file must not be able to choose what is imported, so a user's own class has to be there already.
    for subclass in reversed(list(_subclasses(Network))):  # a class that was defined again counts as it is now
        if class_path(subclass) == name:
            return subclass
    raise ValueError(
        f"{path} holds the unknown architecture {name!r}. "
        "If it is your own class, import its module first, or name that with --import; otherwise upgrade tdoanet."
    )


def _subclasses(parent: Any) -> Iterator[type[Network]]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


def class_path(architecture: type) -> str:
    """The dotted name by which a config selects ``architecture``."""
    return f"{architecture.__module__}.{architecture.__qualname__}"
