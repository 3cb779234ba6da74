"""The best accuracy that an array can give."""

import math

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_tensor
from tdoanet.solvers.algebra import identity, inverse, trace
from tdoanet.solvers.pose import events_at_once, pose
from tdoanet.solvers.query import read_query, sensor_shape
from tdoanet.solvers.verdict import SINGULAR


def cramer_rao_bound(
    sensors: Array,
    positions: Array,
    *,
    speed: Array,
    std: Array | None = None,
    covariance: Array | None = None,
    pairs: Array | None = None,
    known_height: bool = False,
    position_std: Array | None = None,
    clock_std: Array | None = None,
) -> Tensor:
    """The least covariance of any unbiased estimate, ``(..., dims, dims)`` metres², for sources at ``(..., dims)``.

    ``std`` or ``covariance`` is the noise of the arrivals or, if ``pairs`` is given, of those pairs' delays. The other
    arguments are those of `solve`. With ``known_height`` the last row and column are 0. Where the array cannot see a
    move in some direction, the bound is infinite. It is differentiable, so sensors can be placed by gradient descent.

    >>> square = [[-50, -50], [50, -50], [50, 50], [-50, 50]]
    >>> bound = cramer_rao_bound(square, [0, 0], speed=343, std=1e-3)
    >>> round(float(bound.trace().sqrt()), 3)  # the root-mean-square error in metres
    0.343
    """
    if std is None and covariance is None:
        raise ValueError("The bound needs the noise. Give std in seconds, or covariance.")
    count, dims = sensor_shape(as_tensor(sensors, "sensors"))
    positions = as_tensor(positions, "positions")
    if positions.shape[-1:] != (dims,) or not positions.isfinite().all():
        raise ValueError(f"positions must be finite and have shape (..., {dims}), got {tuple(positions.shape)}.")
    zeros = torch.zeros(count if pairs is None else len(as_tensor(pairs, "pairs")), dtype=torch.float64)
    query, layout = read_query(
        sensors,
        zeros if pairs is None else None,
        None if pairs is None else zeros,
        pairs,
        None,
        speed=speed,
        std=std,
        covariance=covariance,
        height=positions[..., -1] if known_height else None,
        start=positions,
        position_std=position_std,
        clock_std=clock_std,
    )
    assert query.start is not None
    total, parts = math.prod(layout.batch), [query.start.new_empty(dims, dims, 0)]
    step = events_at_once(query, layout)
    for first in range(0, total, step):
        problem, frame, *_ = pose(query.part(slice(first, first + step)), layout, min(step, total - first))
        position = (query.start.expand(-1, total)[:, first : first + step] - frame.centre) / frame.radius
        information = problem.linearise(position[: problem.dims]).gram[:-1, :-1]
        seen = (trace(inverse(information.detach())) * trace(information) < SINGULAR) & (problem.spare >= 0)
        safe = torch.where(seen, information, identity(problem.dims, information)).permute(2, 0, 1)
        bound = torch.where(seen, torch.linalg.inv_ex(safe).inverse.permute(1, 2, 0) * frame.radius**2, torch.inf)
        parts.append(torch.nn.functional.pad(bound, (0, 0, 0, int(known_height), 0, int(known_height))))
    return torch.cat(parts, -1).permute(2, 0, 1).reshape(*layout.batch, dims, dims)
