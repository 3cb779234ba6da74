"""The prior on a source's height: most sources are near the ground that a wide, level network stands on.

Such a network hardly sees height. Without a prior, echoes fit a source high in the air, and every source has a mirror
image underground.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.model.medium import is_above_ground

WIDE = 30.0  # m: a smaller array may hang on a ceiling or a mast, and tells nothing of where the ground is
LEVEL = 0.3  # of its width: the most that the heights of a level network differ
MARGIN = 0.05  # of its width: how far above or below a level network's sensors most sources are
RELIEF = 0.25  # of its width: how far the ground may fall below the lowest sensor
LEAST_FALL, RADIO_FALL = 20.0, 100.0  # m: the limits on that. A radio network's width says little of its relief


class Ground(NamedTuple):
    """Heights in metres. Each is infinite where the sensors tell nothing of the ground."""

    floor: Tensor  # no source in the air is below it
    low: Tensor  # most sources lie between low and high
    high: Tensor
    scale: Tensor  # of the prior's Cauchy tails beyond those

    @classmethod
    def under(cls, sensors: Tensor, speed: Tensor) -> "Ground":
        """From ``(..., sensors, 3)`` positions, in which absent sensors are NaN."""
        least = sensors.detach().nan_to_num(math.inf).amin(-2)
        most = sensors.detach().nan_to_num(-math.inf).amax(-2)
        width, lowest, highest = (most - least)[..., :2].norm(dim=-1), least[..., 2], most[..., 2]
        wide = (width >= WIDE) & width.isfinite()
        fall = (RELIEF * width).clamp(min=LEAST_FALL)
        fall = fall.where(speed < 10_000, fall.clamp(max=RADIO_FALL))
        margin = (MARGIN * width).where(wide & (highest - lowest < LEVEL * width), math.inf)
        floor = torch.where(wide & is_above_ground(speed), lowest - fall, -math.inf)
        return cls(floor, lowest - margin, highest + margin, margin)

    def log_prior(self, heights: Tensor, blur: Tensor) -> Tensor:
        """For ``(..., points)`` heights that are each known to within ``(...)`` metres. It is 0 near the ground."""
        beyond = heights - heights.clamp(self.low[..., None], self.high[..., None])
        return -(beyond / (self.scale + blur)[..., None]).square().log1p()
