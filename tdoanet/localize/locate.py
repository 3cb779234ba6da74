"""`locate` and `likelihood_map`: check the call, measure each source's arrivals, and fit them."""

from dataclasses import fields, replace
from numbers import Integral
from typing import Unpack

import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.checks import as_signals, condition
from tdoanet.inputs import Array, Band, as_tensor, needs_graph, positive
from tdoanet.localize.conditioning import condition_channels, is_at_once
from tdoanet.localize.fit import Located, fit_arrivals, is_beyond_chance, replaced
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import score_points
from tdoanet.localize.learned import by_network, network_map
from tdoanet.localize.measurement import Estimator, Measurement, checked_size, measure_sources
from tdoanet.localize.parts import joined_likelihoods
from tdoanet.model import Deployment, Knowledge
from tdoanet.networks.contract import reads_positions
from tdoanet.solvers import Fix, solve

MOST_SOURCES = 32
BLOCKS = 256  # A window's power is measured in so many blocks, to find when its sound is loudest.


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
        method: a delay estimator, as in `estimate_delays`, or a `PositionNetwork`. ``"auto"`` tries several, the
            cheapest first.
        band: ``(low, high)`` in hertz.
        centre_frequency, max_offset: for IQ, as in `estimate_delays`.
        sources: how many to find. It adds an axis after the batch's, strongest source first.
        known: the ``speed`` in metres a second, and anything else of a `Deployment`: ``height``, ``bounds``,
            ``room``, ``position_std``, ``clock_std``, ``offsets``, ``speed_std``, ``wind`` and so on.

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
    located, batch = locate_windows(signals, estimator, Deployment.of(sensors, **known), checked_sources(sources) or 1)
    shape = (*batch, *([] if sources is None else [int(sources)]))
    fix = Fix(**{one.name: getattr(located, one.name) for one in fields(Fix) if one.init})
    return fix.map(lambda field: field.reshape(shape + field.shape[1:]))


def checked_sources(sources: int | None, most: float = MOST_SOURCES) -> int | None:
    if sources is not None and not (isinstance(sources, Integral) and 1 <= sources <= most):
        raise ValueError(f"sources must be a whole number from 1 to {most}, or None, got {sources!r}.")
    return sources and int(sources)


def locate_windows(
    signals: Array, estimator: Estimator, deployment: Deployment, count: int
) -> tuple[Located, tuple[int, ...]]:
    """`locate`, with a row for each of ``count`` sources in each window. Also returns the batch's shape."""
    signals = as_signals(signals)
    with torch.inference_mode(not needs_graph(signals, estimator.method, *deployment.tensors.values())):
        signals, geometry, batch = _windows(signals, estimator.sample_rate, deployment)
        located = _conditioned_and_located(signals, estimator, geometry, count)
    return located.map(Tensor.clone), batch  # copies are ordinary tensors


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
    A `PositionNetwork` gives its own logits at the points. The map has gradients in the signals, the sensors, the
    speed, the points and a model's weights.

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
    return map_window(signals, estimator, Deployment.of(sensors, **known), points)


def map_window(signals: Array, estimator: Estimator, deployment: Deployment, points: Array) -> Tensor:
    signals, geometry, batch = _windows(as_signals(signals), estimator.sample_rate, deployment)
    points, dims = as_tensor(points, "points").to(geometry.sensors), geometry.deployment.dims
    if len(signals) != 1 or points.ndim < 2 or points.shape[-1] != dims or not points.isfinite().all():
        raise ValueError(
            f"likelihood_map takes one window and finite points of shape (..., {dims}), "
            f"got a batch of {batch} and points {tuple(points.shape)}."
        )
    signals = condition_channels(signals, estimator.sample_rate, geometry)[0]
    signals, geometry, _ = _aligned(signals, estimator.sample_rate, geometry)
    if reads_positions(estimator.method):
        return network_map(signals, estimator, geometry, points)
    if estimator.method == "auto" and geometry.outdoors and not signals.is_complex():
        with torch.no_grad():
            estimator = estimator.using("onset" if measure_sources(signals, estimator, geometry, 1).onset else "scot")
    parts = replace(estimator, differentiable=True).parts(signals, geometry)
    return score_points(points, *joined_likelihoods(parts, geometry))


