"""The detector for a compact array: the directions of `tdoanet.localize.directions`, within each track's gate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tdoanet.localize.directions import CHANCE_ODDS, RESOLUTION, SPACING, Bins, Direction, DirectionScorer
from tdoanet.tracking.buffer import Buffer, StepWindow
from tdoanet.tracking.clicks import find_clicks
from tdoanet.tracking.kalman import Mixture
from tdoanet.tracking.measurement import OUTLIER, Detection, MeasurementModel
from tdoanet.tracking.steering import MOST_PAIRS, SHADOW

MOST_CYCLES = 5.0  # across the array: a higher frequency's peak would fall between the directions that are tried
ECHO_TURN = 0.02  # radians that echoes turn a window's direction by, however many bins agree


class Gated(NamedTuple):
    """One window, and the directions in it that one track may have. Without a gate, it may have any."""

    time: float
    bins: Bins
    clicks: np.ndarray  # seconds
    gate: np.ndarray | None = None
    log_prior: np.ndarray | float = 0.0


class BearingDetector:
    def __init__(self, model: MeasurementModel, buffer: Buffer, window: StepWindow) -> None:
        self.model, self.buffer, self.window = model, buffer, window
        self.scorer = DirectionScorer(model.deployment, window.frames, MOST_CYCLES)
        self.pairs = min(max(math.comb(model.count, 2), CHANCE_ODDS), MOST_PAIRS)
        self._latest: Gated | None = None

    def gated(self, time: float, state: Mixture | None) -> Gated:
        if self._latest is None or self._latest.time != time:
            rate, offsets = self.window.frames.sample_rate, self.window.offsets
            samples = self.buffer.shifted(offsets, (time + self.model.late[:, None] / self.model.speed) * rate)
            bins = self.scorer.bins(self.window.spectra(samples), self.window.seconds)
            self._latest = Gated(time, bins, time + offsets[0] / rate + find_clicks(samples, rate))
        if state is None:
            return self._latest
        (expected, covariance), basis = self.model.expect(state), self.scorer.patterns
        apart = (self.scorer.leads + self.model.late - expected) @ basis
        covariance = basis.T @ covariance @ basis + np.diag((SPACING / 2 * self.scorer.widths) ** 2)
        costs = (apart @ np.linalg.inv(covariance) * apart).sum(1)
        gate = np.flatnonzero(costs <= costs.min() + OUTLIER**2)
        return self._latest._replace(gate=gate, log_prior=-costs[gate] / 2 - np.logaddexp.reduce(-costs[gate] / 2))

    def candidate(self, gated: Gated, others: Sequence[Detection]) -> Direction | None:
        leads = [other.arrivals - self.model.late for other in others]
        best = self.scorer.best(gated.bins, leads, gated.gate, gated.log_prior)
        # A direction that is only ever heard faintly beside another is its echo, and starts no track.
        shadow = SHADOW * (gated.gate is None) * max((other.log_odds for other in others), default=0.0)
        return best and best._replace(log_odds=best.log_odds - shadow)

    def detect(self, gated: Gated, candidate: Direction) -> Detection:
        """Each sensor's own arrival follows from what is left of the phases of the bins that the source owns."""
        bins, lead, frames = gated.bins, self.scorer.leads[candidate.number], self.window.frames
        radians = self.scorer.radians[bins.frequency]
        turned = bins.phasors * np.exp(1j * np.outer(radians, lead))
        left = -np.angle(turned * turned.sum(1, keepdims=True).conj()) / radians[:, None]
        weights = candidate.owned * radians**2 / (candidate.owned @ radians**2)
        shift = weights @ left
        std = np.sqrt((weights**2 @ np.square(left - shift)).mean() + (ECHO_TURN * self.scorer.widths[0]) ** 2)
        arrivals = np.where(bins.phasors.any(0), lead + shift + self.model.late, np.nan)
        time = gated.time + float(weights @ self.window.times[bins.frame])
        clicks = gated.clicks[np.abs(gated.clicks - time) < frames.size / frames.sample_rate]
        return Detection(time, arrivals, np.full(len(lead), std), candidate.log_odds, clicks)

    def blurred(self, detection: Detection, others: Sequence[np.ndarray]) -> Detection:
        """Near the arrivals that are expected of ``others``, a detection may be a blend of the sources, or either."""
        if not any(self.scorer.merges(detection.arrivals, arrivals) for arrivals in others):
            return detection
        return detection._replace(std=np.hypot(detection.std, RESOLUTION / 2 * self.scorer.widths[0]))
