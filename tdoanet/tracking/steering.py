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
import torch

from tdoanet.dsp import fast_length, spectrum
from tdoanet.estimators.correlation import OVERSAMPLING
from tdoanet.geometry import some_pairs
from tdoanet.tracking.buffer import Buffer, StepWindow
from tdoanet.tracking.clicks import find_clicks
from tdoanet.tracking.kalman import Mixture
from tdoanet.tracking.measurement import Detection, MeasurementModel

MOST_PAIRS = 28  # Log odds grow with the pairs of sensors, up to as many as eight sensors have.
GATE = 3.5  # standard deviations that are searched
FIRST_CELLS, BEAM = 512, 24  # cells that tile the gate, and that are split at each later level
HEARD_HEIGHT = 3.0  # standard deviations: a sensor's correlation with the others, for it to have heard the source
NEAR_ECHO, DIRECT = 0.003, 4.5  # s before a peak in which its direct sound is looked for, and the height that it needs
TROUGH = 12  # lags either side of a peak, in which a deeper trough shows that it is inverted
PEAK = 2.0  # samples either side of another source's peak, which is no evidence for this one
SHADOW = 0.15  # of a source's log odds: what its side peaks and echoes lend to other places by chance
LEAST_ERROR = 0.05  # samples: what interpolation and unresolved echoes leave of an arrival's error
ECHO_DRIFT = 0.001  # s by which an echo's delay may change between the windows that test it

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
    factors: np.ndarray  # (sensors, axes) lags: the widest axes of the gate, for a standard deviation along each
    moves: np.ndarray  # (state, axes): the changes of the state that go with those
    slack: np.ndarray  # (sensors,) lags: the gate's other axes, which hold what the biases may have changed by
    samples: np.ndarray  # (sensors, samples)
    spectra: np.ndarray  # (sensors, frames, bins), weighted
    heights: np.ndarray  # (pairs, lags): the correlations, in standard deviations of chance


class Candidate(NamedTuple):
    """The likeliest place in a gate."""

    log_odds: float
    heights: np.ndarray  # without other sources' peaks
    lags: np.ndarray  # (sensors,)


