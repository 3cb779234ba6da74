"""What every solver returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.solvers.status import Reason, Status, status_of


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
        status: ``(...)`` integers of `Status`. It follows from ``reason``.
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
    status: Tensor = field(init=False)
    rejected: Tensor
    noise: Tensor
    spare: Tensor
    reason: Tensor
    time: Tensor
    azimuth_std: Tensor
    elevation_std: Tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", status_of(self.reason))

    @property
    def ok(self) -> Tensor:
        """``(...)``, true where the status is ``OK``."""
        return self.status == Status.OK.value

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that it is made from."""
        return {name: values for name, values in vars(self).items() if name != "status"}

    def in_the_plane(self) -> Self:
        """Without z, for sensors that were given no heights."""
        return replace(
            self,
            position=self.position[..., :2],
            covariance=self.covariance[..., :2, :2],
            direction=functional.normalize(self.direction[..., :2], dim=-1),
            alternative=self.alternative[..., :2],
            elevation_std=torch.full_like(self.elevation_std, math.nan),
        )

    def map(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """``change`` applied to each field, and to the same field of any ``others``."""
        fields = zip(*(fix.tensors.values() for fix in (self, *others)), strict=True)
        return type(self)(*(change(*values) for values in fields))


@dataclass(frozen=True)
class FixRows(Fix):
    """Fixes with one batch axis. ``fixes[rows]`` picks some, as a mask or by number."""

    def __len__(self) -> int:
        return len(self.reason)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self.map(lambda values: values[rows])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The rows of one or more, in turn. Those that have fewer sensors are filled up with NaN, false or -1."""

        def joined(*fields: Tensor) -> Tensor:
            if fields[0].ndim == 1:
                return torch.cat(fields)
            width = max(values.shape[-1] for values in fields)
            fill = math.nan if fields[0].is_floating_point() else 0 if fields[0].dtype == torch.bool else -1
            return torch.cat([functional.pad(values, (0, width - values.shape[-1]), value=fill) for values in fields])

        return parts[0].map(joined, *parts[1:]) if len(parts) > 1 else parts[0]


def unanswered(batch: tuple[int, ...], dims: int, size: int, sensors: int, device: torch.device) -> Fix:
    def full(value: float, *tail: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.full(batch + tail, value, dtype=dtype, device=device)

    return Fix(
        **{name: full(math.nan, dims) for name in ("position", "direction", "alternative")},
        **{name: full(math.nan) for name in ("noise", "time", "azimuth_std", "elevation_std")},
        covariance=full(math.nan, dims, dims),
        residuals=full(math.nan, size),
        inliers=full(0, size, dtype=torch.bool),
        rejected=full(0, sensors, dtype=torch.bool),
        reason=full(Reason.TOO_FEW_SENSORS.value, dtype=torch.int64),
        spare=full(0, dtype=torch.int64),
    )
