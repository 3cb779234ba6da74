"""Brings a delay that is already within its peak to the Cramér-Rao bound.

The two channels are cut to the stretch that both heard, so that their windows' ends no longer count as noise. What is
left of the delay tilts the phase of the cross-spectrum ``G``. One Newton step measures that tilt, with each bin
weighted by its coherence ``γ²``:

    W = γ² / ((1 - γ²) · |smoothed G|),    step = -Σ W ω Im G / Σ W ω² Re G.

The variance comes from the scatter of the terms of that sum.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.response import Job
from tdoanet.estimators.transform import Transform, make_transform

RAMP = 16  # samples over which the shared stretch fades in and out
WHOLE = 2**15  # samples: a longer window's spectra are summed over segments
SEGMENT = 2**12  # samples
LEAST_STD = 1e-6  # samples: single precision's rounding, for channels that are the same


def polish(job: Job, delay: Tensor, polarity: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The delay and its std in samples, for each true place of ``wanted`` ``(batch, pairs)`` in order."""
    samples = job.signals.shape[-1]
    length = samples if samples <= WHOLE else SEGMENT
    transform = make_transform(length, dsp.fast_length(length), job.band, job.signals.dtype, delay.device)
    padded = job.signals if length < samples - job.max_lag else F.pad(job.signals, (0, job.max_lag + 1))
    delays, stds = [], []
    for places in dsp.cached_parts(wanted.nonzero(), 4 * length):
        rows, pairs = places.unbind(-1)
        # The later channel goes first, so that a pair's two orders get the same answer.
        start = delay.detach()[rows, pairs]
        sign, sensors = torch.ones_like(start).copysign(start), job.pairs[pairs]
        start, sensors = start.abs(), sensors.where(sign[:, None] > 0, sensors.flip(-1))
        cross, powers = _shared_spectra(padded.unfold(-1, length, 1), samples, rows, sensors, start, transform)
        fraction = (start - start.round()).to(powers.dtype)[:, None]
        turn = transform.moments[1] * fraction + (math.pi / 2) * (1 - polarity[rows, pairs].to(powers.dtype)[:, None])
        step, std = _newton_step(cross * torch.complex(turn.cos(), turn.sin()), powers, transform, samples / length)
        delays.append(sign * (start + step))
        stds.append(std)
    return torch.cat(delays), torch.cat(stds)


def _shared_spectra(
    stretches: Tensor, samples: int, rows: Tensor, pairs: Tensor, delay: Tensor, transform: Transform
) -> tuple[Tensor, Tensor]:
    """The cross-spectra and the smoothed power spectra of what both channels heard, less the delay's whole samples.

    ``stretches`` is ``(batch, sensors, starts, length)``, of signals that hold this many ``samples``.
    """
    length, real, shift = stretches.shape[-1], stretches.dtype.to_real(), delay.round()
    shared = samples - shift
    time = (
        torch.arange(length, dtype=real, device=delay.device)
        - F.pad((delay - shift).to(real)[:, None], (0, 1))[..., None]
    )
    rise = (
        (torch.minimum(time, shared.clamp(max=length).to(real)[:, None, None] - 1 - time) - 0.5).div(RAMP).clamp(0, 1)
    )
    window = (rise.square() * (3 - 2 * rise)).to(stretches.dtype)
    cross, powers, count = window.new_zeros(()), time.new_zeros(()), -(-samples // length)
    for index in range(count):
        first = ((shared - length).relu() * (index / max(1, count - 1))).round()
        starts = torch.stack([first + shift, first], -1).long()
        spectra = dsp.spectrum(stretches[rows[:, None], pairs, starts].mul_(window), transform.size)
        cross, powers = spectra[:, 0] * spectra[:, 1].conj() + cross, dsp.power(spectra.detach()).add_(powers)
    return cross * transform.band, transform.smooth(powers * transform.band)


def _newton_step(cross: Tensor, powers: Tensor, transform: Transform, segments: float) -> tuple[Tensor, Tensor]:
    """What is left of each delay, and its std."""
    shared = dsp.power(transform.smooth(cross.detach())).double()
    coherence = shared / (powers.double().prod(1) + 1e-60)
    chance = min(0.5, transform.redundancy / transform.width / segments)
    odds = (coherence - chance).clamp(min=1e-4) / (1 - coherence).clamp(min=1e-6) * (shared + 1e-40).rsqrt()
    cross, angular = cross * transform.spread(odds.to(powers.dtype)), transform.moments[1]
    if not transform.real:  # the receivers' phases are unknown
        cross = cross * cross.detach().sum(-1, keepdim=True).sgn().conj()
        weights = cross.detach().real
        angular = angular - (weights * angular).sum(-1, keepdim=True) / (weights.sum(-1, keepdim=True) + 1e-30)
    slopes, curvatures = cross.imag * angular, cross.real * angular.square()
    curvature = curvatures.sum(-1).double().clamp(min=1e-30)
    step = slopes.sum(-1) / curvature
    scatter = (slopes - curvatures * step[:, None]).detach().double().square().sum(-1) * transform.redundancy
    return -step, (scatter.sqrt() / curvature.detach()).clamp(min=LEAST_STD)
