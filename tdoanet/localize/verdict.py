"""From what was heard to a `Fix`.

The solver judges the arrivals that it is given. But a search over every position and every peak finds some arrivals
that fit in any recording, so things that only the search knows can still take ``OK`` away: whether there was a
source at all, whether other peaks point elsewhere, and how many sensors had to be left out to make the rest agree.
"""

import math
from dataclasses import fields, replace

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.localize.layout import Layout
from tdoanet.localize.listening import Heard
from tdoanet.localize.search import DOUBT
from tdoanet.solvers import Fix, Status, solve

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


def judge(heard: Heard, layout: Layout) -> Fix:
    heard = heard._replace(std=torch.hypot(heard.std, heard.path[:, None]))
    times = heard.times.where((heard.log_odds > PRESENT)[:, None], math.nan)
    fix = _solve(times, heard.std, layout, None if layout.bounds is None else layout.box)
    for prefer in (_prefer_ground, _prefer_raised):
        fix = prefer(fix, heard, times, layout)

    rivalled, (vague, further) = heard.doubt > DOUBT, _vagueness(fix, layout)
    doubtful = fix.ok & (rivalled | vague)
    stray = (fix.status <= Status.DIRECTION_ONLY) & _stray(fix, heard, layout)
    status = fix.status.masked_fill(doubtful, Status.AMBIGUOUS).masked_fill(stray, Status.INCONSISTENT)
    alternative = heard.rival.where(rivalled[:, None], further).where(doubtful[:, None], fix.alternative)
    return replace(
        fix,
        position=heard.position.where(stray[:, None] & fix.position.isnan(), fix.position),
        status=status,
        alternative=alternative.where((status == Status.AMBIGUOUS)[:, None], math.nan),
        rejected=~fix.inliers & (status != Status.UNDERDETERMINED)[:, None],
    )


def _solve(times: Tensor, std: Tensor, layout: Layout, box: Tensor | None) -> Fix:
    return solve(
        layout.sensors,
        speed=layout.speed,
        arrivals=times,
        std=torch.hypot(std, layout.stated_error[:, None]),
        std_dof=0,
        height=layout.height,
        bounds=None if box is None else (box[0], box[1]),
    )


def _prefer_ground(fix: Fix, heard: Heard, times: Tensor, layout: Layout) -> Fix:
    """Where a level network has no sensor to spare for height, a source on the ground is the likelier answer."""
    low, high = layout.ground.unbind(-1)
    height, count = fix.position[:, -1], times.isfinite().sum(-1)
    unsure = (count <= layout.unknowns) | ~fix.ok
    rows = (low.isfinite() & unsure & (count >= 3) & ~((height >= low) & (height <= high))).nonzero()[:, 0]
    if not len(rows):
        return fix
    some = layout[rows]
    box = some.box
    level = some.ground.mean(-1).clamp(box[0, :, 2], box[1, :, 2])
    grounded = _solve(times[rows], heard.std[rows], replace(some, height=level), None if some.bounds is None else box)
    allowed = FITS * torch.hypot(heard.std[rows].nanmean(-1), some.stated_error)
    fits = (
        (grounded.status <= Status.AMBIGUOUS)
        & ~(grounded.noise > allowed)
        & (grounded.inliers.sum(-1) >= fix.inliers[rows].sum(-1))
    )
    free = fix.position[rows]
    vertical = torch.zeros_like(grounded.covariance)
    vertical[:, 2, 2] = ((high - low)[rows] / 2).square()
    grounded = replace(
        grounded,
        covariance=grounded.covariance + vertical,
        alternative=free.where(free.isfinite(), heard.rival[rows]),
        status=torch.full_like(grounded.status, Status.AMBIGUOUS),
    )
    return _overruled(fix, rows, grounded, fits)


