"""The best accuracy that an array can give."""

from typing import Unpack

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_pairs, as_tensor
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers.algebra import identity, inverse, trace
from tdoanet.solvers.far_field import SINGULAR
from tdoanet.solvers.measurements import check_measurements, in_chunks
from tdoanet.solvers.normalisation import normalise
from tdoanet.solvers.shared_errors import with_shared_errors


def cramer_rao_bound(
    sensors: Array | Deployment,
    positions: Array,
    *,
    std: Array | None = None,
    covariance: Array | None = None,
    pairs: Array | None = None,
    known_height: bool = False,
    **known: Unpack[Knowledge],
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
    deployment, positions = Deployment.of(sensors, **known).frozen(), as_tensor(positions, "positions")
    dims = deployment.dims
    if positions.shape[-1:] != (dims,) or not positions.isfinite().all():
        raise ValueError(f"positions must be finite and have shape (..., {dims}), got {tuple(positions.shape)}.")
    deployment = deployment if positions.is_cpu else deployment.to(positions.device)
    points = positions.detach().to(deployment.sensors)
    deployment = Deployment.of(deployment.straightened(points), height=positions[..., -1] if known_height else None)
    times = deployment.travel_times(points).detach().nan_to_num()
    links = None if pairs is None else as_pairs(pairs, deployment.count, times.device)
    delays = None if links is None else times[..., links[:, 0]] - times[..., links[:, 1]]
    deployment, exact, batch = check_measurements(
        deployment, times if links is None else None, delays, links, std=std, covariance=covariance, start=positions
    )
    parts = [times.new_empty(dims, dims, 0)]
    for some, chunk in in_chunks(deployment, exact) if exact.events else ():
        assert chunk.start is not None
        normalised = normalise(some, chunk)
        place = normalised.scaling.to_radii(chunk.start)[: normalised.problem.dims]
        problem, scaling, *_ = with_shared_errors(some, normalised, chunk.noise, place)
        information = problem.linearise(place).information
        seen = (trace(inverse(information.detach())) * trace(information) < SINGULAR) & (problem.spare >= 0)
        safe = torch.where(seen, information, identity(problem.dims, information)).permute(2, 0, 1)
        bound = torch.where(seen, torch.linalg.inv_ex(safe).inverse.permute(1, 2, 0) * scaling.radius**2, torch.inf)
        if some.survey_std is not None:
            bound = bound + some.survey_std**2 * identity(problem.dims, bound)
        parts.append(torch.nn.functional.pad(bound, (0, 0, 0, dims - problem.dims, 0, dims - problem.dims)))
    return torch.cat(parts, -1).permute(2, 0, 1).reshape(*batch, dims, dims)
