"""The scenarios of the study of optimizers, in metres."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import estimate_delays
from tdoanet.geometry import SPEED_OF_LIGHT, all_pairs, range_differences
from tdoanet.solvers import cramer_rao_bound

RECEIVERS = ((0.0, 0.0), (10.0, 60.0), (70.0, 70.0), (60.0, 10.0))
# The paper calls its first transmitter inside the receivers' hull. It is not, so the third is added.
TRANSMITTERS = {1: (40.0, 80.0), 2: (75.0, 65.0), 3: (40.0, 30.0)}
VARIANCE, COVARIANCE = 0.4, 0.1  # m²: the diagonal of the paper's C, and the rest

# Scenario 4 is scenario 1 measured from signals, whose form the paper leaves open.
SAMPLE_RATE = 40e6  # Hz
BANDWIDTH = 20e6  # Hz
SAMPLES = 256
SNR = 10.0  # dB, at a receiver of unit gain
GAIN_RANGE = 6.0  # dB, over which the receivers' gains are spread


class Scenario(NamedTuple):
    number: int
    receivers: Tensor  # (receivers, 2)
    pairs: Tensor
    transmitter: Tensor  # (2,)
    measured: Tensor  # (draws, pairs) range differences
    covariance: Tensor  # (pairs, pairs)

    def bound(self) -> float:
        """The Cramér-Rao bound on the root-mean-square error."""
        bound = cramer_rao_bound(
            self.receivers, self.transmitter, speed=1.0, pairs=self.pairs, covariance=self.covariance
        )
        return math.sqrt(bound.trace())


def scenarios(draws: int, device: torch.device) -> list[Scenario]:
    """Drawn on the CPU from a fixed seed, so that every device sees the same noise."""
    generator = torch.Generator().manual_seed(0)
    receivers, pairs = torch.tensor(RECEIVERS, dtype=torch.float64), all_pairs(len(RECEIVERS))
    covariance = COVARIANCE + (VARIANCE - COVARIANCE) * torch.eye(len(pairs), dtype=torch.float64)
    made = []
    for number, place in TRANSMITTERS.items():
        transmitter = receivers.new_tensor(place)
        noise = torch.randn(draws, len(pairs), generator=generator, dtype=torch.float64)
        measured = range_differences(transmitter, receivers, pairs) + noise @ torch.linalg.cholesky(covariance).T
        made.append(Scenario(number, receivers, pairs, transmitter, measured, covariance))

    first = made[0]
    # The chain's covariance is measured on beacons of its own, as it would be in a calibration.
    measured, calibration = (_from_signals(first, draws, generator) for _ in range(2))
    made.append(first._replace(number=len(made) + 1, measured=measured, covariance=calibration.T.cov()))
    return [Scenario(scenario.number, *(field.to(device) for field in scenario[1:])) for scenario in made]


def _from_signals(scenario: Scenario, draws: int, generator: torch.Generator) -> Tensor:
    """The paper's chain: zᵢ = hᵢ s(t − τᵢ) + ηᵢ → normalised cross-correlation → range differences."""
    count, frequencies = len(scenario.receivers), torch.fft.fftfreq(2 * SAMPLES, 1 / SAMPLE_RATE, dtype=torch.float64)
    occupied = frequencies.abs() < BANDWIDTH / 2
    # A multicarrier beacon of unit power with random QPSK symbols. The receivers see half of its period.
    symbols = torch.randint(4, (draws, 1, 2 * SAMPLES), generator=generator)
    beacon = torch.exp(0.5j * math.pi * symbols) * occupied / occupied.sum().sqrt()
    travel = (scenario.transmitter - scenario.receivers).norm(dim=1, keepdim=True) / SPEED_OF_LIGHT
    received = torch.fft.ifft(beacon * torch.exp(-2j * math.pi * frequencies * travel), norm="forward")[..., :SAMPLES]

    level, phase = torch.rand(2, draws, count, 1, generator=generator, dtype=torch.float64)
    gains = torch.polar(10 ** ((level - 0.5) * GAIN_RANGE / 20), 2 * math.pi * phase)
    noise = torch.randn(received.shape, generator=generator, dtype=received.dtype) * 10 ** (-SNR / 20)
    longest = torch.pdist(scenario.receivers).max() / SPEED_OF_LIGHT
    delays = estimate_delays(gains * received + noise, SAMPLE_RATE, method="ncc", max_delay=1.1 * float(longest))
    return delays.delay.double() * SPEED_OF_LIGHT
