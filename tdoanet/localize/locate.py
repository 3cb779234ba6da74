"""`locate` and `likelihood_map`: check the call, measure each source's arrivals, and fit them."""

from dataclasses import replace
from numbers import Integral
from typing import Unpack

import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.checks import as_signals, condition
from tdoanet.estimators.common_mode import remove_common_mode
from tdoanet.inputs import Array, Band, as_tensor, positive
from tdoanet.localize.fit import fit_arrivals
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import score_points
from tdoanet.localize.measurement import Estimator, Measurement, alike
from tdoanet.localize.policy import checked_lags, measure_sources
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers import Fix, solve

MOST_SOURCES = 32
BLOCKS = 256  # in which a window's power is measured, to find when its sound is loudest


def locate(
    signals: Array,
    sample_rate: float,
    sensors: Array | Deployment,
    *,
    method: str | torch.nn.Module = "auto",
    band: Band = None,
    centre_frequency: float | None = None,
    max_offset: float | None = None,
    sources: int | None = None,
    **known: Unpack[Knowledge],
) -> Fix:
    """Find where the sound in each window came from. Leading axes are a batch, and broadcast.

    Args:
        signals: ``(..., sensors, samples)``, all starting at the same instant.
        sample_rate: in hertz.
        sensors: ``(..., sensors, 2 or 3)`` metres, in any Cartesian frame with ``z`` up, or a `Deployment`.
        method: the delay estimator, as in `estimate_delays`. ``"auto"`` tries several, the cheapest first.
        band: ``(low, high)`` in hertz.
        centre_frequency, max_offset: for IQ, as in `estimate_delays`.
        sources: how many to find. It adds an axis after the batch's, strongest source first.
        known: the ``speed`` in metres a second, and anything else of a `Deployment`: ``height``, ``bounds``,
            ``position_std``, ``clock_std``, ``offsets``, ``speed_std``, ``wind`` and so on.

    Returns:
        A `Fix` whose ``residuals``, ``inliers`` and ``rejected`` have one entry for each sensor. Its ``time`` counts
        from the window's start, and is when the source emitted the loudest part of its sound.

    >>> from tdoanet.simulation.scene import simulate_scene
    >>> scene = simulate_scene()
    >>> fix = locate(scene.signals[:, 8000:24000], scene.sample_rate, scene.sensors, speed=scene.speed)
    >>> bool(fix.ok), bool((fix.position - scene.positions[0]).norm() < 0.1)
    (True, True)
    """
    estimator = Estimator(positive(sample_rate, "sample_rate", "hertz"), method, band, centre_frequency, max_offset)
    if sources is not None and not (isinstance(sources, Integral) and 1 <= sources <= MOST_SOURCES):
        raise ValueError(f"sources must be a whole number from 1 to {MOST_SOURCES}, or None, got {sources!r}.")
    signals, geometry, batch, cleaned = _windows(signals, estimator.sample_rate, Deployment.of(sensors, **known))
    count, shape = int(sources or 1), (*batch, *([] if sources is None else [int(sources)]))
    if len(signals):
        measured = Measurement(*(field.flatten(0, 1) for field in measure_sources(signals, estimator, geometry, count)))
        window = torch.arange(len(signals), device=signals.device).repeat_interleave(count)
        wired = torch.zeros_like(measured.onset)
        if cleaned is not None:  # what is left of a signal that was set aside still arrives everywhere at once
            recorded = measured.times.detach() + cleaned[window]
            wired = alike(recorded, torch.zeros_like(recorded), recorded.new_full((1,), 0.5 / estimator.sample_rate))
            wired &= recorded.isfinite().any(-1)
        fix = fit_arrivals(measured, geometry[window] if count > 1 else geometry, wired)
        first, sensor = measured.times.detach().where(fix.inliers, torch.inf).min(-1)
        fix = replace(fix, time=fix.time - first + _loudest(signals.detach()[window, sensor], estimator))
    else:
        fix = solve(geometry.deployment, arrivals=geometry.sensors[..., 0])
    return fix.map(lambda field: field.reshape(shape + field.shape[1:]))


