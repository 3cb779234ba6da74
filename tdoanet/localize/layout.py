"""Where the sensors stand, where the source may be, and how well both are known."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdoanet.geometry import all_pairs, range_differences
from tdoanet.inputs import Array, as_tensor

Band = tuple[float, float] | None

# Wind, temperature, bent paths and survey errors shift an arrival by up to about this share of the array's size.
# Each event's own residuals then say how much of it is really there.
PATH_ERROR = 0.012
OUTDOORS = 0.05  # s to cross the array, 17 m in air: seldom in a room
WIDE = 30.0  # m: from here on, a flat array lies along the ground and not on a ceiling
LEVEL = 0.3  # of its size: the most that the heights of a level network differ
LEVEL_MARGIN = 0.05  # of its size: how far above or below a level network's sensors most sources are
REACH = 3.0  # standard deviations of every error by which a delay may exceed what its sensors' spacing allows


@dataclass(frozen=True)
class Layout:
    """The geometry of a batch of windows, in float64 metres and seconds."""

    sensors: Tensor  # (batch, sensors, dims)
    speed: Tensor  # (batch,)
    height: Tensor | None  # (batch,)
    bounds: Tensor | None  # (batch, 2, dims)
    clock_std: float
    position_std: float

    def __getitem__(self, rows: Tensor | slice) -> "Layout":
        return replace(
            self, **{name: value[rows] for name, value in vars(self).items() if name in _BATCHED and value is not None}
        )

    @cached_property
    def pairs(self) -> Tensor:
        return all_pairs(self.sensors.shape[1], self.sensors.device)

    @cached_property
    def incidence(self) -> Tensor:
        """The ``(pairs, sensors)`` matrix that turns arrivals into delays."""
        identity = torch.eye(self.sensors.shape[1], dtype=torch.float64, device=self.sensors.device)
        return identity[self.pairs[:, 0]] - identity[self.pairs[:, 1]]

    @cached_property
    def centre(self) -> Tensor:
        return self.sensors.detach().mean(1)

    @cached_property
    def spacings(self) -> Tensor:
        return (self.incidence @ (self.sensors.detach() - self.centre[:, None])).norm(dim=-1)

    @cached_property
    def size(self) -> Tensor:
        """The widest spacing, ``(batch,)``. Sensors all at one spot get 1 m, and the solver's refusal."""
        widest = self.spacings.amax(-1)
        return widest.where(widest > 0, 1.0)

    @cached_property
    def crossing(self) -> Tensor:
        """The seconds that a signal takes to cross the array, ``(batch,)``."""
        return self.size / self.speed.detach()

    @property
    def outdoors(self) -> Tensor:
        return self.crossing > OUTDOORS

    @cached_property
    def stated_error(self) -> Tensor:
        """An arrival's standard deviation from the clocks and the survey, ``(batch,)`` seconds."""
        return ((self.position_std / self.speed.detach()).square() + self.clock_std**2).sqrt()

    @cached_property
    def path_error(self) -> Tensor:
        """``PATH_ERROR`` in seconds, ``(batch,)``."""
        return PATH_ERROR * self.crossing

    @cached_property
    def tolerance(self) -> Tensor:
        """An arrival's standard deviation from everything but noise, at worst: ``(batch,)`` seconds."""
        return torch.hypot(self.stated_error, self.path_error)

    @cached_property
    def limits(self) -> Tensor:
        """The longest delay that each pair can see, ``(batch, pairs)`` seconds."""
        longest = self.spacings
        if self.bounds is not None:
            # A range difference changes by at most twice the distance moved.
            diagonal = (self.bounds[:, 1] - self.bounds[:, 0]).norm(dim=-1, keepdim=True)
            middle = range_differences(self.bounds.mean(1), self.sensors.detach(), self.pairs)
            longest = longest.fmin(middle.abs() + diagonal)
        return longest / self.speed.detach()[:, None] + REACH * math.sqrt(2) * self.tolerance[:, None]

    @cached_property
    def ground(self) -> Tensor:
        """The lowest and highest ``z`` of most sources, ``(batch, 2)``: infinite, but for a wide and level network.

        Such a network hardly sees height, and the freedom to move a source up or down lets echoes fit.
        """
        low, high = self.sensors.detach()[..., -1].aminmax(dim=1)
        level = (self.size > WIDE) & (high - low < LEVEL * self.size) & (self.unknowns == 4)
        margin = (LEVEL_MARGIN * self.size).where(level, math.inf)
        return torch.stack([low - margin, high + margin], -1)

    @property
    def box(self) -> Tensor:
        """The corners ``(2, batch, dims)`` of the bounds, or of all space."""
        if self.bounds is not None:
            return self.bounds.transpose(0, 1).clone()
        return torch.stack([self.centre - math.inf, self.centre + math.inf])

    @property
    def unknowns(self) -> int:
        """The source's free coordinates and its emission time."""
        return self.sensors.shape[-1] + (self.height is None)


