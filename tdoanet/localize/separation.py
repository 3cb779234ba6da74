"""Sharing a compact array's sound out among several sources.

When sensors are a few samples apart, the sources' correlation peaks merge into one. But speech and most other sounds
are sparse: a time-frequency bin seldom holds more than one. So each bin votes for the direction that best explains
its phases, the peaks of the vote are the sources, and each source keeps the bins that voted for it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.dsp import power
from tdoanet.estimators.checks import condition, relative_band
from tdoanet.inputs import Band
from tdoanet.localize.geometry import Geometry

COMPACT = 32  # samples across an array, up to which its sources are separated this way
FRAME = 512  # samples: long against COMPACT, so that a delay is only a turn of phase
DIRECTIONS = 1500  # 5° apart; a 2D array also hears talkers above its plane
FRAMES_AT_ONCE = 256  # times the directions, they fit a CPU's cache
FLOOR_QUANTILE = 0.1  # of a frequency's frames: its noise floor
ABOVE_FLOOR = 4.0  # times the floor: the power at which a bin starts to vote
FIT = 0.9  # the least share of a bin's power that its direction must explain
SPREAD = 0.08  # radians: the scatter of one source's votes
CLAIM = 2.5  # spreads: a source takes the votes this near
SUMMIT = 0.8  # of the highest vote nearby: less is a flank
PROMINENCE = 1.5  # times the votes of an average direction, plus their scatter: less is no source


def separate(signals: Tensor, sample_rate: float, geometry: Geometry, band: Band, sources: int) -> Tensor:
    """One window's ``(sensors, samples)`` as ``(sources, sensors, samples)``, strongest first and silent if absent."""
    relative_band(band, sample_rate, signals.is_complex())
    signals, live = condition(signals)
    live = torch.ones_like(signals[:, 0], dtype=torch.bool) if live is None else live
    signals = signals * live[:, None]
    window = torch.hann_window(FRAME, dtype=signals.real.dtype, device=signals.device)
    two_sided = signals.is_complex()
    spectra = torch.stft(
        signals, FRAME, FRAME // 4, window=window, pad_mode="constant", onesided=not two_sided, return_complex=True
    )
    frequencies = torch.fft.fftfreq(FRAME, 1 / sample_rate, device=signals.device)[: spectra.shape[1]]
    offsets = ((geometry.sensors[0] - geometry.centre) / geometry.speed)[live]
    if len(offsets) < 2:
        return signals.new_zeros(sources, *signals.shape)
    leads = (_directions()[:, : offsets.shape[-1]].to(offsets) @ (offsets - offsets.mean(0)).T).float()
    masks = _masks(spectra.detach()[live], frequencies, leads, band, sources)
    parts = (spectra * masks[:, None]).flatten(0, 1)
    return torch.istft(
        parts,
        FRAME,
        FRAME // 4,
        window=window,
        onesided=not two_sided,
        length=signals.shape[-1],
        return_complex=two_sided,
    ).unflatten(0, (sources, -1))


def _masks(spectra: Tensor, frequencies: Tensor, leads: Tensor, band: Band, sources: int) -> Tensor:
    """Weights ``(sources, frequencies, frames)``, given each direction's ``(directions, sensors)`` lead in seconds."""
    level = power(spectra).mean(0)
    floor = level.kthvalue(math.ceil(FLOOR_QUANTILE * level.shape[-1]), keepdim=True).values
    # A bin that is dying away holds mostly echoes. A steady sound is its own floor, and votes with its loudest bins.
    threshold = torch.minimum(ABOVE_FLOOR * floor, level.median(-1, keepdim=True).values)
    voters = (level > threshold) & (level > functional.pad(level, (2, 0))[:, :-2])
    if band is not None:
        voters &= ((frequencies >= band[0]) & (frequencies <= band[1]))[:, None]
    phases = spectra.sgn().to(torch.complex64).permute(1, 2, 0)  # (frequencies, frames, sensors)

    choices, fits = torch.zeros_like(voters, dtype=torch.int64), torch.zeros_like(voters, dtype=torch.float32)
    for index in voters.any(-1).nonzero()[:, 0].tolist():
        for frames in voters[index].nonzero()[:, 0].split(FRAMES_AT_ONCE):
            each = _fits(phases[index, frames], frequencies[index], leads)
            fits[index, frames], choices[index, frames] = each.max(-1)
    # Where the array is much less than a wavelength across, every direction fits.
    sharpness = (4 * frequencies.abs() * leads.abs().max()).clamp(max=1).square()[:, None]
    weights = ((fits - FIT) / (1 - FIT)).clamp(min=0) * sharpness

    # Nearness is measured in delays, so that mirror images in a flat array are one direction.
    gaps = torch.cdist(leads, leads) / (SPREAD * leads.norm(dim=-1).max().clamp(min=1e-30))
    kernel = (-gaps.square() / 2).exp()
    density = kernel @ torch.bincount(choices.flatten(), weights.flatten(), len(leads))
    summits = density >= SUMMIT * (density * (gaps < CLAIM)).amax(-1)  # what a source leaves on its flanks is no source
    masks = []
    for _ in range(sources):
        counts = torch.bincount(choices.flatten(), weights.flatten(), len(leads))
        density = kernel @ counts
        peak = (density * summits).argmax()
        usual = kernel[peak].sum() * counts.mean()
        present = density[peak] > PROMINENCE * (usual + 2 * usual.sqrt())
        # Above the array's aliasing frequency, a source's bins also vote for its ghosts: it explains those as well.
        explained = _fits(phases, frequencies[:, None, None], leads[peak, None])[..., 0]
        owned = (gaps[peak][choices] < CLAIM) | (explained > fits - (1 - FIT) / 2 * sharpness.square())
        masks.append(weights * owned * present)
        weights = weights * ~owned
    return torch.stack(masks)


def _fits(phases: Tensor, frequency: Tensor, leads: Tensor) -> Tensor:
    """The share of ``(..., frames, sensors)`` phasors that each direction explains: ``(..., frames, directions)``."""
    angles = -2 * math.pi * frequency * leads.T
    return power(phases @ torch.polar(torch.full_like(angles, 1 / leads.shape[-1]), angles))


def _directions() -> Tensor:
    """Unit vectors spread evenly over the sphere, on a Fibonacci spiral."""
    steps = torch.arange(DIRECTIONS, dtype=torch.float64)
    heights, angles = (2 * steps + 1) / DIRECTIONS - 1, math.pi * (3 - math.sqrt(5)) * steps
    radii = (1 - heights.square()).sqrt()
    return torch.column_stack([radii * angles.cos(), radii * angles.sin(), heights])
