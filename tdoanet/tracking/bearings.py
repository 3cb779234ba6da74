"""The detector for a compact array, on which the correlation peaks of several sources merge.

Most sounds are sparse, so a time-frequency bin seldom holds more than one. Let φ be the share of a bin's phasors that a
plane wave explains. Against noise, the bin's likelihood for that direction is taken as (1 − cφ)⁻⁴, a complex angular
Gaussian. The bin belongs to a given source only with a small probability π, and else to noise, an echo, or a source
that was found before, so it multiplies that source's odds by 1 − π + π · likelihood / background. A bin that fits
several directions, as it does above the array's aliasing frequency, supports each of them.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tdoanet.tracking.buffer import Buffer
from tdoanet.tracking.clicks import find_clicks
from tdoanet.tracking.kalman import Mixture
from tdoanet.tracking.measurement import FAR, Detection, MeasurementModel
from tdoanet.tracking.spectra import Frames

SPACING = 0.06  # radians between the directions that are tried
MOST_CYCLES = 5.0  # across the array: a higher frequency's peak would fall between those directions
CONCENTRATION = 0.9  # c
PER_SECOND = 20  # bins that are used of each frequency: those that rise most
LEAST_RISE = 1.5  # times the power before it, for a bin to be used
SHARE = 0.25  # π of a bin that rises from silence
SCATTER = 0.15  # radians by which echoes turn single bins from their source
RESOLUTION = 0.22  # radians between two sources, below which they are heard as one
BLEND = RESOLUTION / 2
GATE = 4.0  # standard deviations
LEAST_ERROR = 0.02  # radians that echoes turn a window's direction by, however many bins agree


class Bins(NamedTuple):
    radians: np.ndarray  # (bins,) for each metre of delay
    times: np.ndarray  # (bins,) seconds
    phasors: np.ndarray  # (bins, sensors)
    shares: np.ndarray  # (bins,): the odds π / (1 − π)
    ratios: np.ndarray  # (bins, directions): likelihoods, less 1 and over their background
    clicks: np.ndarray  # seconds


class Bearing(NamedTuple):
    """One window, and the directions in it that one track may have."""

    bins: Bins
    gate: np.ndarray  # indices
    log_prior: np.ndarray


class Offer(NamedTuple):
    """The likeliest direction in a gate."""

    log_odds: float
    best: int
    owned: np.ndarray  # (bins,): the probability that each is this source's


class BearingDetector:
    def __init__(self, model: MeasurementModel, buffer: Buffer, frames: Frames) -> None:
        self.model, self.buffer, self.frames = model, buffer, frames
        self.used = np.flatnonzero(frames.inside * (frames.hertz * model.size / model.speed <= MOST_CYCLES))
        self.radians = 2 * np.pi * frames.hertz[self.used] / model.speed
        self.directions = _directions(model)
        self.leads = _centred(model.ranges(FAR * model.size * self.directions) - model.late)
        self.basis, self.widths = model.patterns[:, : model.seen], model.widths[: model.seen]
        self._bins: tuple[float, Bins] | None = None

    @cached_property
    def _steering(self) -> np.ndarray:
        angles = (self.radians[:, None, None] * self.leads.T).astype(np.float32)
        return np.cos(angles) + 1j * np.sin(angles)

    def look(self, time: float, state: Mixture | None) -> Bearing:
        """Without a ``state``, any direction is as likely as another."""
        if self._bins is None or self._bins[0] != time:
            self._bins = time, self._measure(time)
        count = len(self.leads)
        if state is None:
            return Bearing(self._bins[1], np.arange(count), np.full(count, -math.log(count)))
        expected, covariance = self.model.expect(state)
        apart = (self.leads + self.model.late - expected) @ self.basis
        covariance = self.basis.T @ covariance @ self.basis + np.diag((SPACING / 2 * self.widths) ** 2)
        costs = (apart @ np.linalg.inv(covariance) * apart).sum(1)
        gate = np.flatnonzero(costs <= costs.min() + GATE**2)
        return Bearing(self._bins[1], gate, -costs[gate] / 2 - np.logaddexp.reduce(-costs[gate] / 2))

    def offer(self, look: Bearing, others: Sequence[Detection], least: float) -> Offer | None:
        """The likeliest direction, if its log odds exceed ``least`` given that the ``others`` are there too."""
        bins, shares = look.bins, look.bins.shares
        for other in others:
            apart = np.nansum(np.square(self.leads + self.model.late - other.arrivals), 1)
            near = apart <= apart.min() + (SCATTER * self.widths[0]) ** 2
            shares = shares / (1 + (bins.ratios[:, near].max(1) + 1))
        votes = bins.ratios[:, look.gate] * (shares / (1 + shares))[:, None]
        scores = np.log1p(votes).sum(0) + look.log_prior
        if (log_odds := float(np.logaddexp.reduce(scores))) < least:
            return None
        best = scores.argmax()
        if any(self._merges(self.leads[look.gate[best]] + self.model.late, other.arrivals) for other in others):
            return None
        return Offer(log_odds, look.gate[best], (votes[:, best] + shares / (1 + shares)) / (1 + votes[:, best]))

    def detect(self, look: Bearing, offer: Offer) -> Detection:
        """Each sensor's own arrival follows from what is left of the phases of the bins that the source owns."""
        bins, lead, owned = look.bins, self.leads[offer.best], offer.owned
        turned = bins.phasors * np.exp(1j * np.outer(bins.radians, lead))
        left = -np.angle(turned * turned.sum(1, keepdims=True).conj()) / bins.radians[:, None]
        weights = owned * bins.radians**2 / (owned @ bins.radians**2)
        shift = weights @ left
        std = np.sqrt((weights**2 @ np.square(left - shift)).mean() + (LEAST_ERROR * self.widths[0]) ** 2)
        arrivals = np.where(bins.phasors.any(0), lead + shift + self.model.late, np.nan)
        time = float(weights @ bins.times)
        clicks = bins.clicks[np.abs(bins.clicks - time) < self.frames.size / self.frames.rate]
        return Detection(time, arrivals, np.full(len(lead), std), offer.log_odds, clicks)

    def blurred(self, detection: Detection, others: Sequence[np.ndarray]) -> Detection:
        """Near the arrivals that are expected of ``others``, a detection may be a blend of the sources, or either."""
        if not any(self._merges(detection.arrivals, arrivals) for arrivals in others):
            return detection
        return detection._replace(std=np.hypot(detection.std, BLEND * self.widths[0]))

    def _merges(self, arrivals: np.ndarray, others: np.ndarray) -> bool:
        return bool(np.nansum(np.square(arrivals - others)) < (RESOLUTION * self.widths[0]) ** 2)

    def _measure(self, time: float) -> Bins:
        frames, late = self.frames, self.model.late * (self.frames.rate / self.model.speed)
        samples = self.buffer.shifted(frames.offsets, time * frames.rate + late[:, None])
        spectra, power, background = (values[..., self.used] for values in frames.spectra(samples))
        rises = (power.sum(0) / background.sum(0)).T
        frame = np.argsort(-rises, 1)[:, : max(1, round(PER_SECOND * frames.window))]
        rises = np.take_along_axis(rises, frame, 1)
        phasors = np.take_along_axis((spectra / np.sqrt(power)).T, frame[..., None], 1)
        kept, live = rises > LEAST_RISE, max(int(samples.any(1).sum()), 2)
        beams = (phasors @ self._steering)[kept]
        likelihoods = np.square(np.square(1 / (1 - (beams.real**2 + beams.imag**2) * (CONCENTRATION / live**2))))
        means = likelihoods.mean(1, keepdims=True)
        ratios = (likelihoods - means) / (means + 1 / (1 - CONCENTRATION))
        shares = SHARE * (1 - 1 / rises[kept])
        radians = np.broadcast_to(self.radians[:, None], kept.shape)[kept]
        clicks = time + frames.offsets[0] / frames.rate + find_clicks(samples, frames.rate)
        return Bins(radians, time + frames.times[frame[kept]], phasors[kept], shares / (1 - shares), ratios, clicks)


def _directions(model: MeasurementModel) -> np.ndarray:
    """Unit vectors whose delays are evenly spaced. Of two that mirror each other in a flat array, it has one."""
    axes, seen = model.axes, model.seen
    if seen == 3:  # a Fibonacci spiral
        count = round(4 * math.pi / SPACING**2)
        heights, angles = (2 * np.arange(count) + 1) / count - 1, math.pi * (3 - math.sqrt(5)) * np.arange(count)
        return np.column_stack(
            [np.sqrt(1 - heights**2) * np.cos(angles), np.sqrt(1 - heights**2) * np.sin(angles), heights]
        )
    steps = int(1 / SPACING)
    grid = (np.indices([2 * steps + 1] * seen).reshape(seen, -1).T - steps) * SPACING
    grid = grid[np.square(grid).sum(1) < 1]
    return grid @ axes[:seen] + np.sqrt(1 - np.square(grid).sum(1, keepdims=True)) * axes[seen]


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(-1, keepdims=True)
