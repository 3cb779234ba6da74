"""Sensors that belong together: those of one node, which is a rigid body, and those that share a clock."""

import numpy as np
import torch
from torch import Tensor

FREE_CLOCK = 10.0  # seconds by which a clock that nothing ties to the others is taken to be off
HEADING_STD = 3.0  # degrees: a hand compass, with its declination allowed for
# A clock whose error is over this many crossings of the array's radius tells nothing of where a source is.
UNTIED_CROSSINGS = 1.0


def leaders(ids: Tensor) -> Tensor:
    """For each of ``(..., sensors)`` ids, the first sensor that has the same.

    >>> leaders(torch.tensor([7, 3, 7, 3, 9])).tolist()
    [0, 1, 0, 1, 4]
    """
    ordered, order = ids.contiguous().sort(dim=-1, stable=True)
    return order.gather(-1, torch.searchsorted(ordered, ids.contiguous()))


def group_sums(values: Tensor, groups: Tensor, axis: int = -1) -> Tensor:
    """For each sensor, the sum of ``values`` over its group. ``groups`` holds `leaders` along the same axis."""
    values, groups = torch.broadcast_tensors(values, groups)
    return torch.zeros_like(values).scatter_add(axis, groups, values).gather(axis, groups)


def group_means(values: Tensor, weights: Tensor, groups: Tensor, axis: int = -1) -> Tensor:
    """Likewise the weighted mean, which is 0 for a group that has no weight."""
    values, weights = torch.broadcast_tensors(values, weights.to(values.dtype))
    return group_sums(values * weights, groups, axis) / group_sums(weights, groups, axis).clamp(min=1e-300)


def members(ids: Tensor) -> list[list[int]]:
    """The sensors of each group, from ``(sensors,)`` ids, in the order of their first."""
    first = leaders(ids).cpu()
    return [(first == leader).nonzero()[:, 0].tolist() for leader in first.unique()]


def turned(offsets: np.ndarray, heading: np.ndarray) -> np.ndarray:
    """``(..., 2 or 3)`` metres right, forward and up, as east, north and up. ``heading`` is degrees clockwise.

    >>> turned(np.array([0.0, 2, 1]), np.array(90)).round(9).tolist()
    [2.0, 0.0, 1.0]
    """
    level = (offsets[..., 0] + 1j * offsets[..., 1]) * np.exp(-1j * np.radians(heading))
    return np.concatenate([level.real[..., None], level.imag[..., None], offsets[..., 2:]], -1)


def joined(*ids: np.ndarray) -> np.ndarray:
    """``(sensors,)`` ids of the groups that a chain of any of these groupings joins."""
    first, before = np.arange(len(ids[0])), None
    while before is None or (first != before).any():
        before = first
        for own in (np.unique(each, return_inverse=True)[1] for each in ids):
            least = np.full(len(own), len(own))
            np.minimum.at(least, own, first)
            first = least[own]
    return first


def numbered(ids: Tensor | None, count: int) -> Tensor:
    """``(count,)`` numbers from 0 for the groups of these ids, in the order of their first. None is a group each."""
    return torch.arange(count) if ids is None else leaders(ids.reshape(count).cpu()).unique(return_inverse=True)[1]


def firsts(groups: Tensor) -> Tensor:
    """The first sensor of each of the groups that `numbered` gives."""
    return leaders(groups).unique()


def is_one_group(groups: Tensor, heard: Tensor) -> Tensor:
    """``(batch,)``: whether the sensors that heard an event are all of one group. Both are ``(sensors, batch)``."""
    return groups.masked_fill(~heard, -1).amax(0) == groups.masked_fill(~heard, len(groups)).amin(0)
