"""The multilayer perceptron of Houégnigan et al., "Neural Networks for High Performance Time-Delay Estimation"."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from tdoanet.inputs import choose
from tdoanet.networks.base import Batch
from tdoanet.networks.chirp import ChirpNetwork, is_known_level, join_orders, noise_variance

ACTIVITY_MARGIN = 1e-6  # keeps the sparsity penalty finite when a unit saturates
RESPONSE_FLOOR = 1e-6  # stands in for outputs at or below zero, which have no logarithm
PLATEAU = 16  # samples for which all but the shortest chirps stay near their first value
DETECTION = 3.0  # standard deviations of the noise in a plateau's mean


class ChirpMLP(ChirpNetwork):
    """One layer of sigmoid units and a linear output for each lag, trained toward a delta at the true delay.

    Args:
        hidden_units: The size of the hidden layer.
        inputs: The two channels end to end, their sum, or the first quarter of their sum's DCT.
        l2: The weight of half the squared weights, without biases, in the loss.
        sparsity: The weight of the sum of KL(sparsity_target ‖ a unit's mean activity) in the loss.
        sparsity_target: The mean activity that each unit is drawn toward.
        frame: Samples a channel.
        sample_rate: Hertz.
        max_lag: The largest delay, in samples.
    """

    basis: Tensor

    def __init__(
        self,
        hidden_units: int = 30,
        inputs: Literal["concatenation", "sum", "dct"] = "concatenation",
        l2: float = 1e-3,
        sparsity: float = 1e-4,
        sparsity_target: float = 0.05,
        frame: int = 704,
        sample_rate: float = 16000.0,
        max_lag: int = 400,
    ) -> None:
        super().__init__(frame=frame, sample_rate=sample_rate, max_lag=max_lag)
        if hidden_units < 1:
            raise ValueError(f"hidden_units must be at least 1, got {hidden_units}.")
        if not (l2 >= 0 and sparsity >= 0 and 0 < sparsity_target < 1):
            raise ValueError(
                "l2 and sparsity must not be negative, and sparsity_target must lie between 0 and 1, "
                f"got {l2}, {sparsity} and {sparsity_target}."
            )
        self.inputs, self.l2, self.sparsity, self.sparsity_target = inputs, l2, sparsity, sparsity_target
        width = choose({"concatenation": 2 * frame, "sum": frame, "dct": math.ceil(frame / 4)}, inputs, "inputs")
        if inputs == "dct":
            self.register_buffer("basis", _dct_basis(frame, width), persistent=False)
        self.hidden = nn.Linear(width, hidden_units)
        self.output = nn.Linear(hidden_units, max_lag + 1)
        # The trained outputs are a few hundredths high. Random ones would bury them for the first epochs.
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def features(self, signals: Tensor) -> Tensor:
        """The input layer's values for ``(..., 2, frame)``."""
        if self.inputs == "concatenation":
            return signals.flatten(-2)
        return signals.sum(-2) @ self.basis if self.inputs == "dct" else signals.sum(-2)

    def respond(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        # With the batch on the last axis, the product takes a third less time.
        activity = torch.addmm(self.hidden.bias[:, None], self.hidden.weight, self.features(signals).T).sigmoid().T
        return self.output(activity), activity

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        signals, delays = batch
        response, activity = self.respond(signals)
        target = torch.zeros_like(response).scatter_(-1, delays[:, None], 1.0)
        mean = activity.float().mean(0).clamp(ACTIVITY_MARGIN, 1 - ACTIVITY_MARGIN)
        rho = self.sparsity_target
        entropy = -rho * math.log(rho) - (1 - rho) * math.log(1 - rho)
        cross_entropy = nn.functional.binary_cross_entropy_with_logits(
            mean.logit(), torch.full_like(mean, rho), reduction="sum"
        )
        first, second = self.hidden.weight.flatten(), self.output.weight.flatten()
        return {
            "squared_error": nn.functional.mse_loss(response, target, reduction="sum") * (0.5 / len(delays)),
            "sparsity": (cross_entropy - entropy * len(mean)) * self.sparsity,
            "l2": (first @ first + second @ second) * (0.5 * self.l2),
        }

    def signed_log_probability(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        responses = torch.stack([self(signals), self(signals.flip(-2))]).clamp(min=RESPONSE_FLOOR)
        plateaus = nn.functional.avg_pool1d(signals, min(PLATEAU, self.frame), 1)[..., : self.max_lag + 1]
        # The network finds the onset in its first channel, so the order that answers later has the delayed one first.
        # Where the answers are equal, as they always are from a sum, the channel that starts higher is the reference.
        onsets = responses.argmax(-1) - plateaus[..., 0].T.sigmoid()
        later = onsets >= onsets.flip(0)
        given, swapped = torch.where(later.unsqueeze(-1), responses, RESPONSE_FLOOR).log()
        # It answers anything with some lag, so both chirps must be seen: the reference where the frame starts.
        heard = plateaus > DETECTION * (noise_variance(signals) / PLATEAU).sqrt().unsqueeze(-1)
        starts = (heard[..., 0] & is_known_level(plateaus[..., 0]) & later.T.flip(-1)).any(-1)
        return join_orders(given, swapped), starts & heard.any(-1).all(-1)


def _dct_basis(samples: int, coefficients: int) -> Tensor:
    """The orthonormal DCT-II's first columns: ``(samples, coefficients)``."""
    n, k = torch.arange(samples, dtype=torch.float64)[:, None], torch.arange(coefficients)
    basis = torch.cos(math.pi * (n + 0.5) * k / samples)
    return (basis / basis.norm(dim=0)).float()
