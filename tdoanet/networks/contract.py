"""Users' networks: finding their modules, and telling them how they break ``DelayNetwork``'s contract."""

import io
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path

import torch

from tdoanet.atomic import reading
from tdoanet.networks.base import DelayNetwork, like_weights

PROBE_SAMPLES = (2048, 3000)  # windows that a network for any length is tried on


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


def unwrap(model: torch.nn.Module) -> DelayNetwork:
    """The network itself, if ``torch.compile`` has wrapped it."""
    network = getattr(model, "_orig_mod", model)
    if not isinstance(network, DelayNetwork):
        raise ValueError(f"A model must be a DelayNetwork, such as tdoanet.load gives, got a {type(network).__name__}.")
    return network


def is_plain(network: DelayNetwork) -> bool:
    """Whether the network is used through its ``forward``, and so must keep to that contract."""
    return type(network).lag_odds is DelayNetwork.lag_odds


def as_network(model: torch.nn.Module) -> DelayNetwork:
    """``unwrap``, for a network that states the input that it needs."""
    network = unwrap(model)
    if is_plain(network):
        facts, where = network.valid_input(), f"{type(network).__name__}.valid_input()"
        if not isinstance(facts, dict):
            raise ValueError(f"{where} must return a dictionary with sample_rate and max_lag, got {facts!r:.80}.")
        wanted = {"sample_rate": (int, float), "max_lag": (int,)} | ({"samples": (int,)} if "samples" in facts else {})
        for name, kinds in wanted.items():
            if not (isinstance(value := facts.get(name), kinds) and 0 < value < math.inf):
                meaning = "number of hertz" if name == "sample_rate" else "whole number of samples"
                raise ValueError(f"{where} must give {name} as a positive {meaning}, got {value!r}.")
        if facts["max_lag"] >= facts.get("samples", math.inf):
            raise ValueError(f"{where} must give more samples than its max_lag, got {facts}.")
        if type(network).forward is torch.nn.Module.forward:
            raise ValueError(f"{type(network).__name__} needs a forward, from (batch, 2, samples) to logits over lags.")
    return network


def check_saving(network: DelayNetwork) -> None:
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


def check_forward(network: DelayNetwork) -> None:
    """Try ``forward`` on noise, and raise a ``ValueError`` that says how it breaks the contract. It changes nothing."""
    if not is_plain(as_network(network)):
        return
    facts, weights, name = network.valid_input(), like_weights(network), type(network).__name__
    lengths = [facts["samples"]] if "samples" in facts else [max(n, 2 * facts["max_lag"] + 1) for n in PROBE_SAMPLES]
    remedy = "" if "samples" in facts else " If it takes one length only, give that as samples in valid_input()."
    for batch, samples in zip((3, 1), (lengths[0], lengths[-1]), strict=True):
        signals = torch.randn(batch, 2, samples, generator=torch.Generator().manual_seed(0)).to(weights)
        try:
            with torch.no_grad(), evaluating(network):
                logits = network(signals)
        except Exception as error:  # a user's code may raise anything
            raise ValueError(
                f"{name}.forward failed on signals of shape {tuple(signals.shape)}: {error}{remedy}"
            ) from error
        if not torch.isfinite(network.checked(logits, batch).amax(-1)).all():
            raise ValueError(
                f"{name}.forward gave NaN or infinity for noise. Add a small number to what it divides by."
            )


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
