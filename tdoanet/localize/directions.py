"""Directions at a compact array, bin by bin. There the correlation peaks of several sources merge into one.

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
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.dsp import CACHE_VALUES, evenly
from tdoanet.estimators.checks import condition, relative_band
from tdoanet.estimators.common_mode import FRAME
from tdoanet.inputs import Band
from tdoanet.localize.geometry import Geometry
from tdoanet.model import Deployment
from tdoanet.model.deployment import THIN
from tdoanet.spectrogram import PAST_FRAMES, Spectrogram

SPACING = 0.06  # radians between the directions that are tried
CONCENTRATION = 0.9  # c
BINS_A_SECOND = 20  # Of each frequency, the bins that rise most are used, at this rate.
LEAST_RISE = 1.5  # times the power before it, for a bin to be used
SHARE = 0.25  # π of a bin that rises from silence
SCATTER = 0.15  # radians by which echoes turn single bins from their source
RESOLUTION = 0.22  # radians between two sources, below which they are heard as one
CHANCE_ODDS = 14.0  # Chance gives some direction up to these log odds, however few the sensors.


class Bins(NamedTuple):
    """The bins of one window that are used. Each field has them first."""

    frame: np.ndarray
    frequency: np.ndarray  # the index in a frame
    phasors: np.ndarray  # (bins, sensors)
    shares: np.ndarray  # the odds π / (1 − π)
    ratios: np.ndarray  # (bins, directions): likelihoods, less 1 and over their background


class Direction(NamedTuple):
    log_odds: float
    number: int
    owned: np.ndarray  # (bins,): the probability that each is this source's


def array_axes(sensors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each axis along which the sensors are spread, their pattern and its norm. Then all axes, the widest first."""
    patterns, widths, axes = np.linalg.svd(sensors - sensors.mean(0))
    seen = int((widths > THIN * widths[0]).sum())
    return patterns[:, :seen], widths[:seen], axes


def for_directions(deployment: Deployment) -> Deployment:
    """A compact array knows nothing of ranges, and a flat one also hears sources above its plane."""
    deployment = deployment.on_cpu().unbounded().level_with_a_line()
    return deployment.in_three_dimensions() if len(array_axes(deployment.sensors.numpy())[1]) == 2 else deployment


