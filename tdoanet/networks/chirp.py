"""What the networks for the paper's chirps share."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from tdoanet.inputs import positive
from tdoanet.networks.base import IMPOSSIBLE, Assessment, Band, Batch, DelayNetwork, within_limits

LEVELS = (0.4, 2.0)  # the chirp's apparent amplitude, outside which these networks' answers are not valid
HEARD_NATS = 14.0  # for a frame that holds such chirps, and against one that does not: either is beyond doubt


class ChirpNetwork(DelayNetwork, ABC):
    """Maps one frame of two channels, ``(..., 2, frame)``, to a response over the lags 0 to ``max_lag``.

    It is trained with the second channel as the reference, whose chirp comes first.
    """

    def __init__(self, *, frame: int, sample_rate: float, max_lag: int, **settings: Any) -> None:
        super().__init__(**settings)
        if not 0 < max_lag < frame:
            raise ValueError(f"max_lag must be above 0 and below the frame's {frame} samples, got {max_lag}.")
        self.frame, self.max_lag = frame, max_lag
        self.sample_rate = positive(sample_rate, "sample_rate", "hertz")

    def valid_input(self) -> dict[str, Any]:
        return {
            "signal": "two channels of the chirps that it was trained on, at unit amplitude",
            "samples": self.frame,
            "sample_rate": self.sample_rate,
            "max_lag": self.max_lag,
            "level": "recorded",
        }

    def lag_step(self, sample_rate: float, samples: int, band: Band) -> float:
        if band is not None:
            raise ValueError("A chirp model reads whole frames and takes no band. Leave band out.")
        if samples != self.frame or not math.isclose(sample_rate, self.sample_rate):
            raise ValueError(
                f"This model knows only the chirps that it was trained on, in real frames of {self.frame} samples at "
                f"{self.sample_rate:g} Hz, but got {samples} real samples at {sample_rate:g} Hz. "
                'For other signals use method="auto".'
            )
        return 1.0

    def lag_odds(self, signals: Tensor, pairs: Tensor, limits: Tensor, reach: int, step: float, band: Band) -> Tensor:
        log_probability, valid = self.signed_log_probability(signals[:, pairs].flatten(0, 1))
        heard = HEARD_NATS * (2 * valid[:, None].double() - 1)
        ratios = log_probability.double() + math.log(2 * self.max_lag + 1) + heard
        return within_limits(ratios.clamp(min=IMPOSSIBLE).view(*limits.shape, -1, 1), limits, reach, IMPOSSIBLE)

    @abstractmethod
    def respond(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """The response ``(batch, max_lag + 1)`` to ``(batch, 2, frame)``, and the hidden units' activity."""

    @abstractmethod
    def signed_log_probability(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """For ``(batch, 2, frame)`` in either order: log probabilities of ``-max_lag..max_lag``, and validity."""

    def forward(self, signals: Tensor) -> Tensor:
        if signals.shape[-2:] != (2, self.frame):
            raise ValueError(
                f"This network takes signals of shape (..., 2, {self.frame}), got {tuple(signals.shape)}. "
                'For other signals use estimate_delays with method="auto".'
            )
        response, _ = self.respond(signals.reshape(-1, 2, self.frame))
        return response.reshape(*signals.shape[:-2], self.max_lag + 1)

    def assess(self, batch: Batch) -> Assessment:
        signals, delays = batch
        response, activity = self.respond(signals)
        lags = torch.arange(self.max_lag + 1, device=signals.device)
        target = (lags == delays[:, None]).to(response.dtype)
        return Assessment(lags, response, target, (response.argmax(-1) - delays).abs(), activity=activity)


def join_orders(given: Tensor, swapped: Tensor) -> Tensor:
    """Log weights over ``0..max_lag``, one for each order of the channels, as log probabilities of signed lags."""
    zero = torch.maximum(given[:, :1], swapped[:, :1])
    return torch.cat([swapped[:, 1:].flip(-1), zero, given[:, 1:]], -1).log_softmax(-1)


def noise_variance(signals: Tensor) -> Tensor:
    """Of each channel, from its first differences, to which a slow chirp adds almost nothing."""
    return signals.diff().square().mean(-1) / 2


def is_known_level(amplitudes: Tensor) -> Tensor:
    return (amplitudes > LEVELS[0]) & (amplitudes < LEVELS[1])
