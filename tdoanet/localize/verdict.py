"""From what was heard to a `Fix`.

The solver judges the arrivals that it is given. But a search over every position and every peak finds some arrivals
that fit in any recording, so three things that only the search knows can still take ``OK`` away: whether there was a
source at all, whether other peaks point elsewhere, and how many sensors had to be left out to make the rest agree.
"""

import math
from dataclasses import fields, replace

import torch
from torch import Tensor

from tdoanet.localize.layout import Layout
from tdoanet.localize.listening import DOUBT, Heard
from tdoanet.solvers import Fix, Status, solve

PRESENT = 5.0  # log odds of a source against unrelated channels, below which a window is empty
# The residual of an arrival that has nothing to do with the others, as a share of the time to cross the array. Onsets
# may come from any other sound; a waveform is the same sound, on a clock that may be only a little off.
STRAY_ONSET, STRAY_WAVEFORM = 0.3, 0.1
# That a synchronised sensor hears the sound clearly but at the wrong time. An echo has an onset, but seldom coheres.
ELSEWHERE_ONSET, ELSEWHERE_WAVEFORM = 0.02, 0.004
DEAF_ODDS = 0.3  # that a working sensor does not hear it
SYNCHRONISED_ODDS = 5.0  # needed against stray arrivals, once a sensor is left out
GROUND_FIT = 2.0  # standard deviations of residual within which a source on the ground fits


def judge(heard: Heard, layout: Layout) -> Fix:
    times = heard.times.where((heard.log_odds > PRESENT)[:, None], math.nan)
    fix = _solve(times, heard.std, layout, None if layout.bounds is None else layout.box)
    fix = _prefer_ground(fix, heard, times, layout)

    doubtful = fix.ok & (heard.doubt > DOUBT)
    stray = (fix.status <= Status.DIRECTION_ONLY) & _stray(fix, heard, layout)
    status = fix.status.masked_fill(doubtful, Status.AMBIGUOUS).masked_fill(stray, Status.INCONSISTENT)
    alternative = heard.rival.where(doubtful[:, None], fix.alternative)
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
    allowed = GROUND_FIT * torch.hypot(heard.std[rows].nanmean(-1), some.stated_error)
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
    return Fix(*(getattr(fix, f.name).index_copy(0, rows[fits], getattr(grounded, f.name)[fits]) for f in fields(Fix)))


def _stray(fix: Fix, heard: Heard, layout: Layout) -> Tensor:
    """Whether arrivals from unsynchronised clocks, or from different sounds, would fit as well."""
    floor = torch.hypot(heard.std.where(fix.inliers, math.nan).nanmean(-1), layout.stated_error)
    allowed = layout.tolerance + floor + layout.stated_error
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
