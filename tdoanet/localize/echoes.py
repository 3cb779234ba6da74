"""The echo network's part in the search: its correlations propose places, and it chooses among those in doubt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tdoanet.estimators.checks import condition, relative_band
from tdoanet.estimators.estimate import delays_of
from tdoanet.estimators.neural import Probability
from tdoanet.inputs import Band
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import Maximum, best_places
from tdoanet.localize.likelihood import Likelihoods, pair_likelihoods, tempered
from tdoanet.localize.parts import Part
from tdoanet.networks.base import RATE, like_weights, resample, within_limits
from tdoanet.networks.echoes import CANDIDATES, FACE_ERROR, REACH, EchoNetwork, contrast
from tdoanet.networks.general import LEAST_BAND
from tdoanet.networks.positions import SPEED
from tdoanet.networks.posterior import MISS

LEAST_CROSSING = 1 / SPEED  # s: an array under a metre wide hears an echo as just one more direction
SENSORS = (5, 16)  # Fewer leave no pair to spare, and more leave no doubt that is worth their pairs' cost.
NO_DOUBT = 1e-3  # the probability of other places, below which the network never overrules the search
UNLISTED = 0.06  # of the search's doubt: the share for places that are not among the candidates


def hears_echoes(signals: Tensor, sample_rate: float, band: Band, geometry: Geometry) -> Tensor:
    """Which windows are like those that the network learnt from: audible sound at well surveyed microphones."""
    deployment, (low, high) = geometry.deployment, relative_band(band, sample_rate, signals.is_complex()) or (0, 0.5)
    is_audible = high * sample_rate >= LEAST_BAND * RATE and low * sample_rate <= (0.5 - LEAST_BAND) * RATE
    is_usual = is_audible and not signals.is_complex() and signals.shape[-1] / sample_rate > REACH / RATE
    if not (is_usual and deployment.dims == 3 and SENSORS[0] <= deployment.count <= SENSORS[1] and not geometry.groups):
        return torch.zeros_like(geometry.outdoors)
    is_sized = (geometry.crossing > LEAST_CROSSING) & (geometry.limits.amax(1) < REACH / RATE)
    return is_sized & (geometry.stated_error < FACE_ERROR / SPEED)


@dataclass(frozen=True)
class Echoes:
    """The network's hearing of some windows."""

    network: EchoNetwork
    correlations: Tensor  # (batch, pairs, outputs, lags)
    alive: Tensor  # (batch, pairs)
    sample_rate: float  # Hz, of the recording
    scale: float  # its samples from one lag to the next
    geometry: Geometry

    @classmethod
    def of(cls, network: EchoNetwork, signals: Tensor, sample_rate: float, band: Band, geometry: Geometry) -> Self:
        signals, alive = condition(signals)
        alive = torch.ones_like(signals[..., 0], dtype=torch.bool) if alive is None else alive
        samples = round(signals.shape[-1] * RATE / sample_rate)
        heard, scale = signals if sample_rate == RATE else resample(signals, samples), signals.shape[-1] / samples
        low, high = (min(edge * scale, 0.5) for edge in relative_band(band, sample_rate, False) or (0, 0.5))
        # One window's work fits a CPU's cache.
        windows = heard.to(like_weights(network)).split(1 if heard.is_cpu else len(heard))
        correlations = torch.cat([network.correlations(some, (low, high)) for some in windows])
        return cls(network, correlations, alive[:, geometry.pairs].all(-1), sample_rate, scale, geometry)

    def __getitem__(self, rows: Tensor) -> Self:
        return replace(self, correlations=self.correlations[rows], alive=self.alive[rows], geometry=self.geometry[rows])

    def part(self) -> Part:
        """The pairs by these correlations alone. Unlike the general network's, they keep the weaker sources' peaks."""
        geometry, limits = self.geometry, self.geometry.limits * self.sample_rate
        nats = contrast(self.correlations).to(limits.device).relu().square()[..., None] / 2
        reach, step = math.ceil(limits.max() / self.scale), 1 / self.sample_rate
        odds = within_limits(nats, (limits / self.scale).to(nats), reach)
        response = Probability(odds, limits, math.ceil(limits.max()), self.scale)
        delays = delays_of(response, geometry.pairs, self.alive, self.sample_rate)
        assert delays.evidence is not None
        # Echoes inflate the spread that the peaks are measured in, so a search does better with twice their nats.
        # Whether there is a source at all is still judged by the plain ones.
        plain, sharp = (
            pair_likelihoods(tempered(factor * delays.evidence.detach(), limits), step, geometry) for factor in (1, 2)
        )
        sensors = torch.arange(geometry.deployment.count, device=limits.device).expand(len(limits), -1)
        return Part(sensors, geometry, delays, replace(sharp, strength=plain.strength))

    @torch.no_grad()
    def chosen(self, maximum: Maximum, proposers: Sequence[Likelihoods], is_hard: bool) -> tuple[Maximum, Tensor]:
        """The search's ``maximum``, ranked again against the ``proposers``' best places in the windows in doubt.

        Also returns the probability that the network gives its choice there, and NaN elsewhere. Several sources or a
        faint one make more false places, so where it ``is_hard`` twice as many are ranked.
        """
        rows = (maximum.other_probability > NO_DOUBT).nonzero()[:, 0]
        ranked = torch.full_like(maximum.other_probability, math.nan)
        if not len(rows):
            return maximum, ranked
        geometry, weights = self.geometry[rows], like_weights(self.network)
        proposed = (best_places(one[rows], geometry, CANDIDATES * (1 + is_hard)) for one in proposers)
        places, scores = (torch.cat(field, 1) for field in zip(*proposed, strict=True))
        # At another speed, the network is shown the array that has the same delays at its own.
        centre, stretch = geometry.centre[:, None], (SPEED / geometry.speed)[:, None, None]
        known = [geometry.sensors, places, *([] if geometry.deployment.room is None else [geometry.deployment.room])]
        inputs = (
            self.correlations[rows.to(weights.device)],
            *(((each - centre) * stretch).to(weights) for each in known),
        )
        windows = zip(*(each.split(1 if weights.is_cpu else len(rows)) for each in inputs), strict=True)
        logits = torch.cat([self.network.rank(*some) for some in windows])
        shares = (logits + self.network.search_weight * scores.to(weights)).to(scores).softmax(1)
        position = places.take_along_dim(shares.argmax(1)[:, None, None], 1)
        others = shares * ((places - position).norm(dim=-1) * stretch[..., 0] > MISS)
        second = places.take_along_dim(others.argmax(1)[:, None, None], 1)
        doubt = (others.sum(1) + UNLISTED * maximum.other_probability[rows]).clamp(max=1)
        found = position[:, 0], maximum.log_odds[rows], second[:, 0], doubt
        merged = Maximum(*(old.index_copy(0, rows, new) for old, new in zip(maximum, found, strict=True)))
        return merged, ranked.index_copy(0, rows, 1 - others.sum(1))
