"""The echo network's part in the search: it chooses among the places in doubt, and shows the weaker sources."""

import math

import torch
from torch import Tensor

from tdoanet.estimators.checks import condition, relative_band
from tdoanet.inputs import Band
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import Maximum, best_places
from tdoanet.localize.likelihood import Likelihoods, pair_likelihoods, tempered
from tdoanet.networks.base import RATE, like_weights
from tdoanet.networks.echoes import CANDIDATES, FACE_ERROR, LAG, REACH, EchoNetwork, contrast
from tdoanet.networks.general import LEAST_BAND
from tdoanet.networks.positions import MISS, SPEED, as_heard
from tdoanet.solvers.noise import RISK

SIZES = (1.0, REACH * LAG)  # m: a narrower array hears an echo as one more direction, and a wider one outruns the lags
SENSORS = (5, 16)  # Fewer leave no pair to spare, and more leave no doubt that is worth their pairs' cost.
UNLISTED = 0.04  # of the search's doubt: the share for places that are not among the candidates


def hears_echoes(signals: Tensor, sample_rate: float, band: Band, geometry: Geometry) -> Tensor:
    """Which windows are like those that the network learnt from: sound in a room, at well surveyed microphones."""
    deployment, top = geometry.deployment, min(band[1] if band else math.inf, sample_rate / 2)
    if signals.is_complex() or deployment.dims == 2 or geometry.groups is not None:
        return torch.zeros_like(geometry.outdoors)
    ratio = geometry.speed / SPEED * RATE  # the recording's hertz at one cycle a sample of the network
    is_heard = (top >= LEAST_BAND * ratio) & ((band[0] if band else 0) < ratio / 2 - LEAST_BAND * ratio)
    is_heard &= signals.shape[-1] * ratio / sample_rate > REACH
    is_sized = (geometry.size > SIZES[0]) & (geometry.size < SIZES[1]) & (SENSORS[0] <= deployment.count <= SENSORS[1])
    return is_heard & is_sized & (geometry.stated_error * geometry.speed < FACE_ERROR)


class Echoes:
    """The network's correlations of ``(batch, sensors, samples)``, each window's made when it is first needed."""

    def __init__(
        self, network: EchoNetwork, signals: Tensor, sample_rate: float, band: Band, geometry: Geometry
    ) -> None:
        self.network, self.geometry, self.signals = network, geometry, signals.detach()
        self.sample_rate, self.band = sample_rate, relative_band(band, sample_rate, False)
        self._correlations: dict[int, Tensor] = {}

    def correlations(self, row: int) -> Tensor:
        if row not in self._correlations:
            signals = condition(self.signals[row : row + 1])[0]
            heard = as_heard(signals, self.sample_rate, float(self.geometry.speed[row]), RATE)
            low, high = (edge * signals.shape[-1] / heard.shape[-1] for edge in self.band or (0, 0.5))
            heard = heard.to(like_weights(self.network))
            self._correlations[row] = self.network.correlations(heard, (low, min(high, 0.5)))
        return self._correlations[row]

    @torch.no_grad()
    def chosen(self, maximum: Maximum, likelihoods: Likelihoods) -> tuple[Maximum, Tensor]:
        """The search's ``maximum``, ranked again against its rivals in the windows where it has any.

        Also returns the probability that the network gives its choice there, and 0 elsewhere.
        """
        rows, trust = (maximum.other_probability > RISK).nonzero()[:, 0], torch.zeros_like(maximum.other_probability)
        if not len(rows):
            return maximum, trust
        geometry = self.geometry[rows]
        places, scores = best_places(likelihoods[rows], geometry, CANDIDATES)
        centre, room, weights = geometry.centre[:, None], geometry.deployment.room, like_weights(self.network)
        sensors, points = ((each - centre).to(weights) for each in (geometry.sensors, places))
        rooms = [None] * len(rows) if room is None else (room.detach() - centre).to(weights).split(1)
        each = zip(rows.tolist(), sensors.split(1), points.split(1), rooms, strict=True)
        logits = torch.cat([self.network.rank(self.correlations(row), *known) for row, *known in each])  # type: ignore[arg-type]
        shares = (logits + self.network.search_weight * scores.to(weights)).to(scores).softmax(1)
        position = places.take_along_dim(shares.argmax(1)[:, None, None], 1)
        others = shares * ((places - position).norm(dim=-1) > MISS)
        second = places.take_along_dim(others.argmax(1)[:, None, None], 1)
        doubt = (others.sum(1) + UNLISTED * maximum.other_probability[rows]).clamp(max=1)
        ranked = position[:, 0], maximum.log_odds[rows], second[:, 0], doubt
        merged = Maximum(*(old.index_copy(0, rows, new) for old, new in zip(maximum, ranked, strict=True)))
        return merged, trust.index_copy(0, rows, 1 - doubt)

    @torch.no_grad()
    def of_every_source(self, likelihoods: Likelihoods) -> Likelihoods:
        """In place of the general network's ``likelihoods``, which attend to the strongest source alone."""
        ratios, geometry = likelihoods.ratios, self.geometry
        heights = torch.cat([contrast(self.correlations(row)) for row in range(len(ratios))]).to(ratios)
        seconds = (torch.arange(ratios.shape[-1], device=ratios.device) - ratios.shape[-1] // 2) * likelihoods.step
        index = (seconds * geometry.speed[:, None, None] / LAG).round().long().clamp(-REACH, REACH) + REACH
        evidence = heights.take_along_dim(index, -1).relu().square()
        evidence = evidence.masked_fill(seconds.abs() > likelihoods.reach[..., None], -math.inf)
        return pair_likelihoods(tempered(evidence, geometry.limits / likelihoods.step), likelihoods.step, geometry)