class DirectionScorer:
    """For a deployment from `for_directions`, and the frequencies that are at most so many ``cycles`` across it.

    Attributes:
        directions, leads: ``(directions, dims)`` unit vectors, and the ``(directions, sensors)`` metres of their waves.
        radians: ``(frequencies,)`` for each of those metres.
    """

    def __init__(self, deployment: Deployment, spectrogram: Spectrogram, cycles: float = math.inf) -> None:
        offsets = (deployment.sensors - deployment.centre).numpy()[:, : deployment.unknowns - 1]
        self.spectrogram, self.radians = spectrogram, 2 * np.pi * spectrogram.hertz / float(deployment.speed)
        wavelengths = abs(self.radians) * float(torch.pdist(deployment.sensors).max()) / (2 * np.pi)
        self.used = np.flatnonzero(spectrogram.with_phase & (wavelengths <= cycles))
        self.patterns, self.widths, axes = array_axes(offsets)
        self.directions = _directions(axes, len(self.widths))
        self.leads = -self.directions @ offsets.T

    def bins(self, heard: Sequence[np.ndarray], seconds: float) -> Bins:
        """From what `Spectrogram.over_background` gives for all sensors. It uses as many bins as ``seconds`` have."""
        spectra, power, background = heard
        rises = (power.sum(0) / background.sum(0)).T[self.used]
        frame = np.argsort(-rises, 1)[:, : max(1, round(BINS_A_SECOND * seconds))]
        rises, frequency = np.take_along_axis(rises, frame, 1), np.broadcast_to(self.used[:, None], frame.shape)
        phasors = np.moveaxis(spectra[:, frame, frequency] / np.sqrt(power[:, frame, frequency]), 0, -1)
        kept, live = rises > LEAST_RISE, max(int(spectra.any((1, 2)).sum()), 2)
        # The real and the imaginary part of each beam, from one real product.
        scaled = (phasors * (math.sqrt(CONCENTRATION) / live)).astype(np.complex64)
        both = torch.from_numpy(np.concatenate([scaled, 1j * scaled], 1).view(np.float32))
        step = max(1, CACHE_VALUES // (4 * len(self.leads) * frame.shape[1]))
        parts = zip(both.split(step), self._steering.split(step), strict=True)
        beams = torch.cat([torch.add(*torch.bmm(*part).square_().chunk(2, 1)) for part in parts]).flatten(0, 1)
        likelihoods = beams.index_select(0, torch.from_numpy(np.flatnonzero(kept))).sub_(1).square_().pow_(-2)
        means, shares = likelihoods.mean(1, keepdim=True), SHARE * (1 - 1 / rises[kept])
        ratios = likelihoods.sub_(means).div_(means + 1 / (1 - CONCENTRATION)).numpy()
        return Bins(frame[kept], frequency[kept], phasors[kept], shares / (1 - shares), ratios)

    def best(
        self,
        bins: Bins,
        others: Sequence[np.ndarray],
        gate: np.ndarray | None = None,
        log_prior: np.ndarray | float = 0,
    ) -> Direction | None:
        """The likeliest direction of all or of those in a ``gate``, given sources that have the leads ``others``.

        None if it cannot be told from one of those.
        """
        ratios = bins.ratios if gate is None else bins.ratios[:, gate]
        if gate is None:
            gate, log_prior = np.arange(len(self.leads)), -math.log(len(self.leads))
        shares = bins.shares
        for leads in others:
            shares = shares / (2 + self.explained(bins, leads))
        shares = shares / (1 + shares)
        scores = torch.from_numpy(ratios * shares[:, None]).add_(1).log_().sum(0).numpy() + log_prior
        best = scores.argmax()
        if any(self.merges(self.leads[gate[best]], leads) for leads in others):
            return None
        votes, most = ratios[:, best] * shares, float(scores[best])
        return Direction(most + math.log(np.exp(scores - most).sum()), gate[best], (votes + shares) / (1 + votes))

    def explained(self, bins: Bins, leads: np.ndarray) -> np.ndarray:
        """Each bin's ratio for a source that has these ``leads``, give or take the scatter of its echoes."""
        apart = np.nansum(np.square(self.leads - leads), 1)
        return bins.ratios[:, apart <= apart.min() + (SCATTER * self.widths[0]) ** 2].max(1)

    def merges(self, leads: np.ndarray, others: np.ndarray) -> bool:
        return bool(np.nansum(np.square(leads - others)) < (RESOLUTION * self.widths[0]) ** 2)

    @cached_property
    def _steering(self) -> Tensor:
        """``(frequencies, 2 sensors, directions)``."""
        angles = torch.from_numpy(self.radians[self.used, None, None] * self.leads.T).float()
        return torch.stack([angles.cos(), -angles.sin()], 2).flatten(1, 2)


def separate(signals: Tensor, sample_rate: float, geometry: Geometry, band: Band, sources: int) -> Tensor:
    """One window's ``(sensors, samples)`` as ``(sources, sensors, samples)``, strongest first and silent if absent.

    Each source keeps the bins that it owns.
    """
    relative_band(band, sample_rate, signals.is_complex())
    signals, live = condition(signals)
    signals, samples = signals if live is None else signals * live[:, None], signals.shape[-1]
    spectrogram, given = Spectrogram(sample_rate, FRAME, band, signals.is_complex()), geometry.deployment
    scorer = DirectionScorer(for_directions(Deployment(given.sensors[0], given.speed[0])), spectrogram)
    padded = functional.pad(
        signals, (FRAME // 2 + PAST_FRAMES * spectrogram.hop, FRAME // 2 + -samples % spectrogram.hop)
    )
    spectra, *powers = spectrogram.over_background(padded)
    seconds = min(samples / sample_rate, 4)  # so many bins settle the directions, and more would only cost memory
    bins = scorer.bins([values.detach().cpu().numpy() for values in (spectra, *powers)], seconds)
    masks, taken = np.zeros((sources, 1, *spectra.shape[1:]), np.float32), list[np.ndarray]()
    for mask in masks:
        found = scorer.best(bins, [])
        if (
            not found
            or found.log_odds < CHANCE_ODDS
            or any(scorer.merges(scorer.leads[found.number], x) for x in taken)
        ):
            break
        mask[0, bins.frame, bins.frequency] = found.owned
        taken.append(scorer.leads[found.number])
        # The source joins the background, at the share that suits the bins, so that its flanks gain nothing more.
        ratios, share = scorer.explained(bins, taken[-1]), SHARE
        for _ in range(4):
            share = (share * (1 + ratios) / (1 + share * ratios)).mean()
        bins = bins._replace(ratios=(bins.ratios + 1) / (1 + share * ratios[:, None]) - 1)
    return spectrogram.signals(spectra * torch.from_numpy(masks).to(spectra.device), samples)


def _directions(axes: np.ndarray, seen: int) -> np.ndarray:
    """Unit vectors whose delays are evenly spaced. Of two that mirror each other in a flat array, it has one."""
    if seen == 3:  # a Fibonacci spiral
        count = round(4 * math.pi / SPACING**2)
        heights, angles = (2 * np.arange(count) + 1) / count - 1, 2 * math.pi * evenly(count).numpy()
        radii = np.sqrt(1 - heights**2)
        return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
    steps = int(1 / SPACING)
    grid = (np.indices([2 * steps + 1] * seen).reshape(seen, -1).T - steps) * SPACING
    grid = grid[np.square(grid).sum(1) < 1]
    return grid @ axes[:seen] + np.sqrt(1 - np.square(grid).sum(1, keepdims=True)) * axes[seen]
