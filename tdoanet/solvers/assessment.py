"""From an event's minima to its covariance, and to the tests that decide its status."""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model.medium import PathErrors
from tdoanet.solvers.algebra import identity, inverse, pick, take, trace, uncompiled, where_true
from tdoanet.solvers.candidates import FLAT, Minima
from tdoanet.solvers.covariance import (
    across_covariance,
    is_vertical,
    medium_covariance,
    plane_wave_covariance,
    second_modes,
    second_order_covariance,
    spanning,
)
from tdoanet.solvers.far_field import SINGULAR, UNCHECKED_RANGE, VAGUE, far_field_test
from tdoanet.solvers.fix import decide
from tdoanet.solvers.initial_guesses import plane
from tdoanet.solvers.noise import DECISIVE, Noise
from tdoanet.solvers.normalisation import Normalised
from tdoanet.solvers.problem import FAR_RADII, Problem

NOISY = 0.02  # radii: noise that may be this large can turn a plane wave into a fit close to the array


class Verdict(NamedTuple):
    reason: Tensor
    covariance: Tensor  # (dims, dims, batch), of the heading
    heading: Tensor  # (dims, batch): the position or, if the range is unknown, a point in the source's direction
    alternative: Tensor  # (dims, batch)
    is_plain: bool = False  # whether every event has one position, as is known without waiting for a GPU


def assess(
    problem: Problem,
    noise: Noise,
    minima: Minima,
    normalised: Normalised,
    hidden: Tensor | None,
    distant: Tensor | None = None,
) -> Verdict:
    """``hidden`` is noise that no residual shows, as a multiple of the stated variance.

    ``distant`` marks the events of which only a direction was fitted.
    """
    errors, open_loops, largest = normalised.errors, normalised.open_loops, normalised.scaling.worst_noise()
    variances = problem.variance()
    pool, best, curvature = minima
    scale, wide, dof = noise.scales(best.cost, best.spare, largest * largest / variances + 1.0)
    if hidden is not None:
        wide = wide + hidden
    information, unit_covariance = curvature.information, curvature.covariance
    if problem.box is not None:  # no position is less certain than its box is wide
        half_width = ((problem.box[1] - problem.box[0]) / 2).clamp(min=1e-3 * (wide * variances).sqrt())
        limit = torch.where(half_width < FAR_RADII / 4, wide / half_width**2, 0.0)
        information = information + limit * identity(problem.dims, limit)
        unit_covariance = inverse(information)
    kept = problem if pool is None else problem.without(best.rejected)

    heading, variance, far, blind = best.position, trace(unit_covariance), None, None
    noise_unknown = None if noise.stated else best.spare == 0.0
    unchecked = torch.zeros_like(best.converged)
    if noise_unknown is not None:
        unchecked = noise_unknown & (dot(heading, heading) > UNCHECKED_RANGE**2)
    loose = (variance * scale > VAGUE**2) | (variance * trace(information) > SINGULAR)
    noisy = wide * variances * DECISIVE > (NOISY * normalised.scaling.span) ** 2
    doubtful, enough = curvature.nonlinear | curvature.remote | unchecked | loose | noisy, best.spare >= 0.0
    if distant is not None:
        unit_covariance, far = across_covariance(information, heading).where(distant, unit_covariance), distant.clone()
    hard = where_true(doubtful & enough if distant is None else doubtful & enough & ~distant)
    if hard.shape[0]:
        some, fit = take(kept, hard), take(best, hard)
        prior = pick(information, hard) - pick(curvature.information, hard)
        bent = uncompiled(second_order_covariance)(some, fit.position, pick(information, hard), prior, wide[hard])
        unit_covariance, heading = unit_covariance.index_copy(2, hard, bent), heading.clone()
        far, blind = torch.zeros_like(loose) if far is None else far, torch.zeros_like(loose)
        found = uncompiled(far_field_test)(some, fit, bent, scale[hard], dof[hard], unchecked[hard], noisy[hard])
        far[hard], blind[hard], heading[:, hard] = found
    covariance = unit_covariance * wide
    if errors is not None:
        covariance = covariance + medium_covariance(kept, best.position, unit_covariance, wide, errors)

    if problem.nodes is not None:
        # A bearing is a wedge. A fit near its tip is no narrower than the wedge is where the source may really be.
        turn = (wide * variances / normalised.scaling.span**2).clamp(max=1)
        covariance = covariance + turn * trace(covariance) * identity(problem.dims, turn)
    alternative, second, unfinished, misfit = torch.full_like(heading, torch.nan), None, None, None
    if pool is not None:  # otherwise every event has converged, and fits
        covariance, alternative = second_modes(problem, noise, pool, best, covariance, dof, largest)
        # Sensors that are exactly in one plane tell nothing of the side, so there the caller must choose.
        vertical = is_vertical(alternative - best.position) & (plane(problem)[2] > FLAT**2)
        covariance = covariance + spanning(alternative - best.position, vertical)
        second, unfinished = ~(alternative[0].isnan() | vertical), ~best.converged
        spare = best.spare if far is None else best.spare + far  # a range that is not fitted uses nothing up
        misfit = noise.misfit(best.cost, spare, variances, largest)
    if distant is not None:
        enough = best.spare + distant >= 0.0
    reason = decide(
        torch.zeros_like(best.event),
        noise_unknown=noise_unknown,
        second_position=second,
        iterations=unfinished,
        far_source=far,
        geometry=blind,
        misfit=misfit,
        open_loops=open_loops,
        too_few_sensors=~(enough & (variance + best.cost < torch.inf)),
    )
    for other in (misfit, distant):
        far = far if far is None or other is None else far & ~other
    if far is not None and (events := where_true(far)).shape[0]:
        their = errors and PathErrors(*(error.expand_as(wide)[events] for error in errors))
        across = plane_wave_covariance(take(kept, events), pick(heading, events), wide[events], their)
        covariance = covariance.index_copy(2, events, across)
    return Verdict(reason, covariance, heading, alternative, pool is None and far is None)
