"""What the residuals of many events show, and one event's cannot: clocks that drift apart, or a survey that is off.

With one or two sensors to spare, a fit now and then hides such an error by chance, and gets a small ellipse. The events
just before it came through the same clocks, so their typical residual is the least that its own noise can be.
"""

import logging
import math
import statistics
from collections import deque

import polars as pl
import torch

from tdoanet.localize.fit import UNRELATED
from tdoanet.model import Deployment
from tdoanet.model.medium import WORST_PATH
from tdoanet.model.propagation import rays
from tdoanet.solvers import Fix

log = logging.getLogger(__name__)

RECENT = 9  # events whose median stands for the present: enough that a few echoes do not move it
GROWTH = 3.0  # times the first events' residuals: medians of RECENT seldom differ this much by chance
# Drifting clocks err alike in all recent events, which so measure only a few errors. This is the root of the 95% point
# of F(2, 3) over that of χ²(2) / 2: what a noise that is known from three numbers must be widened by.
FEW_CLOCKS = 1.8
# Where most events fit no position, the clocks are not to be trusted, and a fit must beat chance by these odds instead.
UNSYNCHRONISED_ODDS = 1e4
SPREADS = ("std_x", "std_y", "std_z", "ellipse_major", "ellipse_minor", "azimuth_std", "elevation_std")


def residual_columns(fix: Fix, deployment: Deployment) -> pl.DataFrame:
    """What `DriftMonitor` reads of each fix ``(windows,)`` or ``(windows, sources)``, in seconds.

    ``_noise`` is one arrival's error as the residuals show it, ``_allowed`` what the paths would explain, and
    ``_assumed`` the noise that alone would give the horizontal variance that the fix has.
    """
    fix = fix.map(lambda field: field.detach()[:, None] if fix.status.ndim == 1 else field.detach())
    sensors, speed = deployment.sensors.detach(), deployment.speed.detach()[..., None]
    vectors, ranges = rays(fix.position[..., None, :], sensors)
    used = fix.inliers[..., None]
    bearings = (vectors / ranges[..., None])[..., :2] * used
    bearings = (bearings - bearings.sum(-2, True) / used.sum(-2, True)) * used
    dilution = torch.linalg.inv_ex(bearings.mT @ bearings).inverse.diagonal(0, -2, -1).sum(-1)
    variance = fix.covariance.diagonal(0, -2, -1)[..., :2].sum(-1)
    allowed = (WORST_PATH * (sensors.amax(-2) - sensors.amin(-2)).norm() / speed).expand_as(variance)
    # The divisor is the root of the median of χ² over its degrees of freedom, which makes a median of these unbiased.
    noise = fix.noise / (1 - 2 / (9 * fix.spare.clamp(min=1))) ** 1.5
    columns = {"_noise": noise, "_allowed": allowed, "_assumed": (variance / dilution).sqrt() / speed}
    return pl.DataFrame({name: values.flatten().cpu().numpy() for name, values in columns.items()})


class DriftMonitor:
    """Judges rows, which come in order of time, by what the recent ones show: it widens error bars, or withholds."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=RECENT)
        self.failed: deque[bool] = deque(maxlen=RECENT)
        self.first: float | None = None
        self.is_drifting = False

    def __call__(self, rows: pl.DataFrame) -> pl.DataFrame:
        """``rows`` without the columns of `residual_columns`."""
        factors = [self._factor(*row) for row in rows.select("_noise", "_allowed", "_assumed", "time").iter_rows()]
        widened = (pl.col(SPREADS) * pl.Series(factors, dtype=pl.Float64)).round_sig_figs(5)
        tested = rows.select("status", "_noise", "_allowed", "spare").iter_rows()
        withheld = pl.Series([self._is_chance(*row) for row in tested], dtype=pl.Boolean)
        verdict = (
            pl.when(withheld).then(pl.lit(value, rows.schema[name])).otherwise(name).alias(name)
            for name, value in (("status", "inconsistent"), ("reason", "chance_fit"))
        )
        return rows.with_columns(widened, *verdict).drop("_noise", "_allowed", "_assumed")

    def _is_chance(self, status: str, noise: float, allowed: float, spare: int) -> bool:
        """Whether an ``ok`` is one of the few chance fits that any run on unsynchronised clocks has."""
        is_doubted = sum(self.failed) > max(1, len(self.failed) / 2)
        if status != "underdetermined":
            self.failed.append(status == "inconsistent")
        if not (is_doubted and status == "ok"):
            return False
        return not (spare and noise * UNSYNCHRONISED_ODDS ** (1 / spare) < UNRELATED * allowed / WORST_PATH)

    def _factor(self, noise: float, allowed: float, assumed: float, time: float | None) -> float:
        if math.isfinite(noise):
            self.recent.append(noise)
        if 2 * len(self.recent) < RECENT:
            return 1.0
        typical = statistics.median(self.recent)
        self.first = typical if self.first is None else self.first
        if typical > max(GROWTH * self.first, allowed / GROWTH) and not self.is_drifting:
            self.is_drifting = True
            log.warning(
                f"By {time or 0:.0f} s the residuals have grown from {self.first:.2g} s to {typical:.2g} s, as they do "
                "when clocks drift apart. The ellipses are widened to match. `tdoanet calibrate` finds the clocks."
            )
        least = typical * (FEW_CLOCKS if self.is_drifting else 1)
        return least / assumed if least > assumed > 0 else 1.0
