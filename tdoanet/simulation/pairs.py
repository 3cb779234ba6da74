"""Labelled recordings for training: sources played through random paths into imperfect sensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.dsp import real_inverse_fft
from tdoanet.geometry import all_pairs
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.rooms import TAPS, random_paths, woodland_paths
from tdoanet.simulation.sources import NEPERS, RATE, pulse_train, unit_power

MAX_OFFSET = 1024  # samples by which a direct sound may be held back: beyond the longest path in a room


class Scenes(NamedTuple):
    """``signals`` is ``(scenes, sensors, samples)``; the labels are ``(scenes, pairs)``, over all pairs.

    ``delays`` and their ``limits`` are in samples, with NaN for a pair that shares no source. ``polarities`` are 1 or
    -1, or 0 where unknown. ``bands`` is ``(scenes, 2)``: the frequencies to use, in cycles a sample.
    """

    signals: Tensor
    delays: Tensor
    limits: Tensor
    polarities: Tensor
    bands: Tensor


def random_scenes(
    draws: Draws,
    clips: Tensor,
    scenes: int,
    sensors: int,
    samples: int,
    layout: str,
    strangers: bool,
    max_lag: float = math.inf,
) -> Scenes:
    """Play ``(clips, length)`` sounds to arrays laid out as "compact", "scattered", "woodland", "offset" or "unknown".

    In the last two, each sensor is late by an amount of its own, as in arrays far wider than a room; "unknown" also
    sets no lag limit. With ``strangers``, a few sensors hear something else altogether. An array whose delays could
    pass ``max_lag`` keeps its echoes, but has its delays scaled down.
    """
    outdoors = layout == "woodland"
    size = samples + TAPS + (4 if outdoors else 2) * MAX_OFFSET
    if outdoors:
        paths = woodland_paths(draws, scenes, sensors, size)
    else:
        aperture = None if layout == "scattered" else draws.log_uniform(0.08, 1.6 if layout == "compact" else 5, scenes)
        paths = random_paths(draws, scenes, sensors, size, aperture)
    first, second = all_pairs(sensors, draws.device).T
    arrivals = paths.arrivals - paths.arrivals.amin(-1, keepdim=True)
    limits = (paths.sensors[:, first] - paths.sensors[:, second]).norm(dim=-1)
    if layout in ("offset", "unknown"):
        # One reach for the batch, whose cost is that of its longest limit.
        reach = min(samples / 4, MAX_OFFSET / 2) * draws.uniform(0.1, 1, 1, 1)
        if layout == "unknown":
            reach, limits = draws.log_uniform(1, MAX_OFFSET, scenes, 1), limits + samples
        arrivals, limits = arrivals + reach * draws.uniform(0, 1, scenes, sensors), limits + reach
    # Users often give a loose limit.
    limits = limits * draws.log_uniform(1, 4 if layout == "compact" else 1.2, scenes, 1).where(
        draws.chance(0.25, scenes, 1), 1
    )
    limits = limits.clamp(max=samples - 1)
    shrink = (max_lag / limits.amax(-1, keepdim=True)).clamp(max=1)
    # A source on an axis of symmetry has no delay, and must not pass for common electrical noise.
    alike = draws.chance(0.012, scenes, 1)
    arrivals, limits = arrivals * shrink * ~alike, limits * shrink
    spectra = paths.spectra[:, :1].where(alike[..., None], paths.spectra)

    frequencies = torch.fft.rfftfreq(size, device=draws.device)
    source = torch.fft.rfft(excerpts(draws, clips, scenes, size, samples)) * _source_band(draws, scenes, frequencies)
    angle = -2 * math.pi * frequencies * arrivals[..., None]
    # Unlike sensors differ in phase as well as in gain.
    mismatch = draws.chance(0.4, scenes, 1, 1) * draws.uniform(0, 1, scenes, 1, 1)
    colour = mismatch * draws.curve(12, len(frequencies), 2, scenes, sensors)
    angle, gain = angle + 0.15 * colour[0], (4 * NEPERS * colour[1]).exp()
    spectra = source[:, None] * spectra * torch.complex(gain * angle.cos(), gain * angle.sin())
    signals = unit_power(real_inverse_fft(spectra, size)[..., -samples:])

    # Another scene's recording serves as a weaker second source, or stands in for a sensor that hears something else.
    others = signals.roll(1, 0)
    overlap = draws.chance(0.45 if outdoors else 0.06, scenes, 1, 1)
    signals = signals + others * overlap * draws.log_uniform(0.1, 0.75, scenes, 1, 1)
    apart = draws.chance(0.025, scenes, sensors) & (strangers and scenes > 2)
    signals = (signals.roll(2, 0) * draws.chance(0.6, scenes, sensors, 1)).where(apart[..., None], signals)
    noise = sensor_noise(draws, scenes, sensors, samples)
    if outdoors:  # the farther sensor hears the source more faintly
        noise = noise * (paths.arrivals / paths.arrivals.mean(-1, keepdim=True) * 1.8)[..., None]
    signals = signals + noise
    signs = 1 - 2 * draws.chance(0.08, scenes, sensors).float()

    # Two sensors that both took the other scene's sound share a source, at a delay that is not this scene's.
    signals = draws.normal(scenes, sensors, samples).where((apart & (apart.cumsum(-1) > 1))[..., None], signals)
    delays = (arrivals[:, first] - arrivals[:, second]).masked_fill(apart[:, first] | apart[:, second], math.nan)
    return Scenes(
        _faults(draws, signals * signs[..., None] + _common_noise(draws, scenes, sensors, samples)),
        delays,
        limits,
        signs[:, first] * signs[:, second],
        _bands(draws, scenes),
    )


def excerpts(draws: Draws, clips: Tensor, count: int, size: int, samples: int) -> Tensor:
    """Stretches of ``size`` samples whose last ``samples``, which the sensors will record, are rarely silent."""
    rows = draws.integers(len(clips), count)
    windows = clips.unfold(-1, size, 1)
    starts = draws.integers(windows.shape[1], count, 4)
    heard = windows[..., -samples - 256 : -256][rows[:, None], starts].float().square().mean(-1)
    best = draws.pick(heard.clamp(1e-12, 0.1))
    return windows[rows, starts.gather(1, best)[:, 0]].float()


def _source_band(draws: Draws, scenes: int, frequencies: Tensor) -> Tensor:
    """Gains that leave most sources whole, and confine the others to a low, high or narrow band."""
    centre = draws.log_uniform(200 / RATE, 0.45, scenes, 1)
    ratio = draws.log_uniform(1.08, 8, scenes, 1)
    narrow = draws.chance(0.1, scenes, 1)
    low = (centre / ratio).where(narrow, draws.log_uniform(20 / RATE, 150 / RATE, scenes, 1))
    high = (centre * ratio).where(narrow, draws.log_uniform(0.1, 4, scenes, 1))
    order = draws.log_uniform(2, 16, scenes, 1)
    return torch.sigmoid(order * (frequencies / low + 1e-3).log().clamp(-3, 3)) * torch.sigmoid(
        order * (high / (frequencies + 1e-6)).log().clamp(-3, 3)
    )


def sensor_noise(draws: Draws, scenes: int, sensors: int, samples: int) -> Tensor:
    """Each sensor's own noise, white or coloured, mostly 5 dB above to 35 dB below a signal of unit power."""
    noise = _coloured(draws, draws.normal(scenes, sensors, samples), 0.45)
    snr = draws.uniform(-5, 35, scenes, 1, 1).where(
        draws.chance(0.9, scenes, 1, 1), draws.uniform(-15, 70, scenes, 1, 1)
    )
    snr = snr + 4 * draws.chance(0.4, scenes, 1, 1) * draws.normal(scenes, sensors, 1)
    return noise * (-NEPERS * snr).exp()


