"""From a source's arrivals to a `Fix`.

The solver judges the arrivals that it is given. But a search over every position and every peak finds some arrivals
that fit in any recording, so the tests here add what only the search knows: whether there was a source at all, whether
other peaks point elsewhere, and whether unrelated arrivals would have fitted as well.
"""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.localize.geometry import Geometry
from tdoanet.localize.measurement import IMPRECISE, PRESENT, Measurement
from tdoanet.model import Deployment
from tdoanet.solvers import Fix, Reason, Status, solve
from tdoanet.solvers.covariance import angle_errors, is_vertical, spanning
from tdoanet.solvers.fix import FixRows, decide, has_position, status_of
from tdoanet.solvers.noise import DECISIVE, ELLIPSE_SCALE, RISK
from tdoanet.solvers.normalisation import WIDTH

HANDHELD = 0.3  # m: an array this small seldom has a source among its sensors
UNRELATED = 0.3  # of the time to cross the array: the residual of an arrival that has nothing to do with the others
MISTIMED = 0.01  # the probability that a synchronised sensor hears the sound clearly, but at the wrong time
RANKED_ERROR = 0.08  # m along each axis, of a place that the echo network chose
MISSED = 0.3  # the probability that a working sensor does not hear it


Fixes = TypeVar("Fixes", bound=Fix)


@dataclass(frozen=True)
class Located(FixRows):
    """With the ``(rows, sensors)`` arrivals that each fix kept and their least errors, in seconds.

    ``node_std`` is the further error that the arrivals of each node have in common.
    """

    arrivals: Tensor
    std: Tensor
    node_std: Tensor


def fit_arrivals(measured: Measurement, geometry: Geometry, at_once: Tensor, had_wire: Tensor) -> Located:
    """Arrivals all ``at_once`` came by wire, if their window ``had_wire`` or they put a source in a handheld array."""
    wired = at_once & had_wire
    no_signal, stated, shared = ~(measured.log_odds > PRESENT), geometry, measured.node_std.detach()
    if geometry.groups is not None:
        geometry = replace(geometry, deployment=geometry.deployment.with_shared_errors(shared))
    deployment, times = geometry.deployment, measured.times.masked_fill((no_signal | wired)[:, None], math.nan)
    std = measured.std.hypot(measured.echo_std).where(times.isfinite(), math.nan)
    fix, one_sound = _solve(deployment, times, std), (measured.coherence > 0.5) & ~measured.onset
    if deployment.is_grouped and geometry.groups is None:
        fix = _with_clocks_as_stated(fix, times, std, deployment)
    grounded, checked = torch.zeros_like(no_signal), one_sound
    if deployment.dims == 2:
        fix = _above_the_plane(fix, times, std, geometry)
    elif deployment.ground is not None and deployment.ground.scale.isfinite().any():
        # To land near the ground when it was free to rise is as good a check on a fit as a spare sensor.
        is_low = (fix.position[:, 2] >= deployment.ground.low) & (fix.position[:, 2] <= deployment.ground.high)
        checked = one_sound | (is_low & deployment.ground.scale.isfinite())
        fix, grounded = _on_the_ground(fix, times, std, geometry, ~is_low)

    fix, by_echoes = _by_echoes(fix, measured, geometry, ~(no_signal | wired))
    second, other_peaks = grounded | (fix.reason == Reason.SECOND_POSITION.value), measured.other_probability > RISK
    if deployment.dims == 3:
        offset = (fix.alternative.where(second[:, None], measured.second_mode) - fix.position).detach().T
        vertical = (second ^ other_peaks) & is_vertical(offset / (geometry.size / WIDTH))
        fix = replace(fix, covariance=fix.covariance + spanning(offset, vertical).permute(2, 0, 1))
        second, other_peaks = second & ~vertical, other_peaks & ~vertical
    is_vague, further = imprecise(fix, stated)
    chance_fit = _chance_fit(fix, measured, std, stated, one_sound)
    reason = decide(
        fix.reason * (fix.reason != Reason.SECOND_POSITION.value),
        imprecise=is_vague,
        unchecked=(fix.spare == 0) & ~checked,
        second_position=second,
        other_peaks=other_peaks,
        chance_fit=chance_fit & ~by_echoes,
        common_mode=wired | (at_once & (geometry.size < HANDHELD) & has_position(fix.status)),
        no_signal=no_signal,
    )
    status = status_of(reason)
    alternative = measured.second_mode.where(other_peaks[:, None], further.where(is_vague[:, None], math.nan))
    alternative = fix.alternative.where(fix.alternative.isfinite(), alternative)
    return replace(
        Located(**fix.tensors, arrivals=times.detach().where(fix.inliers, math.nan), std=std.detach(), node_std=shared),
        position=measured.position.where(has_position(status)[:, None] & fix.position.isnan(), fix.position),
        reason=reason,
        alternative=alternative.where((status <= Status.AMBIGUOUS)[:, None], math.nan),
        rejected=~fix.inliers & (status != Status.UNDERDETERMINED)[:, None],
    )


