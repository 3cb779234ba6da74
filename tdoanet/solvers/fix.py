"""What every solver returns, and its status.

Each test names the events that fail it. An event's reason is the gravest test that it fails, and its status follows
from its reason. So no step can set a status or clear a doubt: it can only add a test, through `decide`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

NO_AZIMUTH = 45.0  # degrees of standard deviation, at which the 95% interval is half the compass


class Status(IntEnum):
    """What the measurements say about one event."""

    OK = 0  # one position, within its covariance
    AMBIGUOUS = 1  # two separate positions fit
    DIRECTION_ONLY = 2  # the direction is known, the range is not
    UNDERDETERMINED = 3  # too few usable sensors, or a geometry that cannot tell
    INCONSISTENT = 4  # no position explains the measurements
    NOT_CONVERGED = 5  # the optimizer ran out of iterations
    COASTING = 6  # a track's guess, with no measurement near its time


class Reason(IntEnum):
    """Why an event has its status, from the mildest to the gravest."""

    NONE = 0
    NOISE_UNKNOWN = auto()  # the position has no error bar: the noise was not given, and no measurement is spare
    IMPRECISE = auto()  # the ellipse is too large to stand for one place
    UNCHECKED = auto()  # no measurement is spare, and the waveforms do not show that the sensors heard one sound
    MOVING = auto()  # the source moved too far while its sound lasted
    SECOND_POSITION = auto()  # the same arrivals fit another position too
    OTHER_PEAKS = auto()  # other peaks of the same pairs point elsewhere
    ITERATIONS = auto()  # the optimizer stopped short of the minimum
    FAR_SOURCE = auto()  # a plane wave fits as well
    PAUSE = auto()  # the track's source was not heard near this time
    CHANCE_FIT = auto()  # so many sensors were left out that unrelated arrivals would fit as well
    DEPLOYMENT = auto()  # the events show that the deployment is wrong as a whole
    GEOMETRY = auto()  # the sensors cannot see a move of the source in some direction
    MISFIT = auto()  # the residuals are more than noise can explain
    OPEN_LOOPS = auto()  # the delays do not add up round loops of sensors
    TOO_FEW_SENSORS = auto()  # fewer heard the event than it has unknowns
    COMMON_MODE = auto()  # what the channels share reached them by wire, all at once
    NO_SIGNAL = auto()  # the channels share no more than chance would give
    NO_TRACK = auto()  # the event fits no track, and too few like it follow to start one


STATUS = {
    **dict.fromkeys([Reason.NONE, Reason.NOISE_UNKNOWN], Status.OK),
    **dict.fromkeys([Reason.IMPRECISE, Reason.UNCHECKED, Reason.SECOND_POSITION, Reason.OTHER_PEAKS], Status.AMBIGUOUS),
    Reason.MOVING: Status.AMBIGUOUS,
    Reason.ITERATIONS: Status.NOT_CONVERGED,
    Reason.FAR_SOURCE: Status.DIRECTION_ONLY,
    Reason.PAUSE: Status.COASTING,
    **dict.fromkeys([Reason.CHANCE_FIT, Reason.DEPLOYMENT, Reason.MISFIT, Reason.OPEN_LOOPS], Status.INCONSISTENT),
    **dict.fromkeys(
        [Reason.GEOMETRY, Reason.TOO_FEW_SENSORS, Reason.COMMON_MODE, Reason.NO_SIGNAL, Reason.NO_TRACK],
        Status.UNDERDETERMINED,
    ),
}
_STATUSES = torch.tensor([STATUS[reason].value for reason in Reason], device="cpu")


def status_of(reason: Tensor) -> Tensor:
    return _STATUSES.to(reason.device).take(reason)


def decide(reason: Tensor, **failed: Tensor | None) -> Tensor:
    """The gravest of ``reason`` and these tests. Each is a mask named after its `Reason`, or None if none fail it."""
    for name, mask in failed.items():
        if mask is not None:
            reason = torch.maximum(reason, mask * Reason[name.upper()].value)
    return reason


def has_position(status: Tensor) -> Tensor:
    return (status != Status.DIRECTION_ONLY.value) & (status != Status.UNDERDETERMINED.value)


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
        alternative_azimuth: ``(...)`` degrees from +x to +y of another direction that fits as well, else NaN.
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
    alternative_azimuth: Tensor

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
        """Without z, for sensors that were given no heights. A source overhead then has no direction."""
        is_overhead = (self.status == Status.DIRECTION_ONLY.value) & (self.azimuth_std > NO_AZIMUTH)
        return replace(
            self,
            reason=decide(self.reason, geometry=is_overhead),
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
        **{name: full(math.nan) for name in ("noise", "time", "azimuth_std", "elevation_std", "alternative_azimuth")},
        covariance=full(math.nan, dims, dims),
        residuals=full(math.nan, size),
        inliers=full(0, size, dtype=torch.bool),
        rejected=full(0, sensors, dtype=torch.bool),
        reason=full(Reason.TOO_FEW_SENSORS.value, dtype=torch.int64),
        spare=full(0, dtype=torch.int64),
    )