class SteeredDetector:
    def __init__(self, model: MeasurementModel, buffer: Buffer, window: StepWindow) -> None:
        self.model, self.buffer, self.window, self.frames = model, buffer, window, window.frames
        frames, self.pairs = window.frames, float(min(math.comb(model.count, 2), MOST_PAIRS))
        self.first, self.second = some_pairs(model.count).T.contiguous().numpy()
        self.lag = model.speed / frames.sample_rate / OVERSAMPLING  # metres
        self.reach = frames.size * OVERSAMPLING // 3  # lags, past which two frames share too little
        # Reverberation and a room's noise are alike at sensors within half a wavelength, and would peak near lag 0.
        spacings = np.linalg.norm(model.sensors[self.first] - model.sensors[self.second], axis=1)
        diffuse = np.sinc(2 * np.outer(spacings, frames.hertz) / model.speed)
        self.telling = ((1 - diffuse**2) ** 4).astype(np.float32)
        # Frames are tapered, so chance correlations are largest at short lags.
        overlap = np.fft.irfft(
            np.abs(np.fft.rfft(frames.window(torch.zeros(1)).numpy() ** 2)) ** 2, OVERSAMPLING * frames.size
        )
        self.chance = np.sqrt(overlap[np.arange(-self.reach, self.reach + 1)] / overlap.mean()).astype(np.float32)

    def gated(self, time: float, state: Mixture) -> Steered:
        expected, design = self.model.linearise(state.mean)
        expected, design = expected - expected.mean(), (design - design.mean(0)) / self.lag
        variances, axes = np.linalg.eigh(design @ state.covariance @ design.T)
        spreads, searched = np.sqrt(variances.clip(1e-12)), min(self.model.dims, self.model.count - 1)
        factors, moves = axes * spreads, state.covariance @ design.T @ axes / spreads
        slack = np.sqrt(np.square(factors[:, :-searched]).sum(1) + (OVERSAMPLING / 4) ** 2)
        samples = self.steer(time, state, self.window.offsets)
        spectra, power, background = self.window.spectra(samples)
        spectra = spectra * (self.frames.with_phase / np.sqrt(power + background))
        cross = (spectra[self.first] * spectra.conj()[self.second]).sum(1)
        circular = torch.fft.irfft(torch.from_numpy(cross * self.telling), OVERSAMPLING * self.frames.size).numpy()
        # Chance is measured on the correlation itself, since a steady pitch makes the frames repeat each other.
        heights = np.hstack([circular[:, -self.reach :], circular[:, : self.reach + 1]])
        heights /= np.sqrt(np.square(circular).mean(1, keepdims=True)) * self.chance + 1e-30
        return Steered(
            time, state, expected, factors[:, -searched:], moves[:, -searched:], slack, samples, spectra, heights
        )

    def steer(self, time: float, state: Mixture, offsets: np.ndarray, left: np.ndarray | float = 0.0) -> np.ndarray:
        """The channels as they hear what reaches the array ``offsets`` samples after ``time``, ``left`` metres late."""
        dims, rate, half = self.model.dims, self.frames.sample_rate, self.window.seconds / 2
        position, velocity, biases = np.split(state.mean, [dims, 2 * dims])
        arrivals = self.model.ranges(position + np.outer([-half, 0, half], velocity)) + biases
        before, now, after = (arrivals - arrivals.mean(1, keepdims=True) + left) * (rate / self.model.speed)
        share = self.buffer.middles(offsets) / (half * rate)
        parabola = np.column_stack([now + time * rate, (after - before) / 2, (after + before) / 2 - now])
        return self.buffer.shifted(offsets, parabola @ np.stack([np.ones_like(share), share, share**2]))

    def candidate(self, gated: Steered, others: Sequence[Detection]) -> Candidate:
        """The likeliest place, without the peaks of the ``others``."""
        heights, width = gated.heights.copy(), round(PEAK * OVERSAMPLING)
        for other in others:
            lags = (other.arrivals - gated.expected) / self.lag
            peaks = lags[self.first] - lags[self.second]
            pairs = np.flatnonzero(np.abs(peaks) < self.reach - width)[:, None]
            taken = pairs, peaks[pairs].round().astype(np.int64) + self.reach + np.arange(-width, width + 1)
            heights[taken] = heights[taken].clip(max=0)
        lags, log_odds = self._search(heights, gated)
        log_odds -= SHADOW * max((other.log_odds for other in others), default=0.0)
        return Candidate(log_odds, heights, lags)

    def detect(self, gated: Steered, candidate: Candidate) -> Detection | None:
        """Each sensor's own arrival near that place, if enough of them heard the source."""
        lags, strength = self._refine(candidate.heights, candidate.lags, gated.slack)
        heard = strength > HEARD_HEIGHT
        if heard.sum() < min(self.model.count, max(3, self.model.count // 2)):
            return None
        radians = 2 * np.pi * self.frames.hertz / self.frames.sample_rate
        turns = np.outer(lags[heard] / OVERSAMPLING, radians).astype(np.float32)[:, None]
        aligned = gated.spectra[heard] * (np.cos(turns) + 1j * np.sin(turns))
        shared = np.square(np.abs(aligned.sum(0))) - np.square(np.abs(aligned)).sum(0)
        by_frame, by_bin = np.square(shared.sum(1).clip(1e-12)), shared.sum(0).clip(1e-12)
        # The Cramér-Rao bound: a peak that is z standard deviations high is placed to 1 / (z · RMS frequency).
        std = np.hypot(1 / (strength.clip(HEARD_HEIGHT) * math.sqrt(by_bin @ radians**2 / by_bin.sum())), LEAST_ERROR)
        offset = float(by_frame @ self.window.times / by_frame.sum())
        dims = self.model.dims
        moved = self.model.ranges(gated.state.mean[:dims] + np.outer([0, offset], gated.state.mean[dims : 2 * dims]))
        arrivals = np.where(heard, gated.expected + lags * self.lag + moved[1] - moved[0], np.nan)
        starts = (lags[heard] - lags[heard].min()).astype(np.int64) // OVERSAMPLING
        samples = np.stack(
            [row[start : start - starts.max() or None] for row, start in zip(gated.samples[heard], starts, strict=True)]
        )
        clicks = (
            gated.time
            + (self.window.offsets[0] - lags[heard].min() / OVERSAMPLING) / self.frames.sample_rate
            + find_clicks(samples, self.frames.sample_rate)
        )
        return Detection(gated.time + offset, arrivals, std * OVERSAMPLING * self.lag, candidate.log_odds, clicks)

    def _search(self, heights: np.ndarray, gated: Steered) -> tuple[np.ndarray, float]:
        """The likeliest lags of the sensors, and the log odds of the whole gate. Cells are in standard deviations."""
        factors, slack, dims = gated.factors, gated.slack, self.model.dims
        design, blur = factors[self.first] - factors[self.second], np.hypot(slack[self.first], slack[self.second])
        span = int(min(self.reach, GATE * (np.abs(design).sum(1) + blur).max() + 2))
        heights = heights[:, self.reach - span : self.reach + span + 1]
        ratios = _RATIOS.take(((heights - _HEIGHTS[0]) * 16 + 0.5).astype(np.int64), mode="clip")
        totals = np.zeros((len(heights), 2 * span + 2), np.float32)
        # A dead channel's pairs say nothing, for or against.
        np.cumsum((ratios - 1) * heights.any(1, keepdims=True), 1, out=totals[:, 1:])
        rows = totals.shape[1] * np.arange(len(totals), dtype=np.int32)[:, None]

        extents = np.sqrt(np.square(design).mean(0))  # lags for each standard deviation
        widths = 2 * np.minimum(GATE, self.reach / extents)
        finest, counts = 2 * float(np.sort(blur)[len(blur) // 2]), np.ones(len(widths))
        while counts.prod() < FIRST_CELLS and (widths * extents / counts).max() > finest:
            counts[(widths * extents / counts).argmax()] *= 2
        widths = widths / counts
        cells = (np.indices(counts.astype(int).tolist()).reshape(len(counts), -1) - (counts[:, None] - 1) / 2) * widths[
            :, None
        ]
        while True:
            half = np.sqrt(np.square(design * widths).sum(1) / 4 + 3 * blur**2).astype(np.float32)[:, None]
            states = gated.state.mean + (gated.moves @ cells).T
            lags = ((self.model.ranges(states[:, :dims]) + states[:, 2 * dims :] - gated.expected) / self.lag).T
            lags = (lags - lags.mean(0)).astype(np.float32)
            middles = lags[self.first] - lags[self.second] + (span + 1)
            low, high = ((middles + side).clip(0, totals.shape[1] - 1).astype(np.int32) for side in (-half, half))
            means = (totals.take(rows + high) - totals.take(rows + low)) / np.maximum(high - low, 1).astype(np.float32)
            scores = np.log1p(means).sum(0) - np.square(cells).sum(0) / 2
            if not (split := widths * extents > max(finest, (widths * extents).max() / 2)).any():
                break
            widths = widths / (1 + split)
            children = np.array(list(itertools.product(*([-0.5, 0.5] if cut else [0] for cut in split)))) * widths
            best = cells[:, np.argsort(scores)[-BEAM:]]
            cells = (best[:, None] + children.T[:, :, None]).reshape(len(cells), -1)
        mass = np.log((widths / math.sqrt(2 * math.pi)).clip(max=1)).sum()
        return lags[:, scores.argmax()].astype(float), float(np.logaddexp.reduce(scores) + mass)

    def _refine(self, heights: np.ndarray, start: np.ndarray, slack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move each sensor to the peak of its correlation with the others. Also returns the heights of those peaks."""
        count, lags, sensors = len(start), start, np.arange(len(start))
        span, trust = math.ceil(min(GATE * slack.max() + OVERSAMPLING, self.reach)), np.ones(count)
        steps = np.arange(-span, span + 1)
        for turn in range(3):
            sums = self._with_others(heights, lags, trust, steps)
            prior = ((lags - start)[:, None] + steps) ** 2 / (slack**2 + OVERSAMPLING**2)[:, None]
            best = (sums * sums.clip(0) - prior)[:, 1:-1].argmax(1) + 1
            before, top, after = (sums[sensors, best + side] for side in (-1, 0, 1))
            within = ((after - before) / (2 * np.maximum(2 * top - before - after, 1e-9))).clip(-1, 1)
            # All sensors move at once, so each goes only its share of the way.
            lags, trust = lags + (steps[best] + within) * (1 - 1 / count), top.clip(0.1)
            if turn == 1 and count > 2:  # a peak that has a higher one just before it is the echo of a nearby wall
                earlier = np.arange(
                    -min(math.ceil(NEAR_ECHO * self.frames.sample_rate * OVERSAMPLING), self.reach), -OVERSAMPLING
                )
                sums = self._with_others(heights, lags, trust, earlier)
                jumps = earlier[sums.argmax(1)] * (sums.max(1) > top.clip(DIRECT))
                lags, start = lags + jumps, np.where(jumps, lags + jumps, start)
        # Beside an inverted peak, such as an echo from the sea's surface, lie upright ones that are nearly as high.
        peaks = (lags[self.first] - lags[self.second]).round().astype(np.int64)[:, None] + self.reach
        near = np.take_along_axis(heights, (peaks + np.arange(-TROUGH, TROUGH + 1)).clip(0, 2 * self.reach), 1)
        signs = np.sign(near.max(1) + near.min(1)) * (np.abs(near).max(1) > DIRECT)
        return lags, top * (np.bincount(self.first, signs, count) + np.bincount(self.second, signs, count) >= 0)

    def _with_others(self, heights: np.ndarray, lags: np.ndarray, trust: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """``(sensors, steps)``: each one's correlation with the others, if it alone moved by consecutive ``steps``."""
        pairs, sums = heights.shape[1] * np.arange(len(heights))[:, None], np.zeros((len(lags), len(steps)))
        places = (lags[self.first] - lags[self.second] + self.reach).clip(0, 2 * self.reach)
        below, share, sensors = places.astype(np.int64)[:, None], (places % 1)[:, None], np.arange(len(lags))[:, None]
        variances = np.full(len(lags), 1e-12)
        for sign, own, other in ((1, self.first, self.second), (-1, self.second, self.first)):
            index = pairs + (below + sign * steps).clip(0, 2 * self.reach - 1)
            weights = (own == sensors) * trust[other]
            sums += weights @ (heights.take(index) * (1 - share) + heights.take(index + 1) * share)
            variances += weights @ trust[other]
        return sums / np.sqrt(variances)[:, None]

    def repeats(self, time: float, state: Mixture, detection: Detection, source: Mixture, longest: float) -> np.ndarray:
        """How far a detection repeats the sound of another ``source``, for each delay up to ``longest`` seconds.

        It is the median, over the sensors that heard it, of their correlation with the beam of the others toward that
        source, in standard deviations of chance. An echo has a peak at its own delay, whatever its polarity.
        """
        heard, offsets = np.isfinite(detection.arrivals), self.window.offsets
        dims, back = self.model.dims, round(longest * self.frames.sample_rate)
        now = state.mean[:dims] + (detection.time - time) * state.mean[dims : 2 * dims]
        left = detection.arrivals - self.model.ranges(now) - state.mean[2 * dims :]
        late = self.steer(time, state, offsets, np.nan_to_num(left - np.nanmean(left)))[heard]
        early = self.steer(time, source, np.arange(offsets[0] - back, offsets[-1] + 1))
        size = fast_length(early.shape[1] + 1)
        late, early = (
            spectrum(torch.from_numpy(samples * np.hanning(samples.shape[1]).astype(np.float32) ** 0.25), size).numpy()
            for samples in (late, early)
        )
        late, early = late / (np.abs(late) + 1e-30), early / (np.abs(early) + 1e-30)
        inside = self.frames.with_phase[np.arange(size // 2 + 1) * self.frames.size // size]
        curves = torch.fft.irfft(torch.from_numpy((early.sum(0) - early[heard]) * late.conj() * inside), size).numpy()
        curves = np.abs(curves[:, back::-1]) / (curves.std(1, keepdims=True) + 1e-30)
        curve, block = np.sort(curves, 0)[(len(curves) - 1) // 2], max(1, round(ECHO_DRIFT * self.frames.sample_rate))
        curve = curve[: len(curve) // block * block].reshape(-1, block).max(1)
        return np.maximum(curve[1:], curve[:-1])
