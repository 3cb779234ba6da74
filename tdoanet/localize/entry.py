"""`locate` and `likelihood_map`: check, listen, judge."""

from dataclasses import fields
from numbers import Integral

import torch
from torch import Tensor

from tdoanet.estimators.checks import as_signals
from tdoanet.inputs import Array, as_tensor, positive
from tdoanet.localize.layout import Band, checked_layout
from tdoanet.localize.listening import Heard, Listener
from tdoanet.localize.search import score_points
from tdoanet.localize.strategy import hear
from tdoanet.localize.verdict import judge
from tdoanet.solvers import Fix, solve

MOST_SOURCES = 32


def locate(
    signals: Array,
    sample_rate: float,
    sensors: Array,
    *,
    speed: Array,
    method: str | torch.nn.Module = "auto",
    band: Band = None,
    height: Array | None = None,
    bounds: tuple[Array, Array] | Array | None = None,
    sources: int | None = None,
    clock_std: float = 0.0,
    position_std: float = 0.0,
) -> Fix:
    """Find where the sound in each window came from. Leading axes are a batch, and broadcast.

    Args:
        signals: ``(..., sensors, samples)``, all starting at the same instant.
        sample_rate: in hertz.
        sensors: ``(..., sensors, 2 or 3)`` metres, in any Cartesian frame with ``z`` up.
        speed: ``(...)`` metres a second.
        method: the delay estimator, as in `estimate_delays`. ``"auto"`` also tries ``"onset"`` where the waveforms
            leave doubt, and keeps the one on which the pairs agree better.
        band: ``(low, high)`` in hertz.
        height: ``(...)``, the source's known ``z``.
        bounds: ``(low_corner, high_corner)`` of a box that holds the source. Sides may be infinite.
        sources: how many to find. It adds an axis after the batch's, strongest source first.
        clock_std: the error of each recorder's clock, in seconds.
        position_std: the error of each sensor's position, in metres.

    Returns:
        A `Fix` whose ``residuals``, ``inliers`` and ``rejected`` have one entry for each sensor.

    >>> from tdoanet.simulation.scene import simulate_scene
    >>> scene = simulate_scene()
    >>> fix = locate(scene.signals[:, 8000:24000], scene.sample_rate, scene.sensors, speed=scene.speed)
    >>> bool(fix.ok), bool((fix.position - scene.positions[0]).norm() < 0.1)
    (True, True)
    """
    listener = Listener(positive(sample_rate, "sample_rate", "hertz"), method, band)
    signals = as_signals(signals)
    layout, batch = checked_layout(signals, sensors, speed, height, bounds, clock_std, position_std)
    if sources is not None and not (isinstance(sources, Integral) and 1 <= sources <= MOST_SOURCES):
        raise ValueError(f"sources must be a whole number from 1 to {MOST_SOURCES}, or None, got {sources!r}.")
    count, shape = int(sources or 1), (*batch, *([] if sources is None else [int(sources)]))
    signals = signals.expand(*batch, -1, -1).reshape(-1, *signals.shape[-2:])
    if len(signals):
        heard = Heard(*(field.flatten(0, 1) for field in hear(signals, listener, layout, count)))
        fix = judge(heard, layout[torch.arange(len(signals), device=signals.device).repeat_interleave(count)])
    else:
        fix = solve(layout.sensors, speed=layout.speed, arrivals=layout.sensors[..., 0])
    values = (getattr(fix, field.name) for field in fields(Fix))
    return Fix(*(value.reshape(shape + value.shape[1:]) for value in values))


@torch.no_grad()
def likelihood_map(
    signals: Array,
    sample_rate: float,
    sensors: Array,
    points: Array,
    *,
    speed: Array,
    method: str | torch.nn.Module = "auto",
    band: Band = None,
    clock_std: float = 0.0,
    position_std: float = 0.0,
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
    listener = Listener(positive(sample_rate, "sample_rate", "hertz"), method, band)
    signals = as_signals(signals)
    layout, batch = checked_layout(signals, sensors, speed, None, None, clock_std, position_std)
    points = as_tensor(points, "points").to(layout.sensors)
    if batch or points.ndim < 2 or points.shape[-1] != layout.sensors.shape[-1] or not points.isfinite().all():
        raise ValueError(
            f"likelihood_map takes one window and finite points of shape (..., {layout.sensors.shape[-1]}), "
            f"got signals {tuple(signals.shape)} and points {tuple(points.shape)}."
        )
    if hear(signals[None], listener, layout, 1).onset:
        listener = listener.using("onset")
    elif method == "auto" and layout.outdoors:
        listener = listener.using("scot")
    return score_points(points, listener.votes(signals[None], layout)[1], layout)