def _common_noise(draws: Draws, scenes: int, sensors: int, samples: int) -> Tensor:
    """In a few scenes, hiss or buzz that a recorder adds to all its channels at once, 5 to 25 dB below unit power."""
    pitch = draws.uniform(48, 125, scenes, 1).where(
        draws.chance(0.6, scenes, 1), draws.log_uniform(125, 4000, scenes, 1)
    )
    buzz = pulse_train(pitch.expand(-1, 2 * samples)).unfold(-1, samples, 1)[:, int(draws.integers(samples))]
    noise = _coloured(draws, buzz.where(draws.chance(0.3, scenes, 1), draws.normal(scenes, samples))[:, None], 0.5)
    decibels = draws.uniform(-25, -5, scenes, 1, 1) + draws.chance(0.5, scenes, 1, 1) * draws.normal(scenes, sensors, 1)
    return noise * (NEPERS * decibels).exp() * draws.chance(0.09, scenes, 1, 1)


def _coloured(draws: Draws, noise: Tensor, share: float) -> Tensor:
    """``(scenes, sensors, samples)`` at unit power, with a random spectrum in a ``share`` of the scenes."""
    scenes, _, samples = noise.shape
    frequencies = torch.fft.rfftfreq(samples, device=draws.device)
    tilt = (frequencies + 0.004) ** draws.uniform(-1.5, 0.3, scenes, 1) * (
        0.7 * draws.curve(10, len(frequencies), scenes)
    ).exp()
    colour = tilt.where(draws.chance(share, scenes, 1), 1)[:, None]
    return unit_power(torch.fft.irfft(torch.fft.rfft(noise) * colour, samples))