def is_beyond_chance(fix: Fix, geometry: Geometry) -> Tensor:
    """Whether every sensor bears an ``ok`` out, so closely that unrelated arrivals would not once in 400 times."""
    log_odds = fix.spare * (UNRELATED * geometry.crossing / fix.noise).log()
    return fix.ok & fix.inliers.all(-1) & (log_odds > DECISIVE / 2)


def _solve(deployment: Deployment, times: Tensor, std: Tensor) -> Fix:
    return solve(deployment, arrivals=times, std=std, std_dof=0)


def _with_clocks_as_stated(fix: Fix, times: Tensor, std: Tensor, deployment: Deployment) -> Fix:
    """The solver scales all errors by the misfit, so an echo can loosen a shared clock until a plane wave fits."""
    rows = ((fix.reason == Reason.FAR_SOURCE.value) & (fix.noise > std.nanmean(-1))).nonzero()[:, 0]
    if not len(rows):
        return fix
    near = _solve(deployment[rows], times[rows], std[rows].maximum(fix.noise[rows, None].detach()))
    return replaced(fix, rows, near, near.status <= Status.AMBIGUOUS)


def _on_the_ground(fix: Fix, times: Tensor, std: Tensor, geometry: Geometry, off_ground: Tensor) -> tuple[Fix, Tensor]:
    """Where a level network's arrivals do not settle the height, a source on the ground is the likelier answer."""
    ground, chosen = geometry.deployment.ground, torch.zeros_like(fix.ok)
    assert ground is not None
    low, high = ground.low.expand_as(chosen), ground.high.expand_as(chosen)
    rows = (low.isfinite() & off_ground & ((fix.spare == 0) | ~fix.ok) & times.isfinite().any(-1)).nonzero()[:, 0]
    if not len(rows):
        return fix, chosen
    some, level = geometry.deployment[rows], ((low + high) / 2)[rows]
    if some.low is not None and some.high is not None:
        level = level.clamp(some.low[:, 2], some.high[:, 2])
    grounded = _solve(replace(some, height=level), times[rows], std[rows])
    fits = (grounded.status <= Status.AMBIGUOUS) & ~(grounded.noise > geometry.tolerance[rows])
    chosen[rows] = fits & (grounded.inliers.sum(-1) >= fix.inliers[rows].sum(-1))
    vertical = functional.pad(((high - low)[rows, None, None] / 2).square(), (2, 0, 2, 0))
    grounded = replace(grounded, covariance=grounded.covariance + vertical, alternative=fix.position[rows])
    return replaced(fix, rows, grounded, chosen[rows]), chosen


def _by_echoes(fix: Fix, measured: Measurement, geometry: Geometry, is_sound: Tensor) -> tuple[Fix, Tensor]:
    """Echoes can show a place whose direct sound is too faint to time. It stands, though the arrivals dispute it."""
    is_near = (fix.position - measured.position).norm(dim=-1) < RANKED_ERROR * ELLIPSE_SCALE
    chosen = is_sound & (measured.ranked > 0.5) & ~is_near
    if not len(rows := chosen.nonzero()[:, 0]):
        return fix, chosen
    heading, offset = measured.position - geometry.centre, (fix.position.detach() - measured.position).nan_to_num()
    covariance = spanning(offset.T, chosen).permute(2, 0, 1) + RANKED_ERROR**2 * torch.eye(3).to(offset)
    azimuth_std, elevation_std = angle_errors(heading.T, covariance.permute(1, 2, 0))
    ranked = replace(
        fix,
        position=measured.position,
        covariance=covariance,
        direction=functional.normalize(heading, dim=-1),
        alternative=fix.position,
        reason=torch.full_like(fix.reason, Reason.OTHER_PEAKS.value),
        azimuth_std=azimuth_std,
        elevation_std=elevation_std,
    )
    return replaced(fix, rows, ranked.map(lambda field: field[rows]), chosen[rows]), chosen


