"""Errors that several of an event's measurements share: of a clock, of a node, or of the speed on round trips.

Each is an unknown of unit variance that adds some effect to the arrivals, and is integrated out of the cost. What a
node's shift or turn does depends on where the source is, and how much that matters depends on the noise. So a first
search allows for a source in any direction, and the second takes the place and the noise that the first found.
"""

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model import Deployment
from tdoanet.model.medium import RADIO, SPEED_GUESS
from tdoanet.model.nodes import UNTIED_CROSSINGS, group_means, is_one_group, leaders
from tdoanet.model.propagation import rays
from tdoanet.solvers.candidates import Candidates
from tdoanet.solvers.covariance import SHARED_PATH
from tdoanet.solvers.noise import KNOWN, Noise
from tdoanet.solvers.normalisation import Normalised
from tdoanet.solvers.problem import Problem

NEAR_NODE = 0.1  # radii: a source that is nearer to a node is taken to be this far, for the error of its position


def with_shared_errors(
    deployment: Deployment, normalised: Normalised, noise: Noise, position: Tensor | None = None
) -> Normalised:
    """For sources at ``(dims, batch)`` radii, or else anywhere."""
    problem, scaling, effects = normalised.problem, normalised.scaling, []
    if (ids := deployment.clock_ids) is not None and deployment.clock_std is not None:
        effects.append(_members(leaders(ids).T) * _tied(deployment.clock_std.T * scaling.rate))
    if problem.nodes is not None:
        effects += _node_effects(deployment, normalised, noise, position)
    if problem.of_ranges:
        effects.append((_speed_error(deployment) * problem.times).unsqueeze(0))
    if not effects:
        return normalised
    shared = torch.cat([effect.detach().expand(-1, *problem.times.shape) for effect in effects])
    return normalised._replace(problem=problem.marginalised(shared[shared.flatten(1).any(1)]))


def early_searches(deployment: Deployment, problem: Problem) -> int:
    """How many come before the last. A node's shift matters more the nearer the source, so its weight takes longest."""
    has_nodes = problem.nodes is not None
    return (has_nodes or problem.of_ranges) + (has_nodes and deployment.position_std is not None)


def as_found(
    deployment: Deployment, normalised: Normalised, noise: Noise, first: Candidates, searched: Problem
) -> Normalised:
    """With the shared errors for the ``first`` search's sources, and with the noise and any speed that it showed.

    ``normalised`` has no shared errors yet, and ``searched`` is what that search was given.
    """
    problem, position = normalised.problem, first.position.nan_to_num()
    if noise.dof != KNOWN:
        most = normalised.scaling.worst_noise() ** 2 / problem.variance().detach()
        scale = torch.div(*noise.posterior(first.cost, first.spare)) * (problem.total / searched.total).detach()
        scale = scale.minimum(most).nan_to_num(1.0).clamp(min=1.0)
        precision = None if problem.precision is None else problem.precision / scale
        problem = problem.reweighted(problem.weights / scale)._replace(precision=precision)
    if problem.of_ranges:
        weighted = (problem.weights * ~first.rejected * problem.times).detach()
        strength = dot(weighted, problem.times) + _speed_error(deployment) ** -2
        factor = (1 + dot(weighted, problem.ranges(position) - problem.times) / strength).detach().nan_to_num(1.0)
        problem = problem._replace(times=problem.times * factor)
        normalised = normalised._replace(values=normalised.values * factor)
    return with_shared_errors(deployment, normalised._replace(problem=problem), noise, position)


def _speed_error(deployment: Deployment) -> Tensor:
    """As a share of the speed. Round trips show the speed well, so that of sound is only a first guess."""
    if deployment.speed_std is not None:
        return deployment.speed_std / deployment.speed
    return deployment.path_errors(deployment.speed * 0).speed.where(deployment.speed > RADIO, SPEED_GUESS)


def _members(groups: Tensor) -> Tensor:
    """``(groups, sensors, batch)``: 1 for the sensors of each group."""
    return (groups == groups.unique()[:, None, None]).double()


def _tied(errors: Tensor) -> Tensor:
    """A group whose error is larger than this has an origin of its own already."""
    return errors.clamp(max=UNTIED_CROSSINGS)


def _node_effects(
    deployment: Deployment, normalised: Normalised, noise: Noise, position: Tensor | None
) -> list[Tensor]:
    problem, scaling, heard = normalised.problem, normalised.scaling, normalised.heard
    assert problem.nodes is not None
    members, none = _members(problem.nodes), torch.zeros_like(problem.times[:1])
    sensors = ((deployment.sensors.permute(2, 1, 0) - scaling.centre.unsqueeze(1)) / scaling.radius).where(heard, 0.0)
    arms = sensors - group_means(sensors, heard, problem.nodes, 1)
    errors = deployment.path_errors(scaling.radius, typical=noise.dof != KNOWN)
    turn = none if deployment.heading_std is None else deployment.heading_std.T.deg2rad().clamp(max=torch.pi)
    late = none if deployment.node_std is None else deployment.node_std.T * scaling.rate
    shift = none if deployment.position_std is None else deployment.position_std.T / scaling.radius
    shift = shift * ~is_one_group(problem.nodes, heard)  # a lone node's shift only moves the source with it
    if position is None:
        late, turn = (late**2 + shift**2 + errors.path**2).sqrt(), turn.hypot(shift)
        return [members * _tied(late), *(members * turn * arm for arm in arms[:2])]
    point = position if scaling.height is None else torch.cat([position, scaling.height.unsqueeze(0)])
    vectors, ranges = rays(point.unsqueeze(1), sensors, 0)
    towards, apart = vectors / ranges, group_means(ranges, heard, problem.nodes, 0)
    # Right beside a node, a shift of it would explain any bearing. So little of space is there that this is no excuse.
    middle = group_means(towards, heard, problem.nodes, 1)
    shifted = middle + (towards - middle) * (apart / NEAR_NODE).clamp(max=1)
    late = late.hypot(errors.path * apart.clamp(max=SHARED_PATH))
    own = _tied(late), turn * (towards[0] * arms[1] - towards[1] * arms[0]), *(shift * shifted)
    return [*(members * effect for effect in own), errors.shared_effects(problem.centred(ranges), sensors)]