_BATCHED = ("sensors", "speed", "height", "bounds")


def checked_layout(
    signals: Tensor,
    sensors: Array,
    speed: Array,
    height: Array | None,
    bounds: tuple[Array, Array] | Array | None,
    clock_std: float,
    position_std: float,
) -> tuple[Layout, torch.Size]:
    """Check a call's geometry against its signals. Returns it with one batch axis, and the batch's shape."""
    shape, device = signals.shape, signals.device
    sensors = as_tensor(sensors, "sensors").to(device, torch.float64)
    if sensors.ndim < 2 or sensors.shape[-1] not in (2, 3) or sensors.shape[-2] < 2:
        raise ValueError(
            f"sensors must have shape (..., sensors, 2 or 3) with two or more sensors, got {tuple(sensors.shape)}."
        )
    count, dims = sensors.shape[-2:]
    if shape[-2] != count:
        remedy = "Transpose them." if shape[-1] == count else "Give one channel for each sensor."
        raise ValueError(
            f"signals must have shape (..., {count}, samples) for {count} sensors, got {tuple(shape)}. {remedy}"
        )
    if not sensors.isfinite().all():
        raise ValueError("sensors holds NaN or infinity. Leave out a sensor with no known position, and its channel.")
    speeds = as_tensor(speed, "speed").to(device, torch.float64)
    if not ((speeds > 0) & speeds.isfinite()).all():
        raise ValueError(f"speed must be a positive number of metres a second, got {speed!r:.80}.")
    parts = {"sensors": (sensors, 2), "speed": (speeds, 0)}
    if height is not None:
        heights = as_tensor(height, "height").to(device, torch.float64)
        if dims != 3 or not heights.isfinite().all():
            raise ValueError(f"height must be a finite z in metres, with 3D sensors; got {height!r:.80} in {dims}D.")
        parts["height"] = heights, 0
    if bounds is not None:
        parts["bounds"] = _corners(bounds, dims, device), 2
    batches = {name: tuple(value.shape[: value.ndim - own]) for name, (value, own) in parts.items()}
    try:
        batch = torch.Size(np.broadcast_shapes(shape[:-2], *batches.values()))
    except ValueError as error:
        raise ValueError(f"The batch axes of signals {tuple(shape[:-2])} do not broadcast with {batches}.") from error
    flat = {
        name: value.expand(batch + (tail := value.shape[value.ndim - own :])).reshape(batch.numel(), *tail)
        for name, (value, own) in parts.items()
    }
    errors = _error(clock_std, "clock_std", "seconds"), _error(position_std, "position_std", "metres")
    return Layout(flat["sensors"], flat["speed"], flat.get("height"), flat.get("bounds"), *errors), batch


def _corners(bounds: Any, dims: int, device: torch.device) -> Tensor:
    """``bounds`` as ``(..., 2, dims)``."""
    mistake = f"bounds must be (low_corner, high_corner), {dims} numbers each with low ≤ high, got {bounds!r:.80}."
    try:
        low, high = (as_tensor(corner, "bounds").detach().to(device, torch.float64) for corner in bounds)
        corners = torch.stack(torch.broadcast_tensors(low, high), -2)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise ValueError(mistake) from error
    if corners.shape[-1] != dims or not (low <= high).all():
        raise ValueError(mistake)
    return corners


def _error(value: float, name: str, unit: str) -> float:
    number = as_tensor(value, name)
    if number.numel() != 1 or not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} must be one number of {unit}, zero or more, got {value!r:.80}.")
    return float(number)
