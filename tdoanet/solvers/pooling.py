"""One event says little about its noise; a table of events from the same sensors says much."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_tensor
from tdoanet.model import Deployment
from tdoanet.solvers.algebra import dot, eliminate, pick, take, times, where_true
from tdoanet.solvers.assessment import assess
from tdoanet.solvers.measurements import Measurements, check_measurements
from tdoanet.solvers.noise import DECISIVE
from tdoanet.solvers.normalisation import normalise
from tdoanet.solvers.search import search
from tdoanet.solvers.status import Status

FEWEST_EVENTS = 5
MOST_EVENTS = 2000  # more change nothing that matters
MOST_VALUES = 2**22  # events times sensors squared, which bounds the memory
MOST_SENSORS = 500  # in one event, which by then measures its own noise well
MOST_OFFSETS = 2000  # sensors in a table, past which their offsets are left at 0
MOST_DOF = 50.0  # real events are never all alike


@dataclass(frozen=True)
class PooledNoise:
    """What the events of a table have in common, as arguments for `solve`.

    Attributes:
        std: seconds, the noise of one measurement (an arrival or a pair, as given), less its steady part.
        std_dof: the degrees of freedom that ``std`` is worth. It is small where events differ widely in their noise.
        offsets: ``(sensors,)`` or ``(largest id + 1,)`` seconds by which each sensor is steadily late. All 0 unless the
            evidence for them is decisive.
        offset_std: seconds, how far off those may be. Offsets that a move of the sources could mimic leave no trace.
    """

    std: float
    std_dof: float
    offsets: Tensor
    offset_std: float

    def arguments(self, ids: Array | None = None) -> dict[str, Any]:
        """For ``solve(..., **pooled.arguments(ids))``, with the ``ids`` of the events to be solved."""
        offsets = self.offsets if ids is None else self.offsets[as_tensor(ids, "ids").to(self.offsets.device).long()]
        return {"std": self.std, "std_dof": self.std_dof, "offsets": offsets, "offset_std": self.offset_std}


class _Residuals(NamedTuple):
    """The fitted events, in seconds, with every arrival's variance taken as 1."""

    ids: Tensor  # (sensors, events)
    cost: Tensor
    spare: Tensor
    pull: Tensor  # (sensors, events): the residuals
    visible: Tensor  # (sensors, sensors, events): projects timing errors onto the residuals that they leave


