"""Users' networks: finding their modules, and telling them how they break their class's contract."""

import io
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path

import torch
from torch import Tensor

from tdoanet.atomic import reading
from tdoanet.networks.base import DelayNetwork, Network, full_precision_advised, like_weights
from tdoanet.networks.positions import PositionNetwork

PROBE_SAMPLES = (2048, 3000)  # windows that a network for any length is tried on
PROBE_SENSORS, PROBE_POINTS = 6, 11


@contextmanager
def working_folder_first() -> Iterator[None]:
    """Let imports find the working folder's modules, as under ``python -m``."""
    sys.path.insert(0, folder := str(Path.cwd()))
    invalidate_caches()  # the module may be newer than this process
    try:
        yield
    finally:
        sys.path.remove(folder)


def import_networks(modules: Iterable[str]) -> None:
    """Import users' modules, so that ``load`` can open their checkpoints. Each is ``my_net`` or ``my_net.py``."""
    for module in modules:
        name = os.path.normpath(module.removesuffix(".py")).replace(os.sep, ".")
        try:
            with working_folder_first():
                source = import_module(name).__file__
        except Exception as error:  # a user's module may raise anything
            raise ValueError(
                f"Importing {module} failed with {type(error).__name__}: {error}. "
                f"Give a module that is installed, or that lies in the working folder, {Path.cwd()}."
            ) from error
        reading(Path(source or module))


def unwrap(model: torch.nn.Module) -> Network:
    """The network itself, if ``torch.compile`` has wrapped it."""
    network = getattr(model, "_orig_mod", model)
    if not isinstance(network, Network):
        raise ValueError(
            f"A model must be a DelayNetwork or a PositionNetwork, such as tdoanet.load gives, "
            f"got a {type(network).__name__}."
        )
    return network


def reads_positions(method: object) -> bool:
    """Whether a method is a `PositionNetwork`, compiled or not."""
    return isinstance(getattr(method, "_orig_mod", method), PositionNetwork)


def is_plain(network: Network) -> bool:
    """Whether the network is used through its ``forward``, and so must keep to that contract."""
    return not isinstance(network, DelayNetwork) or type(network).lag_odds is DelayNetwork.lag_odds


def as_network(model: torch.nn.Module) -> Network:
    """``unwrap``, for a network that states the input that it needs."""
    network = unwrap(model)
    if is_plain(network):
        facts, where = network.valid_input(), f"{type(network).__name__}.valid_input()"
        needed = ["sample_rate", *["max_lag"] * isinstance(network, DelayNetwork)]
        if not isinstance(facts, dict):
            raise ValueError(f"{where} must return a dictionary with {' and '.join(needed)}, got {facts!r:.80}.")
        for name in [*needed, *facts.keys() & {"samples"}]:
            kinds = (int, float) if name == "sample_rate" else (int,)
            if not (isinstance(value := facts.get(name), kinds) and 0 < value < math.inf):
                meaning = "number of hertz" if name == "sample_rate" else "whole number of samples"
                raise ValueError(f"{where} must give {name} as a positive {meaning}, got {value!r}.")
        if facts.get("max_lag", 0) >= facts.get("samples", math.inf):
            raise ValueError(f"{where} must give more samples than its max_lag, got {facts}.")
        if type(network).forward is torch.nn.Module.forward:
            form = "(batch, 2, samples) to logits over lags"
            form = "signals, sensors and points to a logit a point" if reads_positions(network) else form
            raise ValueError(f"{type(network).__name__} needs a forward, from {form}.")
    return network


def as_delay_network(model: torch.nn.Module) -> DelayNetwork:
    if not isinstance(network := as_network(model), DelayNetwork):
        raise ValueError(
            f"{type(network).__name__} is a PositionNetwork, which gives no delays. "
            "Use it as the method of locate or likelihood_map, or in `evaluate positions`."
        )
    return network


def check_saving(network: Network) -> None:
    """Raise a ``ValueError`` unless a checkpoint could hold the network's settings and input."""
    facts = network.valid_input()
    try:
        torch.save([network.settings, facts], buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception as error:  # pickling raises errors of many kinds
        raise ValueError(
            f"{type(network).__name__}'s arguments and valid_input() must be plain values, which a checkpoint can "
            f"hold: numbers, strings, None, and lists of those. Got {network.settings} and {facts}."
        ) from error


def check_forward(network: Network) -> None:
    """Try ``forward`` on noise, and raise a ``ValueError`` that says how it breaks the contract. It changes nothing."""
    if not is_plain(as_network(network)):
        return
    facts, name = network.valid_input(), type(network).__name__
    least = 2 * facts.get("max_lag", 0) + 1
    lengths = [facts["samples"]] if "samples" in facts else [max(n, least) for n in PROBE_SAMPLES]
    remedy = "" if "samples" in facts else " If it takes one length only, give that as samples in valid_input()."
    for batch, samples in zip((3, 1), (lengths[0], lengths[-1]), strict=True):
        inputs = probe(network, batch, samples)
        try:
            with torch.no_grad(), evaluating(network), full_precision_advised(inputs[0]):
                logits = network(*inputs)
        except Exception as error:  # a user's code may raise anything
            raise ValueError(
                f"{name}.forward failed on signals of shape {tuple(inputs[0].shape)}: {error}{remedy}"
            ) from error
        assert isinstance(network, DelayNetwork | PositionNetwork)
        checked = network.checked(logits, batch if isinstance(network, DelayNetwork) else inputs[-1])  # type: ignore[arg-type]
        if not torch.isfinite(checked.amax(-1)).all():
            raise ValueError(
                f"{name}.forward gave NaN or infinity for noise. Add a small number to what it divides by."
            )


def probe(network: Network, batch: int, samples: int, sensors: int | None = None) -> tuple[Tensor, ...]:
    """Seeded noise for each of ``forward``'s arguments."""
    shapes = [(batch, 2, samples)]
    if isinstance(network, PositionNetwork):
        sensors = sensors or network.sensor_count or PROBE_SENSORS
        shapes = [(batch, sensors, samples), (batch, sensors, 3), (batch, PROBE_POINTS, 3)]
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(like_weights(network)) for shape in shapes)


@contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[None]:
    """Put the network in evaluation mode for a while."""
    learning = [module for module in network.modules() if module.training]
    try:
        for module in learning:
            module.training = False
        yield
    finally:
        for module in learning:
            module.training = True
