"""Sources that move while their sound lasts. A fit's residuals show nothing of that.

A fit to a long sound lies somewhere on its path. So where the fitted delays do not hold throughout, the sound's first
and last thirds are located on their own.

A Doppler shift turns a sweep's delays into those of the place that the source will reach in f / (df / dt) seconds.
Ultrasound in air is taken to come from a caller in flight, and carries that error.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.inputs import Band
from tdoanet.localize.fit import Located
from tdoanet.localize.locate import locate_windows
from tdoanet.localize.measurement import Estimator
from tdoanet.localize.sounds import GAP
from tdoanet.model import Deployment
from tdoanet.model.medium import is_above_ground
from tdoanet.solvers import Status
from tdoanet.solvers.fix import decide
from tdoanet.solvers.noise import ELLIPSE_SCALE
from tdoanet.spectrogram import tempo_of

FASTEST = 0.05  # of the speed of sound
FLIGHT = 4.0  # m/s along each axis, and no more than the array's width each second
LONG_PATH = 0.05  # of the array's width or the range: a path that no one point stands for
SLICES, SHORTEST_SLICE = 6, 32  # of a sound, in which its delays are tested, and the least samples of one
HOLDING = 0.3  # of the best slice's coherence: what the median slice has, if the source stays still


@torch.no_grad()
def with_motion(fix: Located, signals: Tensor, estimator: Estimator, deployment: Deployment) -> Located:
    """One ``ok`` fix of ``(sensors, samples)``, with any move in its covariance, and tested for a long one."""
    rate, band = estimator.sample_rate, estimator.band
    heard = fix.arrivals[0].argsort()[: int(fix.arrivals[0].isfinite().sum())]
    late = ((fix.arrivals[0] - fix.arrivals[0, heard[0]]) * rate).round()
    width = float(torch.pdist(deployment.sensors.reshape(len(signals), -1)).max())
    scale, speed = max(width, float((fix.position - deployment.centre).norm())), float(deployment.speed.max())
    is_ultrasound = (
        band is not None and band[1] > 2e4 and tempo_of(rate, band) < 1 and bool(is_above_ground(deployment.speed))
    )
    if not is_ultrasound and FASTEST * speed * signals.shape[1] / rate < LONG_PATH * scale:
        return fix
    first, stop = _extent(signals[heard[0]], rate, band)
    if (length := (stop - first) // SLICES) < SHORTEST_SLICE:
        return fix
    starts = first + late[heard, None].long() + length * torch.arange(SLICES, device=heard.device)
    slices = functional.pad(signals[heard].nan_to_num(0, 0, 0), (0, int(late[heard].max()))).unfold(1, length, 1)
    spectra = torch.fft.rfft(
        slices[torch.arange(len(heard)).to(heard)[:, None], starts] * dsp.taper(length, length / 8, slices)
    )
    hertz = dsp.frequencies(length, signals) * rate
    spectra = spectra * _inside(hertz, band)
    if is_ultrasound:
        seconds = min(_coupling(dsp.power(spectra[0]), hertz) * length / rate, GAP * tempo_of(rate, band))
        error = min(FLIGHT, width) * seconds
        turn = fix.azimuth_std.new_tensor(error / scale).rad2deg()
        covariance = fix.covariance + error**2 * torch.eye(deployment.dims).to(fix.covariance)
        fix = replace(fix, covariance=covariance, azimuth_std=fix.azimuth_std.hypot(turn))
    if FASTEST * speed * (stop - first) / rate < LONG_PATH * scale:
        return fix
    fractions = (fix.arrivals[0, heard] - fix.arrivals[0, heard[0]] - late[heard] / rate).to(hertz)
    if _holds(spectra * torch.polar(hertz.new_ones(()), 2 * math.pi * fractions[:, None, None] * hertz)):
        return fix

    third, latest = (stop - first) // 3, int(late[heard].max())
    time = torch.arange(third + latest, device=heard.device) - late[heard, None]
    padded = functional.pad(signals[heard], (0, latest))
    parts = torch.stack([padded[:, start : start + third + latest] for start in (first, stop - third)])
    parts = parts * (time.minimum(third - time) / (length / 8)).clamp(0, 1).to(parts)
    ends = locate_windows(parts, estimator, deployment.take(heard.tolist()), 1)[0]
    if (ends.status > Status.AMBIGUOUS).any() or not ends.covariance.isfinite().all():
        return fix
    move, errors = ends.position.diff(dim=0)[0, :2], ends.covariance[:, :2, :2].sum(0)
    path = 1.5 * float(move.norm())
    if move @ torch.linalg.solve(errors, move) < ELLIPSE_SCALE**2 or path > 2 * FASTEST * speed * (stop - first) / rate:
        return fix
    move = functional.pad(move, (0, deployment.dims - 2)) / 2
    is_long = fix.ok & (path > LONG_PATH * scale)
    return replace(fix, covariance=fix.covariance + move.outer(move), reason=decide(fix.reason, moving=is_long))


def _inside(hertz: Tensor, band: Band) -> Tensor:
    """Weights for the bins. Without a band they rise, so that rumble does not outweigh the sound."""
    return (hertz >= band[0]) & (hertz <= band[1]) if band else hertz / hertz[-1]


def _extent(channel: Tensor, rate: float, band: Band) -> list[int]:
    """The samples between which the sound is within 20 dB of its peak, and above the peaks of the noise."""
    size = dsp.fast_length(len(channel))
    spectrum = torch.fft.rfft(channel.nan_to_num(0, 0, 0), size) * _inside(dsp.frequencies(size, channel) * rate, band)
    level = torch.fft.irfft(spectrum, size)[: len(channel)].abs()
    floor = (7 * level[channel != 0].median()).clamp(level.max() / 10, level.max() / 4)
    total = (level - floor).clamp(min=0).double().sqrt().cumsum(0)
    return torch.searchsorted(total, total[-1] * total.new_tensor([0.01, 0.99])).tolist()


def _coupling(power: Tensor, hertz: Tensor) -> float:
    """The slices f / (df / dt) of ``(slices, bins)``, by regression of the time on the frequency."""
    shares, time = power.double() / power.double().sum(), torch.arange(len(power)).to(hertz)[:, None]
    apart = hertz - (middle := (shares * hertz).sum())
    return float(middle * (shares * apart * time).sum().abs() / (shares * apart.square()).sum())


def _holds(spectra: Tensor) -> bool:
    """Whether aligned ``(sensors, slices, bins)`` cohere about as well in most loud slices as in the best."""
    spectra = spectra / (dsp.power(spectra).sum((1, 2), keepdim=True) + 1e-30).sqrt()
    own = dsp.power(spectra).sum((0, 2))
    coherence = ((dsp.power(spectra.sum(0)).sum(1) / own - 1) / (len(spectra) - 1))[own > own.max() / 10]
    return bool(coherence.median() > HOLDING * coherence.max().clamp(min=HOLDING))
