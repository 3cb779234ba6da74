"""The status of a fix or of a track's row, and its reason.

Each test names the events that fail it. An event's reason is the gravest test that it fails, and its status follows
from its reason. So no step can set a status or clear a doubt: it can only add a test, through `decide`.
"""

from enum import IntEnum

import torch
from torch import Tensor


class Status(IntEnum):
    """What the measurements say about one event."""

    OK = 0  # one position, within its covariance
    AMBIGUOUS = 1  # two separate positions fit
    DIRECTION_ONLY = 2  # the direction is known, the range is not
    UNDERDETERMINED = 3  # too few usable sensors, or a geometry that cannot tell
    INCONSISTENT = 4  # no position explains the measurements
    NOT_CONVERGED = 5  # the optimizer ran out of iterations


class Reason(IntEnum):
    """Why an event has its status, from the mildest to the gravest."""

    NONE = 0
    NOISE_UNKNOWN = 1  # the position has no error bar: the noise was not given, and no measurement is spare
    IMPRECISE = 2  # the ellipse is too large to stand for one place
    UNCHECKED = 3  # no measurement is spare, and the waveforms do not show that the sensors heard one sound
    SECOND_POSITION = 4  # the same arrivals fit another position too
    OTHER_PEAKS = 5  # other peaks of the same pairs point elsewhere
    ITERATIONS = 6  # the optimizer stopped short of the minimum
    FAR_SOURCE = 7  # a plane wave fits as well
    CHANCE_FIT = 8  # so many sensors were left out that unrelated arrivals would fit as well
    GEOMETRY = 9  # the sensors cannot see a move of the source in some direction
    MISFIT = 10  # the residuals are more than noise can explain
    OPEN_LOOPS = 11  # the delays do not add up round loops of sensors
    TOO_FEW_SENSORS = 12  # fewer heard the event than it has unknowns
    COMMON_MODE = 13  # what the channels share reached them by wire, all at once
    NO_SIGNAL = 14  # the channels share no more than chance would give
    NO_TRACK = 15  # the event fits no track, and too few like it follow to start one


STATUS = {
    **dict.fromkeys([Reason.NONE, Reason.NOISE_UNKNOWN], Status.OK),
    **dict.fromkeys([Reason.IMPRECISE, Reason.UNCHECKED, Reason.SECOND_POSITION, Reason.OTHER_PEAKS], Status.AMBIGUOUS),
    Reason.ITERATIONS: Status.NOT_CONVERGED,
    Reason.FAR_SOURCE: Status.DIRECTION_ONLY,
    **dict.fromkeys([Reason.CHANCE_FIT, Reason.MISFIT, Reason.OPEN_LOOPS], Status.INCONSISTENT),
    **dict.fromkeys(
        [Reason.GEOMETRY, Reason.TOO_FEW_SENSORS, Reason.COMMON_MODE, Reason.NO_SIGNAL, Reason.NO_TRACK],
        Status.UNDERDETERMINED,
    ),
}
_STATUSES = torch.tensor([STATUS[reason].value for reason in Reason], device="cpu")


def status_of(reason: Tensor) -> Tensor:
    return _STATUSES.to(reason.device)[reason]


def decide(reason: Tensor, **failed: Tensor | None) -> Tensor:
    """The gravest of ``reason`` and these tests. Each is a mask named after its `Reason`, or None if none fail it."""
    for name, mask in failed.items():
        if mask is not None:
            reason = torch.maximum(reason, mask * Reason[name.upper()].value)
    return reason


def has_position(status: Tensor) -> Tensor:
    return (status != Status.DIRECTION_ONLY.value) & (status != Status.UNDERDETERMINED.value)
