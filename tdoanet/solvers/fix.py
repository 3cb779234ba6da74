"""What every solver returns."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Status(IntEnum):
    """What the measurements say about one event."""

    OK = 0  # one position, within its covariance
    AMBIGUOUS = 1  # two separate positions fit
    DIRECTION_ONLY = 2  # the direction is known, the range is not
    UNDERDETERMINED = 3  # too few usable sensors, or a geometry that cannot tell
    INCONSISTENT = 4  # no position explains the measurements
    NOT_CONVERGED = 5  # the optimizer ran out of iterations


@dataclass(frozen=True)
class Fix:
    """Positions and what is known about them. The leading axes are the batch's.

    Attributes:
        position: ``(..., dims)`` metres. NaN where the status is ``DIRECTION_ONLY`` or ``UNDERDETERMINED``.
        covariance: ``(..., dims, dims)`` metres². Infinite where the noise is neither given nor measurable, and NaN
            where the position is.
        direction: ``(..., dims)``, the unit vector from the centre of the sensors that heard the event.
        alternative: ``(..., dims)``, a second position that fits as well, else NaN.
        residuals: ``(..., measurements)`` seconds, measured minus fitted. NaN for a missing measurement.
        inliers: ``(..., measurements)``, false for a measurement that was missing or rejected.
        status: ``(...)`` integers of `Status`.
        rejected: ``(..., sensors)``, true for a sensor that had measurements, none of which was kept.
        noise: ``(...)`` seconds, one arrival's standard deviation as the residuals show it. NaN with none to spare.
        spare: ``(...)``, how many more independent measurements were kept than the position needs.
    """

    position: Tensor
    covariance: Tensor
    direction: Tensor
    alternative: Tensor
    residuals: Tensor
    inliers: Tensor
    status: Tensor
    rejected: Tensor
    noise: Tensor
    spare: Tensor

    @property
    def ok(self) -> Tensor:
        """``(...)``, true where the status is ``OK``."""
        return self.status == Status.OK.value