def _windows(signals: Tensor, sample_rate: float, deployment: Deployment) -> tuple[Tensor, Geometry, tuple[int, ...]]:
    """Checked ``(windows, sensors, samples)``, their geometry, and the batch's shape."""
    geometry, batch = Geometry.of(deployment, signals)
    signals = signals.expand(*batch, -1, -1).reshape(-1, *signals.shape[-2:])
    if len(signals):
        checked_size(signals, sample_rate, geometry)
    return signals, geometry, batch


def _conditioned_and_located(signals: Tensor, estimator: Estimator, geometry: Geometry, count: int) -> Located:
    if not len(signals):
        none = solve(geometry.deployment, arrivals=geometry.sensors[..., 0])
        return Located(**none.tensors, arrivals=none.residuals, std=none.residuals, node_std=none.residuals)
    cleaned, signals, changed = condition_channels(signals, estimator.sample_rate, geometry)
    fix = _locate(cleaned, estimator, geometry, count, changed)
    if changed is None:
        return fix
    # A source equally far from some sensors can look like a wire between them, until the others bear it out.
    rows = (changed & ~fix.ok[::count]).nonzero()[:, 0]
    if not len(rows):
        return fix
    raw = _locate(signals[rows], estimator, geometry[rows], count, changed[rows])
    places = (rows[:, None] * count + torch.arange(count, device=rows.device)).flatten()
    borne_out = is_beyond_chance(raw[::count], geometry[rows])
    return replaced(fix, places, raw, borne_out.repeat_interleave(count))


def _aligned(signals: Tensor, sample_rate: float, geometry: Geometry) -> tuple[Tensor, Geometry, Tensor | float]:
    """Each channel moved by the whole samples of its offset, the geometry that is left, and the seconds moved."""
    if (offsets := geometry.deployment.offsets) is None:
        return signals, geometry, 0.0
    shifts = ((offsets - offsets.median(-1, keepdim=True).values).detach() * sample_rate).round()
    index = torch.arange(signals.shape[-1], device=signals.device) + shifts.long()[..., None]
    # Past an end its last sample is held, which adds no step.
    signals, moved = signals.gather(-1, index.clamp(0, signals.shape[-1] - 1).expand_as(signals)), shifts / sample_rate
    return signals, replace(geometry, deployment=replace(geometry.deployment, offsets=offsets - moved)), moved


def _locate(signals: Tensor, estimator: Estimator, geometry: Geometry, count: int, wired: Tensor | None) -> Located:
    """A fix for each of ``count`` sources in each window. ``wired`` marks the windows with a common-mode signal."""
    signals, geometry, moved = _aligned(signals, estimator.sample_rate, geometry)
    measured = measure_sources(signals, estimator, geometry, count)
    window = torch.arange(len(signals), device=signals.device).repeat_interleave(count)
    recorded = (measured.times.detach().transpose(0, 1) + moved).transpose(0, 1).flatten(0, 1)
    had_wire = torch.zeros_like(window, dtype=torch.bool) if wired is None else wired[window]
    measured = Measurement(*(field.flatten(0, 1) for field in measured))
    fix = fit_arrivals(
        measured, geometry[window] if count > 1 else geometry, is_at_once(recorded, estimator.sample_rate), had_wire
    )
    fix, arrivals = replace(fix, arrivals=recorded.where(fix.inliers, torch.nan)), fix.arrivals
    if estimator.is_learned:
        fix, expected = by_network(fix, signals, estimator, geometry)
        # The plain arrivals count from their own origin, which becomes the emission's.
        shift = fix.arrivals - expected - (torch.zeros_like(recorded[::count]) + moved)[window]
        fix, arrivals = replace(fix, arrivals=fix.arrivals - shift.nanmean(1, keepdim=True)), expected
    first, sensor = arrivals.nan_to_num(torch.inf).min(-1)
    later = _loudest(signals.detach()[window, sensor], estimator) - first
    return replace(fix, time=fix.time + later, arrivals=fix.arrivals + later[:, None])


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