def _prefer_raised(fix: Fix, heard: Heard, times: Tensor, layout: Layout) -> Fix:
    """In 2D, a far source above a small array's plane mimics one among its sensors, and is by far the likelier."""
    rows = ((layout.size < HANDHELD) & times.isfinite().any(-1)).nonzero()[:, 0]
    if layout.sensors.shape[-1] == 3 or layout.bounds is not None or not len(rows):
        return fix
    some, used = layout[rows], times[rows].isfinite()
    # A plane wave's arrivals are linear in the sensors' places, with a slope that shrinks as the source rises.
    design = functional.pad((some.centre[:, None] - some.sensors) / some.size[:, None, None], (0, 1), value=1.0)
    design, arrivals = design * used[..., None], (times[rows].nan_to_num() / some.crossing[:, None])[..., None]
    slope = torch.linalg.pinv(design) @ arrivals
    residuals = (arrivals - design @ slope)[..., 0].detach() * some.crossing[:, None]
    fits = ~(residuals.abs() > FITS * heard.std[rows]).any(-1) & (torch.linalg.matrix_rank(design) == 3)
    unknown = torch.full_like(fix.position[rows], math.nan)
    raised = Fix(
        position=unknown,
        covariance=unknown[..., None].expand(-1, 2, 2),
        direction=functional.normalize(slope[:, :2, 0], dim=-1),
        alternative=unknown,
        residuals=residuals.where(used, math.nan),
        inliers=used,
        status=torch.full_like(rows, Status.DIRECTION_ONLY),
        rejected=~used,
        noise=(residuals.square().sum(-1) / (used.sum(-1) - 3)).sqrt().where(used.sum(-1) > 3, math.nan),
        spare=used.sum(-1) - 3,
    )
    return _overruled(fix, rows, raised, fits)


def _overruled(fix: Fix, rows: Tensor, other: Fix, chosen: Tensor) -> Fix:
    """``fix`` with the ``chosen`` of its ``rows`` taken from ``other``, which holds only those rows."""
    names = (field.name for field in fields(Fix))
    return Fix(*(getattr(fix, name).index_copy(0, rows[chosen], getattr(other, name)[chosen]) for name in names))


def _vagueness(fix: Fix, layout: Layout) -> tuple[Tensor, Tensor]:
    """Whether a position is too loose on the map to stand for one place, and a point two deviations from it."""
    covariance, position = fix.covariance.detach().nan_to_num(0, 0, 0), fix.position.detach()
    variance, axis = covariance.diagonal(0, -2, -1)[:, :2].max(-1)
    scale = torch.maximum(layout.size, (position - layout.centre).norm(dim=-1))
    vague = variance.sqrt() > VAGUE * scale + DILUTION * layout.stated_error * layout.speed.detach()
    along = covariance[torch.arange(len(axis), device=axis.device), axis] / variance.sqrt()[:, None]
    return vague, position + 2 * along


def _stray(fix: Fix, heard: Heard, layout: Layout) -> Tensor:
    """Whether arrivals from unsynchronised clocks, or from different sounds, would fit as well."""
    std = heard.std.where(fix.inliers, math.nan).nanmean(-1)
    floor = torch.hypot(std, layout.stated_error)
    # An onset's std already holds the path's error.
    allowed = layout.tolerance + 2 * layout.stated_error + std * torch.where(heard.onset, 1, 3)
    allowed = allowed.where(fix.spare > 1, ONE_SPARE * allowed)
    misfits = fix.residuals.detach().abs()
    elsewhere = heard.elsewhere | (~fix.inliers & (misfits > allowed[:, None] / 2))
    deaf = heard.live & heard.times.isnan() & ~elsewhere
    # If the clocks are to blame, they are off by about as much as the sensors that were left out.
    stray = torch.where(heard.onset, STRAY_ONSET, STRAY_WAVEFORM) * layout.crossing
    stray = stray.fmin(misfits.where(elsewhere, math.nan).nanmean(-1).where(~heard.onset, math.nan))
    spare = fix.spare + (fix.status == Status.DIRECTION_ONLY)
    log_odds = spare * (stray / floor.fmax(fix.noise)).log()
    log_odds += elsewhere.sum(-1) * torch.where(heard.onset, ELSEWHERE_ONSET, ELSEWHERE_WAVEFORM).log() + deaf.sum(
        -1
    ) * math.log(DEAF_ODDS)
    return ((elsewhere | deaf).any(-1) & (log_odds < math.log(SYNCHRONISED_ODDS))) | (fix.noise > allowed)
