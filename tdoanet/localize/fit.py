"""From what was heard to a `Fix`.

The solver judges the arrivals that it is given. But a search over every position and every peak finds some arrivals
that fit in any recording, so things that only the search knows can still take ``OK`` away: whether there was a
source at all, whether other peaks point elsewhere, and how many sensors had to be left out to make the rest agree.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import DOUBT
from tdoanet.localize.measurement import Measurement
from tdoanet.model import Deployment
from tdoanet.solvers import Fix, Status, solve
from tdoanet.solvers.status import SearchTests, decide, has_position

PRESENT = 5.0  # log odds of a source against unrelated channels, below which a window is empty
# The residual of an arrival that has nothing to do with the others, as a share of the time to cross the array. Onsets
# may come from any other sound; a waveform is the same sound, on a clock that may be only a little off.
STRAY_ONSET, STRAY_WAVEFORM = 0.3, 0.1
# That a synchronised sensor hears the sound clearly but at the wrong time. An echo has an onset, but seldom coheres.
ELSEWHERE_ONSET, ELSEWHERE_WAVEFORM = 0.02, 0.004
DEAF_ODDS = 0.3  # that a working sensor does not hear it
SYNCHRONISED_ODDS = 12.0  # needed against stray arrivals, once a sensor is left out
ONE_SPARE = 0.7  # of the usual limit on noise: a fit hides more of a fault when it has only one arrival to spare
VAGUE = 0.1  # of the array's size or the range: a standard deviation at which two far-apart places fit
DILUTION = 5.0  # times the stated errors: what the caller must expect on top of that
HANDHELD = 0.3  # m: an array this small seldom has a source among its sensors
FITS = 2.0  # standard deviations of residual within which a likelier kind of source is preferred


def fit_arrivals(heard: Measurement, geometry: Geometry) -> Fix:
    heard = heard._replace(std=torch.hypot(heard.std, heard.path[:, None]))
    absent = ~(heard.log_odds > PRESENT)
    times = heard.times.masked_fill(absent[:, None], math.nan)
    fix = _solve(times, heard.std, geometry.deployment)
    fix, grounded = _prefer_ground(fix, heard, times, geometry)
    fix = _prefer_raised(fix, heard, times, geometry)

    other_peaks, (imprecise, further) = heard.doubt > DOUBT, _vagueness(fix, geometry)
    chance_fit = _stray(fix, heard, geometry)
    status, reason = decide(SearchTests(imprecise, grounded, other_peaks, chance_fit, absent), fix.reason)
    alternative = fix.alternative.where(fix.alternative.isfinite(), heard.rival.where(other_peaks[:, None], further))
    return replace(
        fix,
        position=heard.position.where(has_position(status)[:, None] & fix.position.isnan(), fix.position),
        status=status,
        reason=reason,
        alternative=alternative.where((status == Status.AMBIGUOUS)[:, None], math.nan),
        rejected=~fix.inliers & (status != Status.UNDERDETERMINED)[:, None],
    )


def _solve(times: Tensor, std: Tensor, deployment: Deployment) -> Fix:
    return solve(deployment, arrivals=times, std=std, std_dof=0)


def _prefer_ground(fix: Fix, heard: Measurement, times: Tensor, geometry: Geometry) -> tuple[Fix, Tensor]:
    """Where a level network has no sensor to spare for height, a source on the ground is the likelier answer."""
    ground, chosen = geometry.deployment.ground, torch.zeros_like(fix.ok)
    if ground is None:
        return fix, chosen
    low, high = ground.low.expand_as(chosen), ground.high.expand_as(chosen)
    height, count = fix.position[:, -1], times.isfinite().sum(-1)
    unsure = (count <= geometry.unknowns) | ~fix.ok
    rows = (low.isfinite() & unsure & (count >= 3) & ~((height >= low) & (height <= high))).nonzero()[:, 0]
    if not len(rows):
        return fix, chosen
    some, level = geometry.deployment[rows], ((low + high) / 2)[rows]
    if some.low is not None and some.high is not None:
        level = level.clamp(some.low[:, 2], some.high[:, 2])
    grounded = _solve(times[rows], heard.std[rows], replace(some, height=level))
    allowed = FITS * torch.hypot(heard.std[rows].nanmean(-1), geometry.stated_error[rows])
    chosen[rows] = (
        (grounded.status <= Status.AMBIGUOUS)
        & ~(grounded.noise > allowed)
        & (grounded.inliers.sum(-1) >= fix.inliers[rows].sum(-1))
    )
    vertical = torch.zeros_like(grounded.covariance)
    vertical[:, 2, 2] = ((high - low)[rows] / 2).square()
    grounded = replace(grounded, covariance=grounded.covariance + vertical, alternative=fix.position[rows])
    return _overruled(fix, rows, grounded, chosen[rows]), chosen


def _prefer_raised(fix: Fix, heard: Measurement, times: Tensor, geometry: Geometry) -> Fix:
    """In 2D, a far source above a small array's plane mimics one among its sensors, and is by far the likelier."""
    deployment = geometry.deployment
    if deployment.dims == 3 or deployment.low is not None:
        return fix
    rows = ((geometry.size < HANDHELD) & times.isfinite().any(-1)).nonzero()[:, 0]
    if not len(rows):
        return fix
    some = deployment[rows]
    raised = _solve(times[rows], heard.std[rows], replace(some, sensors=functional.pad(some.sensors, (0, 1))))
    raised = replace(
        raised,
        position=raised.position[:, :2],
        covariance=raised.covariance[:, :2, :2],
        direction=functional.normalize(raised.direction[:, :2], dim=-1),
        alternative=raised.alternative[:, :2],
        elevation_std=torch.full_like(raised.elevation_std, math.nan),
    )
    return _overruled(fix, rows, raised, raised.status == Status.DIRECTION_ONLY)


