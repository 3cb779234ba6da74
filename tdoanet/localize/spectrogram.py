"""Spectrograms over the noise floor, and the onsets in them.

With ``P`` the power of a cell, one frame of one band, over that band's noise floor, its onset strength is

    max(0, log P - log(the band's recent P × what noise of that power reaches by chance)).

A note keeps its onset from one sensor to the next, while its reverberation, which is weaker than the recent past, has
none. Arrays here are NumPy's, ``(..., frames, bands)``: the work on them is many small steps.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.inputs import Band

FRAME = 0.01  # s, to the nearest power of two in samples: shorter than a fast song's notes, and resolves 100 Hz
BANDS = 64  # at most; equally wide in the square root of frequency, as low sounds are narrow and high ones sweep
MEMORIES = (0.06, 0.3)  # s of recent past: a note's own reverberation, and the echoes of what came before it
FLOOR_QUANTILE = 0.2  # of a band's stretches of 60 ms: sounds may fill the rest
CHANCE = 2.6  # standard normal deviates: Gaussian noise gives one cell in 200 an onset
DYNAMIC_RANGE = 1e-8  # of a channel's greatest power; less is rounding, and the window's leakage
SLOW = 1.0  # nats: the most that a slow rise counts for, so that sharp ones decide the timing
CACHE_FRAMES = 512  # transformed at a time


@dataclass(frozen=True)
class Analysis:
    """How signals are cut into cells. Frame ``k`` is centred on sample ``k * hop``."""

    sample_rate: float
    band: Band
    is_complex: bool

    @cached_property
    def hop(self) -> int:
        return 2 ** max(2, round(math.log2(FRAME * self.sample_rate)) - 1)

    @property
    def rate(self) -> float:
        """Frames a second."""
        return self.sample_rate / self.hop

    def frames(self, seconds: float) -> int:
        return max(1, round(seconds * self.rate))

    @cached_property
    def hertz(self) -> np.ndarray:
        """The frequency of each bin of a frame."""
        return (np.fft.fftfreq if self.is_complex else np.fft.rfftfreq)(2 * self.hop, 1 / self.sample_rate)

    @cached_property
    def members(self) -> np.ndarray:
        """``(bins, bands)``: 1 for the bins of each band. They lie inside ``band``, or nearest to it."""
        low, high = self.band or (-math.inf, math.inf)
        distance = (low - self.hertz).clip(0) + (self.hertz - high).clip(0)
        distance[0] = math.inf  # a constant offset is no sound
        bins = np.flatnonzero(distance == distance.min())
        bins = bins[self.hertz[bins].argsort()]
        scale = self.hertz[bins] if self.is_complex else np.sqrt(self.hertz[bins])
        bands = np.unique(
            (BANDS * (scale - scale[0]) / (np.ptp(scale) * 1.001 + 1e-9)).astype(int), return_inverse=True
        )[1]
        members = np.zeros((len(self.hertz), bands.max() + 1), np.float32)
        members[bins, bands] = 1
        return members

    def edges(self, first: int, last: int) -> tuple[float, float]:
        """The hertz between which these bands, and those between them, lie."""
        inside, half = self.hertz[self.members[:, first : last + 1].any(1)], self.rate / 4
        low, high = self.band or (-self.sample_rate / 2, self.sample_rate / 2)
        low, high = max(low, float(inside.min()) - half), min(high, float(inside.max()) + half)
        return (low, high) if low < high or self.band is None else self.band

    def within(self, band: np.ndarray) -> np.ndarray:
        """Which bands reach between two frequencies, of which either may be NaN for no limit."""
        return self.members[~(self.hertz < band[0] - self.rate / 2) & ~(self.hertz > band[1] + self.rate / 2)].any(0)

    def powers(self, channel: Tensor) -> Tensor:
        """``(frames, bands)`` of one channel. A frame in which the recorder was not running throughout is 0."""
        hop, real = self.hop, channel.real.dtype
        blocks = functional.pad(channel, (hop, hop + -len(channel) % hop))
        window = torch.hann_window(2 * hop, dtype=real, device=channel.device)
        members = torch.from_numpy(self.members).to(window)
        frames = blocks.unfold(0, 2 * hop, hop)
        parts = [dsp.power(dsp.spectrum(part * window, 2 * hop)) @ members for part in frames.split(CACHE_FRAMES)]
        blocks = blocks.real.view(-1, hop)
        stopped = (blocks.amax(1) == blocks.amin(1)).to(real)
        # The frame in which a recorder starts would look like a quiet moment before an onset.
        stopped = functional.max_pool1d(stopped[None], 4, 1, 1)[0]
        return torch.cat(parts).mul_(1 - stopped[:, None])

    def cells(self, channel: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """One channel's levels and onset strengths, each ``(frames, bands)`` in nats."""
        channel = channel.to(torch.promote_types(channel.dtype, torch.float32))
        peak = float(torch.stack(torch.aminmax(channel.real)).abs().max())
        if not math.isfinite(peak):
            return self.cells(channel.nan_to_num(0, 0, 0))
        powers = self.powers(channel if 1e-6 < peak < 1e6 or not peak else channel / peak).float().cpu()
        recorded = powers.amax(1) > 0
        short, long = (2 ** round(math.log2(self.frames(seconds))) for seconds in MEMORIES)
        running = powers if recorded.all() else powers[recorded]
        if len(running) < short:
            return np.zeros(powers.shape, np.float32), np.zeros(powers.shape, np.float32)
        blocks = running[: len(running) // short * short].unflatten(0, (-1, short)).mean(1).numpy()
        rank = int(FLOOR_QUANTILE * len(blocks))
        floor = np.partition(blocks, rank, axis=0)[rank] + DYNAMIC_RANGE * blocks.max()
        running = running.numpy() / floor

        # Before the recording starts, the past is taken to be like its first moments.
        count, opening = len(running), np.broadcast_to(running[:short].mean(0), (long, len(floor)))
        padded = np.concatenate([opening, running, np.ones((short, len(floor)), np.float32)])
        means = _trailing_means(padded, short)
        longer = np.log(np.maximum(_trailing_means(means, long, short), 1))
        means = np.log(np.maximum(means, 1))
        recent, coming = (means[long - 2 + step :][:count] for step in (0, short))
        echoes, earlier = (longer[long - 2 - step :][:count] for step in (0, short))
        level = np.log(np.maximum(running + padded[long + 1 :][:count], 2) / 2)  # two frames steady a weak onset
        sharp = level - np.maximum(recent + self._chance(2), echoes)
        slow = np.minimum(level - self._chance(2), coming - earlier - self._chance(short))
        onset = np.maximum(sharp, slow.clip(0, SLOW) * (coming > recent))
        if len(level) == len(powers):
            return level, onset
        whole = np.zeros((2, *powers.shape), np.float32)
        whole[0, recorded.numpy()], whole[1, recorded.numpy()] = level, onset
        return whole[0], whole[1]

    def _chance(self, frames: int) -> np.ndarray:
        """Nats by which noise exceeds its mean over some frames: Wilson and Hilferty's quantile of the gamma law."""
        shape = (self.members.sum(0) + 0.9) * frames / 2  # the independent values among Hann-windowed bins
        return (3 * np.log(1 - 1 / (9 * shape) + CHANCE / np.sqrt(9 * shape))).astype(np.float32)


def _trailing_means(values: np.ndarray, frames: int, done: int = 1) -> np.ndarray:
    """The means over the last ``frames``, from those over the last ``done``. Both are powers of two.

    A running sum in single precision would lose the noise after a loud sound.
    """
    values, scale = values.copy(), np.float32(done / frames)
    while done < frames:
        values[done:] += values[:-done]
        values[:done] *= 2
        done *= 2
    return values * scale


def spectrum_of(levels: np.ndarray) -> np.ndarray:
    """Each band's share of the amplitude above the noise in ``(frames, bands)``, leaving out the cells at the noise."""
    amplitudes = (np.exp(levels / 2) - math.e).clip(0).sum(0)
    return amplitudes / (amplitudes.sum() or 1)


def spread(values: np.ndarray, before: int, after: int, axis: int = -2) -> np.ndarray:
    """Each value also reaches ``before`` and ``after`` steps along an axis, and the greatest wins."""
    values = np.moveaxis(values.copy(), axis, 0)
    for view, reach in ((values, after), (values[::-1], before)):
        done = 0
        while done < min(reach, len(view) - 1):
            step = min(done + 1, reach - done)
            np.maximum(view[step:], view[:-step], out=view[step:])
            done += step
    return np.moveaxis(values, 0, axis)


def moving_sum(values: np.ndarray, reach: int, axis: int = -2) -> np.ndarray:
    """The sum over ``reach`` steps on each side, put together from sums over 2, 4, 8 and more steps."""
    values = values.swapaxes(0, axis)
    count = len(values)
    reach = min(reach, count)
    sums = np.zeros_like(values, shape=(count + 2 * reach, *values.shape[1:]))
    sums[reach : reach + count] = values
    total, start, width = sums[:count].copy(order="K"), 1, 1
    while width <= reach:
        sums = sums[width:] + sums[:-width]
        if reach & width:
            total += sums[start : start + count]
            start += 2 * width
        width *= 2
    return total.swapaxes(0, axis)


def runs(active: np.ndarray, gap: int) -> list[tuple[int, int]]:
    """The first index and the stop of each run of ``active``, across steps of up to ``gap``."""
    steps = np.flatnonzero(active)
    parts = np.split(steps, np.flatnonzero(np.diff(steps) > gap) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]