def _faults(draws: Draws, signals: Tensor) -> Tensor:
    """What recorders add, each in a few scenes: mains hum, a low-pass filter, clipping, and stretches of zeros."""
    scenes, sensors, samples = signals.shape
    time = torch.arange(samples, device=draws.device)
    harmonics = torch.tensor([1.0, 2, 3, 5, 7], device=draws.device)[:, None]
    angle = (
        2
        * math.pi
        * (draws.uniform(45, 65, scenes, 1, 1) / RATE * harmonics * time + draws.uniform(0, 1, scenes, 5, 1))
    )
    hum = (draws.normal(scenes, 5, 1) / harmonics * angle.cos()).sum(1, keepdim=True)
    signals = signals + hum * draws.chance(0.04, scenes, 1, 1) * draws.log_uniform(0.03, 3, scenes, 1, 1)

    cutoff = draws.uniform(0.15, 0.48, scenes, 1, 1)
    gains = torch.sigmoid((400 * (cutoff - torch.fft.rfftfreq(samples, device=draws.device))).clamp(min=-9))
    signals = torch.fft.irfft(torch.fft.rfft(signals) * gains, samples).where(draws.chance(0.04, scenes, 1, 1), signals)
    ceiling = draws.uniform(0.5, 3, scenes, 1, 1).where(draws.chance(0.03, scenes, 1, 1), math.inf)

    # Padding puts an edge at the same sample of every channel, which must not pass for a sound with no delay.
    edges = draws.log_uniform(0.01, 0.35, 2, scenes, 1, 1) * draws.chance(0.04, 2, scenes, 1, 1) * samples
    edges = edges * draws.uniform(0, 1, 2, scenes, sensors, 1).where(draws.chance(0.3, scenes, 1, 1), 1)
    return signals.clamp(-ceiling, ceiling) * ((time >= edges[0]) & (time < samples - edges[1]))


def _bands(draws: Draws, scenes: int) -> Tensor:
    """Mostly every frequency; else what a low sample rate or a user's band leaves."""
    high = draws.uniform(0.12, 0.5, scenes).where(draws.chance(0.14, scenes), 0.5)
    low = (
        high * draws.uniform(0, 0.75, scenes) * (draws.chance(0.35, scenes) & (high < 0.5) | draws.chance(0.02, scenes))
    )
    return torch.stack([low, high], -1)
