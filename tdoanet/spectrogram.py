"""Frames, noise floors and onsets, for every part of the package that listens.

With ``P`` the power of a cell, one frame of one band, over that band's noise floor, its onset strength is

    max(0, log P - log(the band's recent P × what noise of that power reaches by chance)).

The logarithm makes it blind to gain and colour. A sound's direct path arrives first, so a cell that rises holds little
of its echoes (the precedence effect): an onset is alike from one sensor to the next, where reverberation is not.
Arrays are ``(..., frames, bins or bands)``.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.inputs import Band

Values = TypeVar("Values", np.ndarray, Tensor)

ONSET_FRAME = 0.01  # s: shorter than a fast song's notes and a building's echoes, and long enough to resolve 100 Hz
# All such times suit audible sound, whose highest frequency lies between these hertz. Lower sounds are slower in
# proportion, from twice at the first. Only ultrasound is recorded above them, and its calls are so many times quicker.
AUDIBLE_TOPS, ULTRASOUND = (4e3, 60e3), 16.0
MEMORIES = (0.06, 0.3)  # s of recent past: a note's own reverberation, and the echoes of what came before it
PAST_FRAMES = 3  # The mean power of this many frames is the background of a single bin in the next.
FLOOR_QUANTILE = 0.2  # of a band's stretches of 60 ms: sounds may fill the rest
ONSET_DEVIATES = 2.6  # Gaussian noise gives one cell in 200 an onset at this many standard deviations.
DYNAMIC_RANGE = 1e-8  # of a channel's greatest power; less is rounding, and the window's leakage
SLOW_ONSET = 1.0  # nats: the most that a slow rise counts for, so that sharp ones decide the timing


class Cells(NamedTuple):
    """Nats, and 0 where the recorder was not running."""

    level: Tensor  # over the noise floor
    rise: Tensor  # over the recent past; negative where a sound dies away
    onset: Tensor


@dataclass(frozen=True)
class Spectrogram:
    """How signals are cut into frames of ``size`` samples, of which ``overlap`` cover each sample.

    The bins inside ``band`` are pooled into at most ``bands``. Those are equally wide in the square root of frequency,
    as low sounds are narrow and high ones sweep.
    """

    sample_rate: float
    size: int
    band: Band = None
    is_complex: bool = False
    overlap: int = 2
    bands: int = 64
    tempo: float = 1.0  # by which the seconds that are given to `frames` are multiplied

    @classmethod
    def for_onsets(cls, sample_rate: float, band: Band = None, is_complex: bool = False) -> "Spectrogram":
        """With frames of `ONSET_FRAME`, at the tempo of the band."""
        tempo = 1.0 if is_complex else tempo_of(sample_rate, band)
        return replace(cls.lasting(ONSET_FRAME * tempo, sample_rate, band, is_complex), tempo=tempo)

    @classmethod
    def lasting(
        cls, seconds: float, sample_rate: float, band: Band = None, is_complex: bool = False, **cells: int
    ) -> "Spectrogram":
        """With frames of about so many seconds: a power of two in samples."""
        return cls(sample_rate, 2 ** max(3, round(math.log2(seconds * sample_rate))), band, is_complex, **cells)

    @property
    def hop(self) -> int:
        return self.size // self.overlap

    @property
    def rate(self) -> float:
        """Frames a second."""
        return self.sample_rate / self.hop

    def frames(self, seconds: float) -> int:
        return max(1, round(seconds * self.tempo * self.rate))

    @cached_property
    def hertz(self) -> np.ndarray:
        """The frequency of each bin of a frame."""
        return (np.fft.fftfreq if self.is_complex else np.fft.rfftfreq)(self.size, 1 / self.sample_rate)

    @cached_property
    def inside(self) -> np.ndarray:
        """Which bins lie inside ``band``, or nearest to it. A constant offset is no sound."""
        low, high = self.band or (-math.inf, math.inf)
        distance = (low - self.hertz).clip(0) + (self.hertz - high).clip(0)
        distance[0] = math.inf
        return distance == distance.min()

    @cached_property
    def with_phase(self) -> np.ndarray:
        """Those of them whose phase tells a delay: an offset also leaks into the first, and the highest has none."""
        return self.inside & (abs(self.hertz) > self.hertz[1]) & (abs(self.hertz) < abs(self.hertz).max())

    @cached_property
    def members(self) -> np.ndarray:
        """``(bins, bands)``: 1 for the bins of each band."""
        bins = np.flatnonzero(self.inside)
        scale = self.hertz[bins] if self.is_complex else np.sqrt(self.hertz[bins])
        places = (self.bands * (scale - scale.min()) / (np.ptp(scale) + 1e-9)).astype(int).clip(max=self.bands - 1)
        bands = np.unique(places, return_inverse=True)[1]
        members = np.zeros((len(self.hertz), bands.max() + 1), np.float32)
        members[bins, bands] = 1
        return members

    def edges(self, first: int, last: int) -> tuple[float, float]:
        """The hertz between which these bands, and those between them, lie."""
        inside, half = self.hertz[self.members[:, first : last + 1].any(1)], self.hertz[1] / 2
        low, high = self.band or (-self.sample_rate / 2, self.sample_rate / 2)
        low, high = max(low, float(inside.min() - half)), min(high, float(inside.max() + half))
        return (low, high) if low < high or self.band is None else self.band

    def within(self, band: np.ndarray) -> np.ndarray:
        """Which bands reach between two frequencies, of which either may be NaN for no limit."""
        return self.members[~(self.hertz < band[0] - self.hertz[1]) & ~(self.hertz > band[1] + self.hertz[1])].any(0)

    def window(self, like: Tensor) -> Tensor:
        return torch.hann_window(self.size, dtype=like.dtype.to_real(), device=like.device)

    def spectra(self, signals: Tensor, window: Tensor | None = None) -> Tensor:
        """Of all of ``(..., samples)``. Frame ``k`` is centred on sample ``k * hop``. The default window is Hann."""
        return short_time_spectra(self._padded(signals), self.window(signals) if window is None else window, self.hop)

    def signals(self, spectra: Tensor, samples: int, window: Tensor | None = None) -> Tensor:
        """The inverse of `spectra`."""
        window, flat = self.window(spectra) if window is None else window, spectra.reshape(-1, *spectra.shape[-2:]).mT
        signals = torch.istft(flat, self.size, self.hop, window=window, length=samples, return_complex=self.is_complex)
        return signals.view(*spectra.shape[:-2], samples)

    def over_background(self, signals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The spectra of whole frames from frame `PAST_FRAMES` on, each bin's power, and that of the frames before."""
        peak = signals.detach().abs().amax(-1, keepdim=True).clamp(min=1e-30)
        spectra = short_time_spectra(signals / peak, self.window(signals), self.hop)
        power = dsp.power(spectra.detach()) + 1e-12
        background = window_sums(power[..., :-1, :], PAST_FRAMES) / PAST_FRAMES
        return spectra[..., PAST_FRAMES:, :], power[..., PAST_FRAMES:, :], background

    def powers(self, signals: Tensor) -> Tensor:
        """Of finite ``(..., samples)``, in each band. A frame in which the recorder was not running throughout is 0."""
        signals = signals.to(torch.promote_types(signals.dtype, torch.float32))
        peak = signals.detach().real.abs().amax(-1, keepdim=True)
        padded, window = self._padded(signals).div_(peak.clamp(min=1e-30)), self.window(signals)
        members, step = torch.from_numpy(self.members).to(window), dsp.at_once(2 * self.size, signals) * self.hop
        starts = range(0, padded.shape[-1] - self.size + 1, step)
        parts = (padded[..., start : start + step + self.size - self.hop] for start in starts)
        powers = torch.cat([dsp.power(short_time_spectra(part, window, self.hop)) @ members for part in parts], -2)
        blocks = padded.detach().real.unflatten(-1, (-1, self.hop))
        stopped = (blocks.amax(-1) == blocks.amin(-1)).to(powers.dtype)
        # The frame in which a recorder starts would look like a quiet moment before an onset.
        return powers * (window_sums(functional.pad(stopped, (1, 1)), self.overlap + 2, -1) == 0).unsqueeze(-1)

    def cells(self, signals: Tensor, swells: bool = True) -> Cells:
        """Slow ``swells`` count as onsets too. They show that a sound began, but not just when."""
        powers, gap = self.powers(signals), self.overlap  # the past ends before the present frame begins
        count, recorded = powers.shape[-2], powers.detach().amax(-1, keepdim=True) > 0
        short, long = (2 ** round(math.log2(self.frames(seconds))) for seconds in MEMORIES)
        short = max(1, min(short, count // 4))
        long = short * max(long // short, 1)
        powers = powers / noise_floor(powers.detach(), recorded, short)

        # Where nothing was recorded, the past is taken to be like the first moments that were.
        opening = ((recorded & (recorded.cumsum(-2) <= short)).to(powers.dtype) / short).mT @ powers
        before = opening.expand(*powers.shape[:-2], long + short + gap - 1, -1)
        after = opening.new_ones(()).expand(*powers.shape[:-2], short, powers.shape[-1])
        padded = torch.cat([before, powers.where(recorded, opening), after], -2)
        means = window_sums(padded, short) / short
        longer = (window_sums(means, long // short, step=short) * (short / long)).clamp(min=1).log()
        means = means.clamp(min=1).log()
        recent, coming = (means.narrow(-2, long + step, count) for step in (0, short))
        echoes, earlier = (longer.narrow(-2, step, count) for step in (short, 0))
        level = (window_sums(functional.pad(powers, (0, 0, 0, 1)), 2) / 2).clamp(min=1).log()  # steadies a weak onset
        by_chance = self._by_chance(2).to(level)
        onset = (level - torch.maximum(recent + by_chance, echoes)).clamp(min=0)
        if swells:
            slow = torch.minimum(level - by_chance, coming - earlier - self._by_chance(short).to(level))
            onset = onset.maximum(slow.clamp(max=SLOW_ONSET) * (coming > recent))
        return Cells(level * recorded, (level - recent) * recorded, onset * recorded)

    def _padded(self, signals: Tensor) -> Tensor:
        return functional.pad(signals, (self.size // 2, self.size // 2 + -signals.shape[-1] % self.hop))

    def _by_chance(self, frames: int) -> Tensor:
        """Nats by which noise exceeds its mean over some frames: Wilson and Hilferty's quantile of the gamma law."""
        independent = (self.members.sum(0) + 1) * max(frames / self.overlap, 1)  # among Hann-windowed bins
        spread = 1 / (3 * np.sqrt(independent))
        return torch.from_numpy(3 * np.log1p(ONSET_DEVIATES * spread - spread**2))


def tempo_of(sample_rate: float, band: Band = None) -> float:
    """How many times longer than a bird's or a talker's the sounds in this band are taken to last.

    >>> tempo_of(48_000), tempo_of(48_000, (200, 2000)), tempo_of(250_000), tempo_of(20)
    (1.0, 4.0, 0.0625, 800.0)
    """
    low, top = band[0] if band else 0.0, min(band[1] if band else math.inf, sample_rate / 2)
    is_ultrasound = top > AUDIBLE_TOPS[1] or low > AUDIBLE_TOPS[1] / 4
    return 1 / ULTRASOUND if is_ultrasound else 1.0 if top >= AUDIBLE_TOPS[0] else 2 * AUDIBLE_TOPS[0] / top


def short_time_spectra(signals: Tensor, window: Tensor, hop: int) -> Tensor:
    """``(..., frames, bins)`` of the whole frames of ``(..., samples)``."""
    return dsp.spectrum(signals.unfold(-1, len(window), hop) * window, len(window))


def noise_floor(powers: Tensor, recorded: Tensor, frames: int) -> Tensor:
    """``(..., 1, bands)``, from the means of blocks of so many ``frames`` that were ``recorded`` throughout."""
    blocks, whole = powers.unfold(-2, frames, frames).mean(-1), recorded.unfold(-2, frames, frames).all(-1)
    floor = blocks.where(whole, math.nan).nanquantile(FLOOR_QUANTILE, -2, keepdim=True, interpolation="lower")
    return floor.nan_to_num() + DYNAMIC_RANGE * blocks.amax((-2, -1), keepdim=True) + 1e-30


def window_sums(values: Values, width: int, axis: int = -2, step: int = 1) -> Values:
    """The sums of each ``width`` values, ``step`` apart, that lie within an axis.

    They are put together from sums of 2, 4, 8 and more. A running sum in single precision would lose the noise after a
    loud sound.
    """
    values = values.swapaxes(0, axis)
    count, parts, summed = len(values) - (width - 1) * step, [], 1
    while summed <= width:
        if summed > 1:
            values = values[summed // 2 * step :] + values[: -(summed // 2) * step]
        if width & summed:
            parts.append(values[width % summed * step :][:count])
        summed *= 2
    return sum(parts[1:], parts[0]).swapaxes(0, axis)
