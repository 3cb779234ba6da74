"""What every solver returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tdoanet.solvers.status import Status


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
        reason: ``(...)`` integers of `Reason`: why the status is not ``OK``, or why an ``OK`` has no error bar.
        time: ``(...)`` seconds on the arrivals' clock at which the source emitted or, if there is only a direction, at
            which its wave passed the array's centre. NaN from delays, which do not tell.
        azimuth_std, elevation_std: ``(...)`` degrees, the errors of ``direction``. The elevation's is NaN in 2D.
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
    reason: Tensor
    time: Tensor
    azimuth_std: Tensor
    elevation_std: Tensor

    @property
    def ok(self) -> Tensor:
        """``(...)``, true where the status is ``OK``."""
        return self.status == Status.OK.value

    def map(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """``change`` applied to each field, and to the same field of any ``others``."""
        fields = zip(*(vars(fix).values() for fix in (self, *others)), strict=True)
        return type(self)(*(change(*values) for values in fields))
