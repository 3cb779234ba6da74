"""Delays from a network that knows the paper's chirps."""

import math

import torch
from torch import Tensor

from tdoanet.networks import ChirpNetwork

FRAMES_AT_ONCE = 32  # a filter bank's scores for these stay in a CPU's cache


def chirp_log_probability(
    model: ChirpNetwork, signals: Tensor, sample_rate: float, pairs: Tensor
) -> tuple[Tensor, Tensor]:
    """The log probability of the lags ``-max_lag..max_lag``, ``(batch, pairs, lags)``, and which pairs are valid.

    ``signals`` is ``(batch, sensors, samples)``, finite, and as recorded: these networks read the level and the mean.
    Swapping a pair's channels mirrors its answer.
    """
    if signals.shape[-1] != model.frame or not math.isclose(sample_rate, model.sample_rate) or signals.is_complex():
        kind = "complex" if signals.is_complex() else "real"
        raise ValueError(
            f"This model knows only the chirps that it was trained on, in real frames of {model.frame} samples at "
            f"{model.sample_rate:g} Hz, but got {signals.shape[-1]} {kind} samples at {sample_rate:g} Hz. "
            'For other signals use method="auto".'
        )
    frames = signals[:, pairs].flatten(0, 1).to(next(model.parameters()))
    answers = [model.signed_log_probability(part) for part in frames.split(FRAMES_AT_ONCE)]
    log_probability, valid = (torch.cat(parts).to(signals.device) for parts in zip(*answers, strict=True))
    return log_probability.unflatten(0, (len(signals), len(pairs))), valid.view(len(signals), len(pairs))
