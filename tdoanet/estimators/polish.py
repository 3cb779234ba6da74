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
from tdoanet.estimators.transform import make_transform

RAMP = 16  # samples over which the shared stretch fades in and out
SEGMENT = 2**15  # samples a step
SAMPLES_AT_ONCE = 2**17


def polish(job: Job, delay: Tensor, polarity: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The delay and its std in samples, for each true place of ``wanted`` ``(batch, pairs)`` in order."""
    samples = job.signals.shape[-1]
    length = math.ceil(samples / math.ceil(samples / SEGMENT))
    delays, stds = [], []
    for places in wanted.nonzero().split(max(1, SAMPLES_AT_ONCE // length)):
        rows, pairs = places.unbind(-1)
        # The later channel goes first, so that a pair's two orders get the same answer.
        start = delay.detach()[rows, pairs]
        sign, sensors = torch.ones_like(start).copysign(start), job.pairs[pairs]
        start, sensors = start.abs(), sensors.where(sign[:, None] > 0, sensors.flip(-1))
        sums = sum(
            _newton_sums(job, rows, sensors, start, polarity[rows, pairs], first, min(length, samples - first))
            for first in range(0, samples, length)
        )
        slope, curvature, scatter = torch.as_tensor(sums).unbind(-1)
        curvature = curvature.clamp(min=1e-30)
        delays.append(sign * (start - slope / curvature))
        stds.append(scatter.sqrt() / curvature)
    return torch.cat(delays), torch.cat(stds)


def _newton_sums(
    job: Job, rows: Tensor, pairs: Tensor, delay: Tensor, polarity: Tensor, first: int, length: int
) -> Tensor:
    """The slope, curvature and squared scatter, ``(pairs, 3)``, from ``length`` samples of the second channels."""
    samples, reach, real = job.signals.shape[-1], job.max_lag + 1, job.signals.dtype.to_real()
    stretch = job.signals[..., first : first + length + reach]
    stretch = F.pad(stretch, (0, length + reach - stretch.shape[-1])).unfold(-1, length, 1)
    shift = delay.round()
    channels = stretch[rows[:, None], pairs, F.pad(shift.long()[:, None], (0, 1))]
    fraction = (delay - shift).to(real)[:, None]
    end = (samples - shift - first).clamp(max=length).to(real)
    time = torch.arange(length, dtype=real, device=delay.device) - F.pad(fraction, (0, 1))[..., None]
    rise = (torch.minimum(time, end[:, None, None] - 1 - time) - 0.5).div(RAMP).clamp(0, 1)

    transform = make_transform(length, dsp.fast_length(length), job.band, job.signals.dtype, delay.device)
    spectra = dsp.spectrum(channels * (rise.square() * (3 - 2 * rise)), transform.size) * transform.band
    angular = transform.moments[1]
    turn = angular * fraction + (math.pi / 2) * (1 - polarity.to(real)[:, None])
    cross = spectra[:, 0] * spectra[:, 1].conj() * torch.complex(turn.cos(), turn.sin())

    shared = dsp.power(transform.smooth(cross.detach())).double()
    coherence = shared / (transform.smooth(dsp.power(spectra.detach())).double().prod(1) + 1e-60)
    chance = min(0.5, transform.redundancy / transform.width)
    odds = ((coherence - chance).clamp(min=1e-4) / (1 - coherence).clamp(min=1e-6) * (shared + 1e-40).rsqrt()).to(real)
    cross = cross * transform.spread(odds)
    if job.signals.is_complex():  # the receivers' phases are unknown
        cross = cross * cross.detach().sum(-1, keepdim=True).sgn().conj()
        weights = cross.detach().real
        angular = angular - (weights * angular).sum(-1, keepdim=True) / (weights.sum(-1, keepdim=True) + 1e-30)
    slopes, curvatures = cross.imag * angular, cross.real * angular.square()
    slope, curvature = slopes.sum(-1), curvatures.sum(-1)
    scatter = (slopes - curvatures * (slope / (curvature + 1e-30))[:, None]).detach().double().square().sum(
        -1
    ) * transform.redundancy
    return torch.stack([slope.double(), curvature.double(), scatter], -1)