def _above_the_plane(fix: Fix, times: Tensor, std: Tensor, geometry: Geometry) -> Fix:
    """Sensors with no heights still hear sources above and below their plane. Those are fitted in three dimensions.

    That fit is taken where it is the more precise, or where a small array's source is far, as that mimics a near one.
    """
    deployment, count = geometry.deployment, times.isfinite().sum(-1)
    handheld = (geometry.size < HANDHELD) & (count > 0) & (deployment.low is None)
    misfit = (count > 4) & ((fix.noise > 2 * std.nanmean(-1).hypot(geometry.stated_error)) | fix.rejected.any(-1))
    rows = (handheld | misfit).nonzero()[:, 0]
    if not len(rows):
        return fix
    above = deployment[rows].in_three_dimensions()
    low, high = above.low, above.high
    if low is None or high is None:
        low, high = (times.new_full((1, 3), side) for side in (-math.inf, math.inf))
    raised = _solve(replace(above, low=functional.pad(low[:, :2], (0, 1)), high=high), times[rows], std[rows])
    raised = raised.in_the_plane()
    variances = [each.diagonal(0, 1, 2).sum(-1) for each in (raised.covariance, fix.covariance[rows])]
    better = raised.ok & ~(fix.ok[rows] & (variances[1] <= variances[0]))
    return replaced(fix, rows, raised, (raised.status == Status.DIRECTION_ONLY).where(handheld[rows], better))


def replaced(fix: Fixes, rows: Tensor, other: Fixes, chosen: Tensor) -> Fixes:
    """``fix`` with the ``chosen`` of its ``rows`` taken from ``other``, which holds only those rows."""
    return fix.map(lambda old, new: old.index_copy(0, rows[chosen], new[chosen]), other)


def imprecise(fix: Fix, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Whether a position is too loose on the map to stand for one place, and a point two deviations from it."""
    covariance, position = fix.covariance.detach().nan_to_num(0, 0, 0), fix.position.detach()
    variance, axis = covariance.diagonal(0, -2, -1)[:, :2].max(-1)
    scale = torch.maximum(geometry.size, (position - geometry.centre).norm(dim=-1))
    # The stated errors are the user's own choice, and so is the wide ellipse that they give.
    limit = IMPRECISE * scale * geometry.tolerance / geometry.path_error
    along = covariance[torch.arange(len(axis), device=axis.device), axis] / variance.sqrt()[:, None]
    return variance > limit.square(), position + 2 * along


def _chance_fit(fix: Fix, measured: Measurement, std: Tensor, geometry: Geometry, one_sound: Tensor) -> Tensor:
    """Whether arrivals from unsynchronised clocks, or from different sounds, would fit as well.

    Each spare arrival that fits to within the noise speaks for one source, by the ratio of what it would otherwise have
    missed by. Each sensor that had to be left out speaks against.
    """
    noise, crossing = std.where(fix.inliers, math.nan).nanmean(-1), geometry.crossing
    misses = fix.residuals.detach().abs()
    mistimed = measured.mistimed | (~fix.inliers & (misses > geometry.tolerance[:, None]))
    missed = measured.live & measured.times.isnan() & ~mistimed
    spare = fix.spare + (fix.status == Status.DIRECTION_ONLY)
    against = mistimed * math.log(MISTIMED) + missed * math.log(MISSED)
    if geometry.groups is None:
        noise = noise.hypot(geometry.stated_error)
    else:  # a node's sensors hear or miss a sound together, and their own plane wave says nothing of the others'
        nodes = [group for group in geometry.groups if len(group) > 1]
        crossing = torch.stack([geometry.take(group).crossing for group in nodes]).median(0).values
        spare = spare - sum((fix.inliers[:, group].sum(1) - geometry.deployment.dims).clamp(min=0) for group in nodes)
        against = torch.stack([against[:, group].mean(1) for group in geometry.groups], 1)
    doubted = (against.sum(-1) < 0) | (~one_sound & (spare > 0))
    return doubted & (spare * (UNRELATED * crossing / noise.fmax(fix.noise)).log() + against.sum(-1) < -math.log(RISK))