def pool_noise(
    sensors: Array | Deployment,
    *,
    speed: Array | None = None,
    arrivals: Array | None = None,
    delays: Any = None,
    pairs: Array | None = None,
    height: Array | None = None,
    bounds: tuple[Array, Array] | Array | None = None,
    ids: Array | None = None,
) -> PooledNoise | None:
    """Measure the noise that a batch of events share, or return None if fewer than five have a measurement to spare.

    It also returns None for events of over 500 sensors, which need no help. At most 2,000 evenly spaced events are
    read. The arguments are those of `solve`. Where a column is not the same sensor in every event, ``ids``
    ``(..., sensors)`` numbers the sensors from 0.

    >>> sensors, sources = torch.rand(8, 3) * 100, torch.rand(500, 1, 3) * 100
    >>> arrivals = (sources - sensors).norm(dim=-1) / 343 + 1e-4 * torch.randn(500, 8)
    >>> pooled = pool_noise(sensors, speed=343, arrivals=arrivals)
    >>> round(pooled.std, 4)
    0.0001
    """
    deployment = Deployment.of(sensors, speed=speed, height=height, bounds=bounds)
    deployment, measured, batch = check_measurements(deployment, arrivals, delays, pairs)
    count, width = measured.events, deployment.count
    names = _ids(ids, batch, width, deployment.sensors.device)
    if count < FEWEST_EVENTS or measured.values.shape[0] == 0 or width > MOST_SENSORS:
        return None
    every = slice(None, None, math.ceil(count / min(MOST_EVENTS, MOST_VALUES // width**2)))
    offsets, names = deployment.sensors.new_zeros(int(names.max()) + 1), names[:, every]
    noise, values = measured.noise._replace(stated=False), measured.values[:, every]
    confidence = None if measured.confidence is None else measured.confidence[:, every]
    measured = measured._replace(values=values, std=None, confidence=confidence, noise=noise, events=names.shape[1])

    with torch.no_grad():
        fitted = _fit(deployment[every], measured, names)
        if fitted.cost.shape[0] < FEWEST_EVENTS:
            return None
        variance, dof = _spread(fitted.cost, fitted.spare)
        offset_std = 0.0
        if offsets.shape[0] <= MOST_OFFSETS:
            offsets, offset_std = _offsets(fitted, offsets.shape[0], variance, dof)
        if offset_std:
            late = offsets[fitted.ids]
            rest = fitted.cost + dot(late, times(fitted.visible, late) - 2 * fitted.pull)
            variance, dof = _spread(rest.clamp(min=1e-6 * variance), fitted.spare)
    return PooledNoise(math.sqrt(variance * (1 if measured.pairs is None else 2)), dof, offsets, offset_std)


def _ids(ids: Array | None, batch: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    names = torch.arange(width) if ids is None else as_tensor(ids, "ids")
    shape = (*batch, width)
    fits = names.ndim <= len(shape) and all(a in (1, b) for a, b in zip(names.shape[::-1], shape[::-1], strict=False))
    if names.is_floating_point() or not fits or (names < 0).any() or (names > 10**7).any():
        raise ValueError(f"ids must number the sensors from 0 and have shape {shape}, got {ids!r:.80}.")
    return names.to(device, torch.int64).expand(shape).reshape(-1, width).T


def _fit(deployment: Deployment, measured: Measurements, ids: Tensor) -> _Residuals:
    problem, frame, *_ = normalise(deployment, measured)
    found = search(problem, measured.noise, None)
    status, best = assess(problem, measured.noise, found).status, found.best
    usable = where_true((status <= Status.DIRECTION_ONLY.value) & (best.spare > 0) & (best.cost > 0))
    best = take(best, usable)
    kept, rate = take(problem, usable).without(best.rejected), frame.rate[usable]
    local, variance = kept.linearise(best.position), kept.variance()
    solved = eliminate(torch.cat([local.gram, local.weighted], 1), kept.dims)[:, 1:]
    visible = kept.matrix() - torch.einsum("aib,ajb->ijb", local.weighted[:-1], solved[:-1])
    pull = solved[-1] * variance / rate
    return _Residuals(pick(ids, usable), best.cost * variance / rate**2, best.spare, pull, visible * variance)


def _spread(cost: Tensor, spare: Tensor) -> tuple[float, float]:
    """Each event's variance is taken to be drawn from a scaled inverse χ² distribution, so that its estimate from ν
    spare measurements is variance × F(ν, dof). Both numbers are fitted by maximum likelihood."""
    most = min(MOST_DOF, float(spare.sum()) / 2)
    dof = torch.logspace(0, math.log10(most), 16, dtype=cost.dtype, device=cost.device).unsqueeze(1)
    variance, total = (cost / spare).median().expand_as(dof), spare + dof
    for _ in range(20):  # the likelihood's fixed point, for every dof at once
        variance = variance * (total * cost / (cost + dof * variance)).sum(1, keepdim=True) / spare.sum()
    likelihood = 2 * ((total / 2).lgamma() - (dof / 2).lgamma()) + dof * (dof * variance).log()
    best = (likelihood - total * (cost + dof * variance).log()).sum(1).argmax()
    return float(variance[best]), float(dof[best])


def _offsets(fitted: _Residuals, count: int, variance: float, dof: float) -> tuple[Tensor, float]:
    """The posterior mean of offsets drawn from a normal distribution and its fitted width.

    Clock errors, cable delays, a wrong survey and a wall between a sensor and the scene all act as offsets.
    """
    weights, ids = (dof + fitted.spare) / (dof * variance + fitted.cost), fitted.ids
    places = (ids.unsqueeze(1) * count + ids).flatten()
    information = (
        weights.new_zeros(count**2).index_add_(0, places, (fitted.visible * weights).flatten()).view(count, -1)
    )
    pull = weights.new_zeros(count).index_add_(0, ids.flatten(), (fitted.pull * weights).flatten())
    strength, axes = torch.linalg.eigh(information)
    strength, pull = strength.clamp(min=0), pull @ axes

    widths = torch.logspace(-2, 1, 31, dtype=pull.dtype, device=pull.device) * math.sqrt(variance)
    prior = widths.unsqueeze(1) ** 2
    evidence, best = (pull**2 / (strength + 1 / prior) - (strength * prior).log1p()).sum(1).max(0)
    if not evidence > DECISIVE:
        return torch.zeros_like(pull), 0.0
    return axes @ (pull / (strength + 1 / prior[best])), float(widths[best])
