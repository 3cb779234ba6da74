"""One event says little about its noise; a table of events from the same sensors says much."""

import math

import torch

from tdoanet.solvers.fix import Fix, Status

FEWEST_EVENTS = 5
MOST_EVENTS = 2000  # more change nothing that matters
MOST_DOF = 50.0  # real events are never all alike


def pool_noise(fix: Fix) -> tuple[float, float] | None:
    """The noise that a batch of events share, as ``(std, std_dof)`` for a second call to `solve`.

    ``fix`` comes from a call without ``std``. The result is one arrival's noise in seconds (a pair's is √2 times that),
    or None if too few events have a measurement to spare.

    Each event's variance is taken to be drawn from a scaled inverse χ² distribution, so that its estimate from ν spare
    measurements is std² times F(ν, std_dof). Both numbers are fitted by maximum likelihood. Where the events' noise
    differs widely, ``std_dof`` is small and each event's own residuals still decide.
    """
    usable = ((fix.noise > 0) & (fix.status != Status.INCONSISTENT.value)).flatten()
    every = max(1, int(usable.sum()) // MOST_EVENTS)
    variance, spare = (values.flatten()[usable][::every].cpu().double() for values in (fix.noise**2, fix.spare))
    if len(variance) < FEWEST_EVENTS:
        return None
    most = min(MOST_DOF, float(spare.sum()) / 2)
    dof = torch.logspace(0, math.log10(most), 24, dtype=torch.float64).unsqueeze(1)
    pooled = variance.median().expand_as(dof)
    for _ in range(40):  # the likelihood's fixed point, for each dof at once
        weights = (spare + dof) / (spare * variance + dof * pooled)
        pooled = pooled * (weights * spare * variance).sum(1, keepdim=True) / spare.sum()
    total = (spare + dof) / 2
    likelihood = total.lgamma() - (dof / 2).lgamma() + dof / 2 * (dof * pooled).log()
    best = (likelihood - total * (spare * variance + dof * pooled).log()).sum(1).argmax()
    return math.sqrt(pooled[best]), float(dof[best])
