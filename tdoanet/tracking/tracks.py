"""What tracking returns, and the status of each of its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdoanet.solvers import Fix, Reason
from tdoanet.solvers.covariance import SEPARATE, angle_errors
from tdoanet.solvers.far_field import VAGUE, VAGUE_DIRECTION
from tdoanet.solvers.report import unanswered
from tdoanet.solvers.status import has_position, status_of
from tdoanet.tracking.measurement import FLAT

TOLD_APART = 3.0  # errors by which the arrivals from a mirror image must differ, to rule it out


@dataclass(frozen=True)
class Tracks(Fix):
    """Rows of `Fix`, each of one source at one ``time``. ``tracks[rows]`` picks some, as a mask or by number.

    ``spare`` counts the differences of arrivals that the row kept, and is 0 where nothing was measured.

    Attributes:
        track: ``(rows,)``, the tag where tags were given, and else a number from 1. It is -1 for an event of no track.
        velocity: ``(rows, dims)`` metres a second; NaN where the position is.
        event: ``(rows,)``, the row of the ``arrivals`` that it answers; -1 for recordings and single pairs.
    """

    track: Tensor
    velocity: Tensor
    event: Tensor

    def __len__(self) -> int:
        return len(self.track)

    def __getitem__(self, rows: Tensor | slice) -> "Tracks":
        return self.map(lambda values: values[rows])

    @classmethod
    def join(cls, parts: Sequence["Tracks"]) -> "Tracks":
        """The rows of one or more, in turn."""
        return parts[0].map(lambda *values: torch.cat(values), *parts[1:]) if len(parts) > 1 else parts[0]

    @classmethod
    def unanswered(cls, rows: int, dims: int, sensors: int) -> "Tracks":
        """Rows of no track."""
        fix = unanswered((rows,), dims, sensors, sensors, torch.device("cpu"))
        fix = replace(fix, reason=torch.full_like(fix.reason, Reason.NO_TRACK.value))
        none = torch.full((rows,), -1)
        return cls(**vars(fix), track=none, velocity=fix.position.clone(), event=none.clone())


class Estimates(NamedTuple):
    """States in the site's metres. Every field has the rows first."""

    time: np.ndarray
    position: np.ndarray
    velocity: np.ndarray
    covariance: np.ndarray  # of the position; 0 along a height that is known
    far: np.ndarray  # whether only the direction was followed
    error: np.ndarray  # metres: one arrival's
    centre: np.ndarray  # of the sensors that heard
    residuals: np.ndarray  # (rows, sensors) seconds
    inliers: np.ndarray
    spare: np.ndarray
    reason: np.ndarray  # where it is already known, and else -1


