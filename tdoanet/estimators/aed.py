"""Adaptive eigenvalue decomposition (Benesty, 2000).

If both channels are one source through filters ``h_i`` and ``h_j``, then ``x_j * h_i - x_i * h_j = 0``. So
``u = [h_i, -h_j]`` is the eigenvector of least power of the stacked input ``x = [x_j, x_i]``. Normalised LMS finds it,
sample by sample:

    u ← u - μ_n · (xᵀu) · x,    μ_n = STEP / (‖x‖² + its mean),    u ← u / ‖u‖.

It starts from one tap in the middle of the filter for ``x_j``. That tap stays the direct path of one filter, and the
other filter grows a negative peak at the delay. The update is linear in ``u``, so the norm can wait, and a block of
updates is one triangular solve: the same result as the loop over samples, in a few matrix products.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.correlation import MARGIN, Correlation
from tdoanet.estimators.response import Job
from tdoanet.estimators.transform import make_transform

STEP = 0.5
SPARE_TAPS = 32  # on each side of the lags searched, for the filters' echoes
BLOCK = 8  # samples a solve
STRETCH = 128 * BLOCK  # samples whose products are prepared at once
MAX_WORK = 2**32  # samples times taps of one pair: a few seconds


def adapt(job: Job) -> Correlation:
    if job.signals.is_complex():
        raise ValueError("method 'aed' takes real signals, got complex ones. Use 'ncc' or 'auto' for IQ.")
    samples, reach = job.signals.shape[-1], job.max_lag + SPARE_TAPS
    taps = 2 * reach + 1
    if samples * taps > MAX_WORK:
        raise ValueError(
            f"method 'aed' cannot adapt {taps:,} taps over {samples:,} samples in a useful time. "
            "Give a smaller max_delay, or use shorter windows."
        )
    signals = job.signals
    if job.band is not None:
        whole = make_transform(samples, dsp.fast_length(2 * samples), job.band, signals.dtype, signals.device)
        signals = torch.fft.irfft(dsp.spectrum(signals, whole.size) * whole.band)[..., :samples]
    stacked = signals[:, job.pairs.flip(-1)].flatten(0, 1)
    at_once = max(1, dsp.CACHE_VALUES // 4 * torch.get_num_threads() // taps) if signals.is_cpu else len(stacked)
    filters = torch.cat([eigenvector(part, reach) for part in stacked.split(at_once)]).unflatten(0, job.limits.shape)

    transform = make_transform(taps, dsp.fast_length(taps), job.band, signals.dtype, signals.device)
    cross = (
        dsp.spectrum(F.pad(-filters[..., 1, :], (0, transform.size - taps)).roll(-reach, -1), transform.size)
        * transform.band
    )
    statistics = transform.statistics(transform.sums(dsp.power(cross.detach()).sqrt()))
    return Correlation(
        transform.correlation(cross, job.max_lag + MARGIN) * statistics.scale, job.limits[..., None], statistics
    )


def eigenvector(signals: Tensor, reach: int) -> Tensor:
    """Adapt to ``(batch, 2, samples)``. Tap ``k`` of each of the two filters meets sample ``n + k - reach``."""
    batch, taps = len(signals), 2 * reach + 1
    signals = signals * (taps * signals.detach().square().mean(-1, keepdim=True) + 1e-30).rsqrt()
    padded = F.pad(signals, (reach, reach))
    filters = signals.new_zeros(batch, 1, 2 * taps)
    filters[..., 2 * reach] = 1
    for start in range(0, signals.shape[-1], STRETCH):
        stretch = padded[..., start : start + STRETCH + taps - 1]
        # Interleaved, the stacked input of each sample is one run of memory.
        blocks = stretch.mT.flatten(1).unfold(-1, 2 * taps, 2).split(BLOCK, 1)
        for inputs, gram in zip(blocks, _gram_matrices(stretch, taps), strict=True):
            inputs = inputs.contiguous()
            count = inputs.shape[1]
            moves = torch.linalg.solve_triangular(gram[:, :count, :count], filters @ inputs.mT, upper=True, left=False)
            filters = torch.baddbmm(filters, moves, inputs, alpha=-1)
        filters = F.normalize(filters, dim=-1)
    return filters.reshape(batch, taps, 2).mT


def _gram_matrices(stretch: Tensor, taps: int) -> tuple[Tensor, ...]:
    """For each block, the upper triangle of its stacked inputs' products, with ``1 / μ_n`` on the diagonal.

    Inputs ``k`` samples apart have a product that is a moving sum of the signals' products at lag ``k``.
    """
    blocks = -(-(stretch.shape[-1] - taps + 1) // BLOCK)
    padded = F.pad(stretch, (1, (blocks + 1) * BLOCK + taps - stretch.shape[-1] - 2))
    first, second = padded.unfold(-1, blocks * BLOCK + taps, 1).unbind(1)
    totals = torch.addcmul(first[:, :1] * first, second[:, :1], second).cumsum(-1)
    sums = totals[..., taps:] - totals[..., :-taps]  # (batch, k, n)
    sums[:, 0].add_(2).div_(STEP)
    # Entry (a, b) of a block is at lag b - a. The skewed view fills the lower triangle with values that are not read.
    skewed = F.pad(sums.mT.flatten(1), (0, BLOCK)).unfold(-1, BLOCK * BLOCK, BLOCK * BLOCK).unfold(-1, BLOCK, BLOCK - 1)
    return skewed[:, :, :BLOCK].unbind(1)