@torch.no_grad()
def likelihood_map(
    signals: Array,
    sample_rate: float,
    sensors: Array | Deployment,
    points: Array,
    *,
    method: str | torch.nn.Module = "auto",
    band: Band = None,
    centre_frequency: float | None = None,
    max_offset: float | None = None,
    **known: Unpack[Knowledge],
) -> Tensor:
    """The log-likelihood that `locate` searches, for one window ``(sensors, samples)``, on a grid of points.

    ``points`` is ``(..., dims)``, and the result ``(...)``. Neighbours along each axis of ``points`` are taken as
    neighbours in space: each point stands for its whole cell, so no peak falls between them. 0 is no evidence.

    >>> from tdoanet.simulation.scene import simulate_scene
    >>> scene = simulate_scene()
    >>> side = torch.linspace(-10, 70, 81)
    >>> grid = torch.cartesian_prod(side, side, torch.tensor([3.0])).view(81, 81, 3)
    >>> clap = scene.signals[:, 8000:24000]
    >>> scores = likelihood_map(clap, scene.sample_rate, scene.sensors, grid, speed=scene.speed, method="phat")
    >>> bool((grid.view(-1, 3)[scores.argmax()] - scene.positions[0])[:2].norm() < 1.5)
    True
    """
    estimator = Estimator(positive(sample_rate, "sample_rate", "hertz"), method, band, centre_frequency, max_offset)
    signals, geometry, batch, _ = _windows(signals, estimator.sample_rate, Deployment.of(sensors, **known))
    points, dims = as_tensor(points, "points").to(geometry.sensors), geometry.deployment.dims
    if batch or points.ndim < 2 or points.shape[-1] != dims or not points.isfinite().all():
        raise ValueError(
            f"likelihood_map takes one window and finite points of shape (..., {dims}), "
            f"got a batch of {batch} and points {tuple(points.shape)}."
        )
    if method == "auto" and geometry.outdoors and not signals.is_complex():
        estimator = estimator.using("onset" if measure_sources(signals, estimator, geometry, 1).onset else "scot")
    return score_points(points, estimator.likelihoods(signals, geometry)[1], geometry)


def _windows(
    signals: Array, sample_rate: float, deployment: Deployment
) -> tuple[Tensor, Geometry, tuple[int, ...], Tensor | None]:
    """Checked ``(windows, sensors, samples)``, less any common-mode signal and the whole samples of each offset.

    Also returns the geometry, the batch's shape and, if a common-mode signal was found, the seconds by which each
    channel was moved: NaN in the windows that had none.
    """
    signals = as_signals(signals)
    geometry, batch = Geometry.of(deployment, signals)
    signals = signals.expand(*batch, -1, -1).reshape(-1, *signals.shape[-2:])
    if len(signals):
        checked_lags(signals, sample_rate, geometry)
    offsets, clock_std = geometry.deployment.offsets, geometry.deployment.clock_std
    if clock_std is not None and clock_std.isinf().any():
        signals = signals * clock_std.isfinite()[..., None]
    raw, signals = signals, remove_common_mode(signals, sample_rate, geometry.crossing, geometry.broadside)
    moved = None
    if signals is not raw:
        moved = geometry.sensors.new_zeros(signals.shape[:2]).where((signals != raw).any(-1).any(-1, True), torch.nan)
    if offsets is None or not len(signals):
        return signals, geometry, batch, moved
    shifts = ((offsets - offsets.median(-1, keepdim=True).values).detach() * sample_rate).round()
    index = torch.arange(signals.shape[-1], device=signals.device) + shifts.long()[..., None]
    # Past an end its last sample is held, which adds no step.
    signals = signals.gather(-1, index.clamp(0, signals.shape[-1] - 1).expand_as(signals))
    geometry = replace(geometry, deployment=replace(geometry.deployment, offsets=offsets - shifts / sample_rate))
    return signals, geometry, batch, None if moved is None else moved + shifts / sample_rate


def _loudest(channels: Tensor, estimator: Estimator) -> Tensor:
    """The seconds at which the power of ``(windows, samples)``, within the band, is centred."""
    samples, rate = channels.shape[-1], estimator.sample_rate
    channels = condition(channels)[0]
    if estimator.band is not None:
        size = dsp.fast_length(samples)
        hertz = dsp.frequencies(size, channels) * rate
        spectra = dsp.spectrum(channels, size) * ((hertz >= estimator.band[0]) & (hertz <= estimator.band[1]))
        channels = (torch.fft.ifft if channels.is_complex() else torch.fft.irfft)(spectra)[:, :samples]
    # The first difference keeps rumble from outweighing the sound, and the square keeps steady noise from doing so.
    block = max(1, (samples - 1) // BLOCKS)
    weights = channels.diff().abs().square().unfold(-1, block, block).sum(-1).double().square() + 1e-300
    middles = (torch.arange(weights.shape[-1], device=weights.device) + 0.5).double() * (block / rate)
    return weights @ middles / weights.sum(-1)