def report(
    states: Estimates, sensors: np.ndarray, low: np.ndarray, high: np.ndarray, paused: np.ndarray | None = None
) -> Tracks:
    """The rows, as track 1. ``sensors`` are those that hear the track, and ``low`` and ``high`` are the bounds.

    A row that is ``paused`` keeps the status of the row before it.
    """
    position, velocity, covariance, mirror, mirrored = _mirror(states, sensors, low, high)
    heading, far = position - states.centre, states.far
    distance = np.linalg.norm(heading, axis=1) + 1e-300
    direction = heading / distance[:, None]
    radius = math.sqrt(sensors.var(0).sum())
    radial, whole = np.einsum("ri,rij,rj->r", direction, covariance, direction), np.trace(covariance, axis1=1, axis2=2)
    far = far | ((distance > 2 * radius) & (radial > (VAGUE_DIRECTION * distance) ** 2))
    blind = np.where(far, whole - radial > (VAGUE * distance) ** 2, whole > VAGUE**2 * (radius**2 + distance**2))
    # Motion alone seems to fix what the sensors cannot see: the angle round a line of them, or a range from too few.
    free = sensors.shape[1] - (not covariance[:, -1, -1].any())
    spanned = np.linalg.matrix_rank((sensors - sensors.mean(0))[:, :free], rtol=FLAT)
    blind |= (spanned < free - 1) | (~states.far & (len(sensors) <= free))
    reason = np.select(
        [states.reason >= 0, blind, far, mirrored],
        [states.reason, Reason.GEOMETRY, Reason.FAR_SOURCE, Reason.SECOND_POSITION],
    )
    if paused is not None:
        reason = reason[np.maximum.accumulate(np.arange(len(reason)) * ~paused)]
    placed, known = has_position(status := status_of(torch.from_numpy(reason))).numpy(), reason != Reason.GEOMETRY
    azimuth_std, elevation_std = angle_errors(
        torch.from_numpy(heading.T), torch.from_numpy(covariance).permute(1, 2, 0)
    ).numpy()

    def where(mask: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.where(mask.reshape(-1, *[1] * (values.ndim - 1)), values, np.nan)

    columns = {
        "position": where(placed, position),
        "covariance": where(placed, covariance),
        "direction": where(known, direction),
        "alternative": where(reason == Reason.SECOND_POSITION, mirror),
        "residuals": states.residuals,
        "inliers": states.inliers,
        "status": status.numpy(),
        "rejected": np.isfinite(states.residuals) & ~states.inliers,
        "noise": where(
            states.spare > 0,
            np.sqrt(np.square(np.where(states.inliers, states.residuals, 0)).sum(1) / states.spare.clip(1)),
        ),
        "spare": states.spare,
        "reason": reason,
        "time": states.time,
        "azimuth_std": where(known, azimuth_std),
        "elevation_std": where(known, elevation_std),
        "track": np.ones_like(reason),
        "velocity": where(placed, velocity),
        "event": np.full_like(reason, -1),
    }
    return Tracks(**{name: torch.from_numpy(values) for name, values in columns.items()})


def _mirror(states: Estimates, sensors: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    """A flat array hears a source and its mirror image alike, and sees a move off its plane only to second order.

    Returns the position, velocity and covariance that allow for both, the image, and where it is a second position.
    """
    position, velocity, covariance = states.position, states.velocity, states.covariance
    free = sensors.shape[1] - (not covariance[:, -1, -1].any())
    middle = sensors.mean(0)
    normal = np.pad(np.linalg.svd((sensors - middle)[:, :free])[2][-1], (0, len(middle) - free))
    # A bare direction is given on the upper side, unless the bounds end below the sensors.
    axis = np.abs(normal).argmax()
    normal = normal * np.sign(normal[axis]) * (-1 if high[axis] - middle[axis] < middle[axis] - low[axis] else 1)
    height = (position - middle) @ normal
    mirror = position - 2 * height[:, None] * normal
    ranges, images = (np.linalg.norm(points[:, None] - sensors, axis=2) + 1e-300 for points in (position, mirror))
    # The image is a second minimum only if its arrivals are far more alike than their slope toward it suggests.
    slopes = (((position[:, None] - sensors) @ normal) / ranges).std(1)
    alike = (ranges - images).std(1) < np.minimum(
        TOLD_APART * states.error / math.sqrt(len(sensors)), np.abs(height) * slopes
    )

    along = covariance @ normal
    variance = along @ normal + 1e-300
    # A move of δ off the plane changes the ranges by δ² / 2r, and differences between those soon exceed the error.
    limit = 2 * states.error / ((1 / ranges).std(1) + 1e-300)
    covariance = (
        covariance - along[:, :, None] * along[:, None] * ((1 - limit / variance).clip(0) / variance)[:, None, None]
    )
    turned = (alike & (height < 0) & states.far)[:, None]
    reflection = np.eye(len(normal)) - 2 * np.outer(normal, normal)
    covariance = np.where(turned[..., None], reflection @ covariance @ reflection, covariance)
    alike &= ~states.far & ((mirror >= low) & (mirror <= high)).all(1)
    separate = alike & (4 * height**2 > SEPARATE**2 * np.minimum(variance, limit))
    covariance = covariance + np.outer(normal, normal) * (height**2 * (alike & ~separate))[:, None, None]
    return np.where(turned, mirror, position), velocity, covariance, mirror, separate
