"""The detector for sensors that are spread out: each track steers the channels along its own predicted path.

The channels are resampled so that a source which moved as predicted would reach all of them at once. That also undoes
its Doppler shifts, which would smear every correlation peak. What remains of each pair's delay is small, and is looked
for only where the track's covariance allows: the pairs' likelihood ratios are multiplied over that gate, from coarse
cells to fine ones. A source far too faint for a search of all space is still found in so small a part of it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tdoanet.dsp import fast_length
from tdoanet.tracking.buffer import Buffer
from tdoanet.tracking.kalman import Mixture
from tdoanet.tracking.measurement import Detection, MeasurementModel
from tdoanet.tracking.spectra import Frames

OVERSAMPLING = 2  # lags a sample
BACKGROUND = 1.0  # times the power before it, at which a bin gets half of its full weight
GATE = 3.5  # standard deviations that are searched
FIRST_CELLS, BEAM = 512, 24  # cells that tile the gate, and that are split at each later level
HEARD = 3.0  # standard deviations: a sensor's correlation with the others, for it to have heard the source
PEAK = 2.0  # samples either side of another source's peak, which is no evidence for this one
SHADOW = 0.15  # of a source's log odds: what its side peaks and echoes lend to other places by chance
LEAST_ERROR = 0.05  # samples: what interpolation and unresolved echoes leave of an arrival's error
CLICK_BLOCK, CLICK_LENGTH, CLICK_GAP = (
    0.001,
    0.01,
    0.025,
)  # s: a click is over within the second, and alone within the third
CLICK_RISE = 8.0  # times the power on either side

# A pair's likelihood ratio, against its correlation in standard deviations of chance. The true peak is taken to be 0
# (the pair is deaf to this source), 1, 2 or 3.5 of those high. Past 4 only echoes can rival it, and it gains little.
_HEIGHTS = np.arange(-8, 64, 1 / 16)
_MEANS = np.array([[0], [1], [2], [3.5]])
_RATIOS = np.exp(_MEANS * _HEIGHTS.clip(max=4) - _MEANS**2 / 2).mean(0) * (_HEIGHTS.clip(4) / 4) ** 3


class Steered(NamedTuple):
    """One window, aligned for one track."""

    time: float
    state: Mixture
    expected: np.ndarray  # (sensors,) metres that were taken off the arrivals
    covariance: np.ndarray  # of what is left of them, in lags²
    samples: np.ndarray  # (sensors, samples)
    spectra: np.ndarray  # (sensors, frames, bins), weighted
    heights: np.ndarray  # (pairs, lags): the correlations, in standard deviations of chance


class SteeredDetector:
    def __init__(self, model: MeasurementModel, buffer: Buffer, frames: Frames) -> None:
        self.model, self.buffer, self.frames = model, buffer, frames
        self.first, self.second = np.triu_indices(model.count, 1)
        self.lag = model.speed / frames.rate / OVERSAMPLING  # metres
        self.reach = frames.size * OVERSAMPLING // 3  # lags, past which two frames share too little
        # Frames are tapered, so chance correlations are largest at short lags.
        overlap = np.fft.irfft(np.abs(np.fft.rfft(frames.taper**2)) ** 2, OVERSAMPLING * frames.size)
        self.chance = np.sqrt(overlap[np.arange(-self.reach, self.reach + 1)] / overlap.mean())

    def look(self, time: float, state: Mixture) -> Steered:
        expected, covariance = self.model.expect(state)
        samples = self.steer(time, state, self.frames.offsets)
        spectra, power, background = self.frames.spectra(samples)
        spectra = spectra * (self.frames.inside / np.sqrt(power + BACKGROUND * background))
        by_bin = np.ascontiguousarray(spectra.transpose(2, 0, 1))
        cross = (by_bin @ by_bin.conj().mT)[:, self.first, self.second].T
        circular = np.fft.irfft(cross, OVERSAMPLING * self.frames.size)
        # Chance is measured on the correlation itself, since a steady pitch makes the frames repeat each other.
        heights = np.hstack([circular[:, -self.reach :], circular[:, : self.reach + 1]])
        heights /= np.sqrt(np.square(circular).mean(1, keepdims=True)) * self.chance + 1e-30
        return Steered(time, state, expected, covariance / self.lag**2, samples, spectra, heights)

    def steer(self, time: float, state: Mixture, offsets: np.ndarray, left: np.ndarray | float = 0.0) -> np.ndarray:
        """The channels as they hear what reaches the array ``offsets`` samples after ``time``, ``left`` metres late."""
        dims, rate, half = self.model.dims, self.frames.rate, self.frames.window / 2
        position, velocity, biases = np.split(state.mean, [dims, 2 * dims])
        arrivals = self.model.ranges(position + np.outer([-half, 0, half], velocity)) + biases
        before, now, after = (arrivals - arrivals.mean(1, keepdims=True) + left) * (rate / self.model.speed)
        share = offsets / (half * rate)
        parabola = np.column_stack([now + time * rate, (after - before) / 2 + half * rate, (after + before) / 2 - now])
        return self.buffer.resample(parabola @ np.stack([np.ones_like(share), share, share**2]))

    def detect(self, look: Steered, others: Sequence[Detection], least: float) -> Detection | None:
        """The source's arrivals, if its log odds exceed ``least`` without the peaks of the ``others``."""
        heights = look.heights
        for other in others:
            lags = (other.arrivals - look.expected) / self.lag
            apart = np.arange(-self.reach, self.reach + 1) - (lags[self.first] - lags[self.second])[:, None]
            heights = np.where(np.abs(apart) < PEAK * OVERSAMPLING, heights.clip(max=0), heights)
        variances, axes = np.linalg.eigh(look.covariance)
        searched = min(self.model.dims, self.model.count - 1)
        # The widest axes are searched. The others hold what the sensors' biases may have changed by.
        factors = axes * np.sqrt(variances.clip(1e-12))
        slack = np.sqrt(np.square(factors[:, :-searched]).sum(1) + (OVERSAMPLING / 4) ** 2)
        lags, log_odds = self._search(heights, factors[:, -searched:], slack)
        log_odds -= SHADOW * max((other.log_odds for other in others), default=0.0)
        if log_odds < least:
            return None
        lags, strength = self._refine(heights, lags, slack)
        heard = strength > HEARD
        if heard.sum() < min(self.model.count, max(3, self.model.count // 2)):
            return None
        radians = 2 * np.pi * self.frames.hertz / self.frames.rate
        aligned = (
            look.spectra[heard]
            * np.exp(1j * np.outer(lags[heard] / OVERSAMPLING, radians)).astype(np.complex64)[:, None]
        )
        shared = np.square(np.abs(aligned.sum(0))) - np.square(np.abs(aligned)).sum(0)
        by_frame, by_bin = np.square(shared.sum(1).clip(1e-12)), shared.sum(0).clip(1e-12)
        # The Cramér-Rao bound: a peak that is z standard deviations high is placed to 1 / (z · RMS frequency).
        std = np.hypot(1 / (strength.clip(HEARD) * math.sqrt(by_bin @ radians**2 / by_bin.sum())), LEAST_ERROR)
        offset = float(by_frame @ self.frames.times / by_frame.sum())
        dims = self.model.dims
        moved = self.model.ranges(look.state.mean[:dims] + np.outer([0, offset], look.state.mean[dims : 2 * dims]))
        arrivals = np.where(heard, look.expected + lags * self.lag + moved[1] - moved[0], np.nan)
        clicks = look.time + self._clicks(look.samples[heard], lags[heard] - lags[heard].mean())
        return Detection(look.time + offset, arrivals, std * OVERSAMPLING * self.lag, log_odds, clicks)

    def _search(self, heights: np.ndarray, factors: np.ndarray, slack: np.ndarray) -> tuple[np.ndarray, float]:
        """The likeliest lags of the sensors, ``factors · y`` for a standard normal y, and the log odds of them all."""
        design, blur = factors[self.first] - factors[self.second], np.hypot(slack[self.first], slack[self.second])
        ratios = _RATIOS.take(((heights - _HEIGHTS[0]) * 16 + 0.5).astype(np.int64), mode="clip")
        totals = np.cumsum(np.pad(ratios - 1, ((0, 0), (1, 0))), 1)
        rows = totals.shape[1] * np.arange(len(totals))[:, None]

        extents = np.sqrt(np.square(design).mean(0))  # lags for each standard deviation
        widths = 2 * np.minimum(GATE, self.reach / extents)
        finest, counts = float(np.median(blur)) * 2, np.ones(len(widths))
        while counts.prod() < FIRST_CELLS and (widths * extents / counts).max() > finest:
            counts[(widths * extents / counts).argmax()] *= 2
        widths = widths / counts
        cells = (np.indices(counts.astype(int)).reshape(len(counts), -1) - (counts[:, None] - 1) / 2) * widths[:, None]
        while True:
            half = np.sqrt(np.square(design * widths).sum(1) / 4 + 3 * blur**2)[:, None]
            middles = design @ cells + (self.reach + 1)
            low, high = ((middles + side).clip(0, totals.shape[1] - 1).astype(np.int64) for side in (-half, half))
            means = (totals.take(rows + high) - totals.take(rows + low)) / np.maximum(high - low, 1)
            scores = np.log1p(means).sum(0) - np.square(cells).sum(0) / 2
            if not (split := widths * extents > max(finest, (widths * extents).max() / 2)).any():
                break
            widths = widths / (1 + split)
            children = np.array(list(itertools.product(*([-0.5, 0.5] if cut else [0] for cut in split)))) * widths
            best = cells[:, np.argsort(scores)[-BEAM:]]
            cells = (best[:, None] + children.T[:, :, None]).reshape(len(cells), -1)
        mass = np.log((widths / math.sqrt(2 * math.pi)).clip(max=1)).sum()
        return factors @ cells[:, scores.argmax()], float(np.logaddexp.reduce(scores) + mass)

    def _refine(self, heights: np.ndarray, start: np.ndarray, slack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move each sensor to the peak of its correlation with the others. Also returns the heights of those peaks."""
        count, lags, pairs = len(start), start, np.arange(len(heights))[:, None]
        span = math.ceil(min(GATE * slack.max() + OVERSAMPLING, self.reach))
        steps, trust, sensors = np.arange(-span, span + 1), np.ones(count), np.arange(count)
        for _ in range(3):
            places = (lags[self.first] - lags[self.second] + self.reach).clip(0, 2 * self.reach)
            below = (places.astype(np.int64)[:, None] + np.append(steps, span + 1)).clip(0, 2 * self.reach)
            near, share = heights[pairs, below], (places % 1)[:, None]
            curves = np.zeros((count, count, len(steps)))
            curves[self.first, self.second] = near[:, :-1] * (1 - share) + near[:, 1:] * share
            curves[self.second, self.first] = curves[self.first, self.second, ::-1]
            sums = trust @ curves / np.sqrt(trust @ trust - trust**2 + 1e-12)[:, None]
            prior = ((lags - start)[:, None] + steps) ** 2 / (slack**2 + OVERSAMPLING**2)[:, None]
            best = (sums * sums.clip(0) - prior)[:, 1:-1].argmax(1) + 1
            before, top, after = (sums[sensors, best + side] for side in (-1, 0, 1))
            within = ((after - before) / (2 * np.maximum(2 * top - before - after, 1e-9))).clip(-1, 1)
            # All sensors move at once, so each goes only its share of the way.
            lags, trust = lags + (steps[best] + within) * (1 - 1 / count), top.clip(0.1)
        return lags, top

    def _clicks(self, samples: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """The seconds from the middle of the window at which most sensors hear a click."""
        rate = self.frames.rate
        block = max(1, round(CLICK_BLOCK * rate))
        starts = (lags - lags.min()).astype(np.int64) // OVERSAMPLING
        blocks = (samples.shape[1] - 1 - starts.max()) // block
        aligned = np.stack(
            [np.diff(row[start : start + blocks * block + 1]) for row, start in zip(samples, starts, strict=True)]
        )
        power = np.square(aligned).reshape(len(aligned), blocks, block).sum(2) + 1e-30
        power = power[:, 1:] + power[:, :-1]
        level = np.median(power / np.median(power, 1, keepdims=True), 0)
        length, gap = round(CLICK_LENGTH * rate / block), round(CLICK_GAP * rate / block)
        found = []
        for peak in np.flatnonzero(level > CLICK_RISE):
            around = np.concatenate(
                [level[max(peak - gap, 0) : max(peak - length, 0)], level[peak + length : peak + gap]]
            )
            if peak == max(peak - length, 0) + level[max(peak - length, 0) : peak + length].argmax() and level[
                peak
            ] > CLICK_RISE * around.max(initial=0):
                found.append(peak * block + np.abs(aligned[:, peak * block : (peak + 2) * block]).sum(0).argmax())
        return (np.array(found) + self.frames.offsets[0] + lags.min() / OVERSAMPLING) / rate

    def repeats(self, time: float, state: Mixture, detection: Detection, source: Mixture, longest: float) -> np.ndarray:
        """How far a detection repeats the sound of another ``source``, for each delay up to ``longest`` seconds.

        It is the median, over the sensors that heard it, of their correlation with the beam of the others toward that
        source, in standard deviations of chance. An echo has a peak at its own delay, whatever its polarity.
        """
        heard, offsets = np.isfinite(detection.arrivals), self.frames.offsets
        dims, back = self.model.dims, round(longest * self.frames.rate)
        now = state.mean[:dims] + (detection.time - time) * state.mean[dims : 2 * dims]
        left = detection.arrivals - self.model.ranges(now) - state.mean[2 * dims :]
        late = self.steer(time, state, offsets, np.nan_to_num(left - np.nanmean(left)))[heard]
        early = self.steer(time, source, np.arange(offsets[0] - back, offsets[-1] + 1))
        size = fast_length(early.shape[1] + 1)
        late, early = (
            np.fft.rfft(samples * np.hanning(samples.shape[1]).astype(np.float32) ** 0.25, size)
            for samples in (late, early)
        )
        late, early = late / (np.abs(late) + 1e-30), early / (np.abs(early) + 1e-30)
        inside = self.frames.inside[np.arange(size // 2 + 1) * self.frames.size // size]
        curves = np.fft.irfft((early.sum(0) - early[heard]) * late.conj() * inside, size)
        curves = np.abs(curves[:, back::-1]) / (curves.std(1, keepdims=True) + 1e-30)
        return np.sort(curves, 0)[(len(curves) - 1) // 2]
