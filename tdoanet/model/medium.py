"""What is taken for granted where the user states nothing: the medium's errors, and that sources are near the ground.

The errors act like a move of the source, so a fit's residuals show little of them, and its covariance carries them.

A wide, level network hardly sees height. Without a prior, echoes fit a source high in the air, and every source has a
mirror image underground.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

RADIO = 1e8  # m/s: a faster signal is a radio wave, in air, ice or a cable
SPEED_GUESS = 0.03  # the error of a first guess of the speed of sound, as a share of it: 17 °C in air
OUTDOORS = 8.0  # m of RMS radius: few rooms hold a wider array
# Wind, temperature and bent paths shift an arrival by up to about this share of the array's width.
# An event's own residuals then say how much of it is really there.
WORST_PATH = 0.012
# A survey by hand is off by about these metres, or on a small frame by this share of its width.
HAND_SURVEY, FRAME_SURVEY = 0.05, 0.02
WIDE = 30.0  # m: a smaller array may hang on a ceiling or a mast, and tells nothing of where the ground is
LEVEL = 0.3  # of its width: the most that the heights of a level network differ
MARGIN = 0.05  # of its width: how far above or below a level network's sensors most sources are
RELIEF = 0.25  # of its width: how far the ground may fall below the lowest sensor
LEAST_FALL, RADIO_FALL = 20.0, 100.0  # m: the limits on that. A radio network's width says little of its relief


class PathErrors(NamedTuple):
    """Standard deviations, each as a share of the speed or of the path's length."""

    speed: Tensor
    wind: Tensor  # along each horizontal axis; in water, the current
    path: Tensor  # what bending, detours and a tape measure's error add to each path, independently

    def shared_effects(self, ranges: Tensor, sensors: Tensor) -> Tensor:
        """``(3, ...)``: the lengths that the speed's error, and the wind's along x and y, add to paths of these ranges.

        ``sensors`` has the coordinates on its first axis.
        """
        return torch.cat([(self.speed * ranges).unsqueeze(0), self.wind * sensors[:2]])


# The speeds, in metres a second, at which one medium gives way to the next in the table below.
_SPEEDS = (250.0, 400.0, 1350.0, 1650.0, RADIO)
_UNKNOWN = (0.0, 0.0, 0.0)
_ERRORS = {  # for an array within OUTDOORS, and for a wider one
    "slower than air": (_UNKNOWN, _UNKNOWN),
    # 2 °C is 0.35% of the speed. A draught is about 0.1 m/s, and the wind at a few metres' height 2.5 m/s an axis.
    "air": ((3.5e-3, 3e-4, 5e-3), (3.5e-3, 7e-3, 3e-3)),
    "between air and water": (_UNKNOWN, _UNKNOWN),
    # 2 °C or 5 parts of salt in a thousand are 0.4% of the speed. Currents are about 0.3 m/s.
    "water": ((4e-3, 2e-4, 5e-3), (4e-3, 2e-4, 1e-3)),
    "solids": (_UNKNOWN, _UNKNOWN),
    # The air slows radio by 3 parts in 10,000 at sea level, and by less higher up.
    "radio": ((3e-4, 0.0, 0.0), (3e-4, 0.0, 1e-4)),
}


def is_above_ground(speed: Tensor) -> Tensor:
    """Whether a signal of this speed travels through the air, so that its source cannot lie deep below the sensors."""
    return (speed < 1000) | (speed > RADIO)


def worst_error(width: Tensor) -> Tensor:
    """An arrival's standard deviation from the medium and the survey, at worst, as a share of the array's ``width``."""
    return (HAND_SURVEY / width).clamp_(max=FRAME_SURVEY).square_().add_(WORST_PATH**2).sqrt_()


def typical_errors(speed: Tensor, radius: Tensor) -> PathErrors:
    """For the medium that has this ``speed``, and sensors at this RMS distance from their centre."""
    edges, table = (_table.__wrapped__ if torch.compiler.is_compiling() else _table)(speed.device)
    row = torch.bucketize(speed.detach().contiguous(), edges)
    return PathErrors(*table[row, (radius > OUTDOORS).long()].unbind(-1))


@cache
@torch.inference_mode(False)  # cached tensors must also serve later calls that need gradients
def _table(device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.tensor(rows, dtype=torch.float64, device=device) for rows in (_SPEEDS, [*_ERRORS.values()]))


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
        fall = fall.where(speed < RADIO, fall.clamp(max=RADIO_FALL))
        margin = (MARGIN * width).where(wide & (highest - lowest < LEVEL * width), math.inf)
        floor = torch.where(wide & is_above_ground(speed), lowest - fall, -math.inf)
        return cls(floor, lowest - margin, highest + margin, margin)

    def log_prior(self, heights: Tensor, blur: Tensor) -> Tensor:
        """For ``(..., points)`` heights that are each known to within ``(...)`` metres. It is 0 near the ground."""
        beyond = heights - heights.clamp(self.low[..., None], self.high[..., None])
        return -(beyond / (self.scale + blur)[..., None]).square().log1p()
