"""One block of one source's sound: the channels are lined up on it, and the rows say who else sounds there."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.analysis.separation import OVERLAP, SILENCE, Voice, filtered, mask_by_levels, mask_by_phases
from tdoanet.localize.conditioning import Audio
from tdoanet.model import Deployment
from tdoanet.spectrogram import Spectrogram

# The seconds here suit audible sound, and are multiplied by its tempo.
MARGIN = 0.25  # s by which a source may sound outside its rows, and that a pause within one sound may last
MOST_VOICES = 5  # in a block; the rest are background


class Scale(NamedTuple):
    """Seconds of a frame, of a block, and of what is read on each side of that; and the most sensors."""

    frame: float
    block: float
    context: float
    sensors: int


# A frame must hold a room's early echoes, and a block each talker alone. Among far recorders it must part the notes.
SMALL_ARRAY, FAR_RECORDERS = Scale(0.128, 20.0, 3.0, 12), Scale(0.02, 6.0, 1.0, 6)


@dataclass(frozen=True)
class Heard:
    """Answered rows, in order of their starts.

    Attributes:
        span: ``(rows, 2)`` seconds at the nearest sensor.
        point: ``(rows, dims)`` metres; very far away for a bare direction, which ``is_placed`` is false for.
        band: ``(rows, 2)`` hertz, or NaN.
        source: the same number for rows of one source.
        still: the point of each source that keeps to one.
    """

    span: np.ndarray
    point: np.ndarray
    is_placed: np.ndarray
    band: np.ndarray
    source: np.ndarray
    still: dict[int, np.ndarray]

    def during(self, start: float, end: float) -> np.ndarray:
        """The rows that overlap these seconds."""
        rows = np.arange(self._latest_end.searchsorted(start), self._starts.searchsorted(end))
        return rows[self.span[rows, 1] > start]

    def rivals(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The rows and the point of each source that has the most of these rows."""
        sources, counts = np.unique(self.source[rows], return_counts=True)
        commonest = sources[np.argsort(-counts, kind="stable")][: MOST_VOICES - 1].tolist()
        each = {source: rows[self.source[rows] == source] for source in commonest}
        return [(own, self.still.get(source, self.point[own[len(own) // 2]])) for source, own in each.items()]

    def path(self, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """``(times, dims)``, through the points of these rows."""
        order = (middles := self.span[rows].mean(1)).argsort()
        return np.stack([np.interp(times, middles[order], axis) for axis in self.point[rows[order]].T], 1)

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.span[:, 0].copy()

    @cached_property
    def _latest_end(self) -> np.ndarray:
        return np.maximum.accumulate(self.span[:, 1])


class Aim(NamedTuple):
    """A source, some of its rows, and the samples that are wanted of it. If it moves, ``point`` is on its way."""

    source: int
    rows: np.ndarray
    point: np.ndarray
    is_still: bool
    first: int
    stop: int
    context: int
    scale: Scale
    tempo: float


class Block(NamedTuple):
    aim: Aim
    sound: np.ndarray  # from the aim's first sample to the end of its context
    sensors: np.ndarray
    reference: int  # the place among them of the one as which it is heard
    times: np.ndarray  # of the frames, in seconds
    energies: np.ndarray  # (2, sensors, frames): the source's, and all that was recorded
    ranges: np.ndarray  # (sensors, frames) metres
    is_placed: bool
    hertz: float  # the middle of its power
    speed: float


def separate(
    audio: Audio, deployment: Deployment, sensors: np.ndarray, heard: Heard, aim: Aim, device: torch.device
) -> Block:
    """``deployment`` is as it is at the time, on the CPU. The sound is timed as at the first of ``sensors``."""
    rate, first, samples = audio.sample_rate, aim.first - aim.context, aim.stop - aim.first + 2 * aim.context
    spectrogram = Spectrogram.lasting(aim.scale.frame * aim.tempo, rate, overlap=OVERLAP)
    times = (first + np.arange(-(-samples // spectrogram.hop) + 1) * spectrogram.hop) / rate
    around = heard.during(first / rate, (first + samples) / rate)
    own = np.union1d(aim.rows, around[heard.source[around] == aim.source])
    path = aim.point[None] if aim.is_still else heard.path(own, times)

    # Whole samples line the channels up on the point, and phases do the rest.
    deployment = deployment.take(sensors.tolist())
    leads = (_delays(deployment, aim.point[None]) * rate).round()
    signals, rest = _read(audio, sensors, first + leads[:, 0].long().numpy(), samples), _delays(deployment, path)
    is_on = signals[:, aim.context : -aim.context + 1 or None].diff().any(1)
    on = np.flatnonzero(is_on | ~is_on.any())
    deployment, peak = deployment.take(on.tolist()), float(signals.abs().max()) or 1.0
    spectra = spectrogram.spectra(signals[on].to(device) / peak).permute(2, 0, 1).contiguous()
    hertz = torch.from_numpy(spectrogram.hertz).to(spectra.real)
    spectra *= _turn(hertz[:, None, None] * (rest - leads / rate)[on].to(hertz))

    def during(spans: np.ndarray, margin: float = 1 / spectrogram.rate) -> Tensor:
        return torch.from_numpy(is_during(times, spans, margin)).to(hertz)

    def steering(point: np.ndarray) -> Tensor:
        late = _delays(deployment, np.stack([aim.point, point])).diff()[:, 0]
        nearness = functional.normalize(1 / deployment.travel_times(torch.from_numpy(point)).clamp(min=1e-9), dim=0)
        return _turn(-hertz[:, None] * late.to(hertz)) * (nearness * len(on) ** 0.5).to(hertz)

    wanted = during(np.array([[aim.first, aim.stop]]) / rate)
    if aim.scale == SMALL_ARRAY:
        sources = [(own, aim.point), *heard.rivals(np.setdiff1d(around, own))]
        voices = [Voice(steering(point), during(heard.span[rows], MARGIN * aim.tempo)) for rows, point in sources]
        apart = (deployment.sensors - deployment.sensors[:, None]).norm(dim=-1) / deployment.speed
        mask = mask_by_phases(spectra, voices, torch.sinc(2 * hertz[:, None, None] * apart.to(hertz)))
    else:
        low, high = np.nan_to_num(heard.band[own, 0]).min(), np.nan_to_num(heard.band[own, 1], nan=rate).max()
        outside = (low / (hertz + SILENCE)).maximum(hertz / high).clamp(min=1).log()
        voice = Voice(steering(aim.point), during(heard.span[own]))
        wanted = wanted * voice.active if (wanted * voice.active).any() else wanted
        mask = mask_by_levels(spectra, voice, wanted, outside)
    separated, at_each = filtered(spectra, mask, wanted)

    parseval = 2 * peak**2 / OVERLAP / float(spectrogram.window(hertz).square().sum())
    spectrum = dsp.power(separated) @ wanted
    return Block(
        aim=aim,
        sound=(peak * spectrogram.signals(separated.T, samples)[aim.context :]).cpu().numpy(),
        sensors=sensors[on],
        reference=mask.reference,
        times=times,
        energies=parseval * torch.stack([at_each, dsp.power(spectra).sum(0)]).double().cpu().numpy(),
        ranges=(deployment.travel_times(torch.from_numpy(path)) * deployment.speed).T.expand(-1, len(times)).numpy(),
        is_placed=bool(heard.is_placed[aim.rows].all()),
        hertz=float(spectrum @ hertz / (spectrum.sum() + SILENCE)),
        speed=float(deployment.speed),
    )


def is_during(times: np.ndarray, spans: np.ndarray, margin: float) -> np.ndarray:
    """Which ``times`` are within a margin of any of ``spans``."""
    starts, ends = np.sort(spans, axis=0).T
    return starts.searchsorted(times + margin, "right") > ends.searchsorted(times - margin)


def _read(audio: Audio, sensors: np.ndarray, firsts: np.ndarray, samples: int) -> Tensor:
    """``(sensors, samples)``, each from its own first. The channels of one file are read together."""
    signals, files = torch.zeros(len(sensors), samples), np.array(audio.recorders)[sensors]
    for group in (np.flatnonzero(files == file) for file in np.unique(files)):
        low = int(firsts[group].min())
        whole = audio.samples(low, int(firsts[group].max()) + samples, sensors[group].tolist())
        for row, channel in zip(group, whole, strict=True):
            signals[row] = channel[firsts[row] - low :][:samples]
    return signals.nan_to_num(0, 0, 0)


def _delays(deployment: Deployment, points: np.ndarray) -> Tensor:
    """``(sensors, points)`` seconds after the first sensor."""
    arrivals = deployment.arrivals(torch.from_numpy(points)).T
    return arrivals - arrivals[0]


def _turn(cycles: Tensor) -> Tensor:
    return torch.polar(torch.ones_like(cycles), 2 * math.pi * cycles)