def _overruled(fix: Fix, rows: Tensor, other: Fix, chosen: Tensor) -> Fix:
    """``fix`` with the ``chosen`` of its ``rows`` taken from ``other``, which holds only those rows."""
    return fix.map(lambda old, new: old.index_copy(0, rows[chosen], new[chosen]), other)


def _vagueness(fix: Fix, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Whether a position is too loose on the map to stand for one place, and a point two deviations from it."""
    covariance, position = fix.covariance.detach().nan_to_num(0, 0, 0), fix.position.detach()
    variance, axis = covariance.diagonal(0, -2, -1)[:, :2].max(-1)
    scale = torch.maximum(geometry.size, (position - geometry.centre).norm(dim=-1))
    vague = variance.sqrt() > VAGUE * scale + DILUTION * geometry.stated_error * geometry.speed
    along = covariance[torch.arange(len(axis), device=axis.device), axis] / variance.sqrt()[:, None]
    return vague, position + 2 * along


def _stray(fix: Fix, heard: Measurement, geometry: Geometry) -> Tensor:
    """Whether arrivals from unsynchronised clocks, or from different sounds, would fit as well."""
    std = heard.std.where(fix.inliers, math.nan).nanmean(-1)
    floor = torch.hypot(std, geometry.stated_error)
    # An onset's std already holds the path's error.
    allowed = geometry.tolerance + 2 * geometry.stated_error + std * torch.where(heard.onset, 1, 3)
    allowed = allowed.where(fix.spare > 1, ONE_SPARE * allowed)
    misfits = fix.residuals.detach().abs()
    elsewhere = heard.elsewhere | (~fix.inliers & (misfits > allowed[:, None] / 2))
    deaf = heard.live & heard.times.isnan() & ~elsewhere
    # If the clocks are to blame, they are off by about as much as the sensors that were left out.
    stray = torch.where(heard.onset, STRAY_ONSET, STRAY_WAVEFORM) * geometry.crossing
    stray = stray.fmin(misfits.where(elsewhere, math.nan).nanmean(-1).where(~heard.onset, math.nan))
    spare = fix.spare + (fix.status == Status.DIRECTION_ONLY)
    log_odds = spare * (stray / floor.fmax(fix.noise)).log()
    log_odds += elsewhere.sum(-1) * torch.where(heard.onset, ELSEWHERE_ONSET, ELSEWHERE_WAVEFORM).log() + deaf.sum(
        -1
    ) * math.log(DEAF_ODDS)
    return ((elsewhere | deaf).any(-1) & (log_odds < math.log(SYNCHRONISED_ODDS))) | (fix.noise > allowed)
