"""Gradients at the minimum, by the implicit function theorem: the iterations are not part of the graph."""

import torch
from torch import Tensor

from tdoanet.solvers.algebra import identity, inverse, is_positive_definite, outer, take, times, trace, where_true
from tdoanet.solvers.noise import Noise
from tdoanet.solvers.problem import FAR, Problem


def follow(kept: Problem, position: Tensor, event: Tensor) -> Tensor:
    """``position`` unchanged, but for the given events moving with the measurements as the minimum does.

    The gradient g is 0 at a minimum, so dp = −H⁻¹ dg. A coordinate on a bound stays there.
    """
    some, here = take(kept, event), position[:, event]
    local = some.linearise(here)
    with torch.no_grad():
        low, high = some.limits()
        free = (here > low) & (here < high)
        # A source at infinity keeps its distance, whichever box it was found in.
        free &= ~((here.abs() >= FAR * (1 - 1e-9)) & (here.abs() == here.abs().amax(0)))
        information = local.information
        held = identity(some.dims, here) * ~free * trace(information)
        hessian, information = local.hessian() * outer(free) + held, information * outer(free) + held
        response = inverse(torch.where(is_positive_definite(hessian), hessian, information)) * outer(free)
    downhill = local.downhill
    return position.index_add(1, event, times(response.nan_to_num(0.0, 0.0, 0.0), downhill - downhill.detach()))


def follow_covariance(kept: Problem, noise: Noise, position: Tensor, covariance: Tensor, chosen: Tensor) -> Tensor:
    """``covariance`` unchanged, but for the chosen events changing as its linear approximation does, if close."""
    with torch.no_grad():
        ratio = trace(_linear_covariance(kept, noise, position)) / trace(covariance)
        event = where_true(chosen & (ratio > 0) & (ratio < 2))
    linear = _linear_covariance(take(kept, event), noise, position[:, event])
    return covariance.index_add(2, event, linear - linear.detach())


def _linear_covariance(kept: Problem, noise: Noise, position: Tensor) -> Tensor:
    system = kept.linearise(position).gram
    inverted = torch.linalg.inv_ex(system[:-1, :-1].permute(2, 0, 1)).inverse.permute(1, 2, 0)
    return inverted * noise.scales(system[-1, -1], kept.spare, torch.full_like(kept.total, torch.inf))[1]
