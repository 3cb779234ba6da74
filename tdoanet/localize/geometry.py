"""What the search needs to know of a deployment: its pairs, its size, and how far off an arrival may be."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from tdoanet.geometry import all_pairs
from tdoanet.inputs import batch_shape
from tdoanet.model import Deployment
from tdoanet.model.medium import worst_error
from tdoanet.model.nodes import group_means, leaders, members
from tdoanet.model.propagation import rays

OUTDOORS = 0.05  # s to cross the array, 17 m in air: seldom in a room
DROWNED = 0.25  # of the time to cross a group of sensors: a tolerance beyond this leaves nothing of its bearing
REACH = 3.0  # standard deviations of every error by which a delay may exceed what its sensors' spacing allows


@dataclass(frozen=True)
class Geometry:
    """A deployment with one batch axis, for as many ``windows``. Nothing here carries gradients."""

    deployment: Deployment
    windows: int
    links: Tensor | None = None  # the pairs, if not all

    @classmethod
    def of(cls, deployment: Deployment, signals: Tensor) -> tuple["Geometry", tuple[int, ...]]:
        """Check a deployment against its ``(..., sensors, samples)`` signals. Also returns the batch's shape."""
        shape, count = tuple(signals.shape), deployment.count
        if shape[-2] != count:
            remedy = "Transpose them." if shape[-1] == count else "Give one channel for each sensor."
            raise ValueError(
                f"signals must have shape (..., {count}, samples) for {count} sensors, got {shape}. {remedy}"
            )
        if not deployment.sensors.isfinite().all():
            raise ValueError(
                "sensors holds NaN or infinity. Leave out a sensor with no known position, and its channel."
            )
        deployment = deployment.frozen()
        batch = batch_shape({"signals": signals}, {"signals": shape[-2:]}, deployment.batch)
        return cls(deployment.flatten(batch, signals.device), math.prod(batch)), batch

    def __getitem__(self, rows: Tensor | slice) -> "Geometry":
        count = len(range(self.windows)[rows] if isinstance(rows, slice) else rows)
        if isinstance(rows, slice) and count == self.windows:
            return self
        return replace(self, deployment=self.deployment[rows], windows=count)

    def take(self, sensors: list[int]) -> "Geometry":
        return Geometry(self.deployment.take(sensors), self.windows)

    @cached_property
    def groups(self) -> list[list[int]] | None:
        """The sensors of each node or recorder whose own delays the whole's errors would drown, and each other alone.

        None if there is no such group.
        """
        nodes, ids = self.deployment.nodes, self.deployment.clock_ids
        ids, error = (ids, self.stated_error) if nodes is None else (nodes, self.tolerance)
        if ids is None or (ids != ids[:1]).any() or (ids == ids[:, :1]).all():
            return None
        groups = []
        for group in members(ids[0]):
            is_drowned = len(group) > 1 and bool((error > DROWNED * self.take(group).crossing).any())
            groups += [group] if is_drowned else [[sensor] for sensor in group]
        return groups if len(groups) < self.deployment.count else None

    @cached_property
    def sensors(self) -> Tensor:
        return self.deployment.sensors.detach().expand(self.windows, -1, -1)

    @cached_property
    def speed(self) -> Tensor:
        return self.deployment.speed.detach().expand(self.windows)

    @cached_property
    def centre(self) -> Tensor:
        return self.deployment.centre.expand(self.windows, -1)

    @cached_property
    def pairs(self) -> Tensor:
        return all_pairs(self.deployment.count, self.sensors.device) if self.links is None else self.links

    @cached_property
    def incidence(self) -> Tensor:
        """The ``(pairs, sensors)`` matrix that turns arrivals into delays."""
        identity = torch.eye(self.deployment.count, dtype=torch.float64, device=self.sensors.device)
        return identity[self.pairs[:, 0]] - identity[self.pairs[:, 1]]

    @cached_property
    def spacings(self) -> Tensor:
        """``(batch, sensors, sensors)`` metres."""
        return rays(self.sensors[:, :, None], self.sensors[:, None])[1]

    @cached_property
    def size(self) -> Tensor:
        """The widest spacing, ``(batch,)``. Sensors all at one spot get 1 m, and the solver's refusal."""
        widest = self.spacings.amax((1, 2))
        return widest.where(widest > 1e-12, 1.0)

    @cached_property
    def crossing(self) -> Tensor:
        """The seconds that a signal takes to cross the array, ``(batch,)``."""
        return self.size / self.speed

    @property
    def outdoors(self) -> Tensor:
        return self.crossing > OUTDOORS

    @cached_property
    def broadside(self) -> Tensor:
        """Whether equal arrivals are only a direction, ``(batch,)``: the sensors lie in a plane (in 2D, a line)."""
        offsets = (self.sensors - self.centre[:, None]) / self.size[:, None, None]
        is_free = self.deployment.height is None and self.deployment.low is None
        return (torch.linalg.det(offsets.mT @ offsets / offsets.shape[1]) < 1e-9) & (is_free or offsets.shape[2] == 2)

    @cached_property
    def lateness(self) -> Tensor | None:
        late = self.deployment.lateness()
        return None if late is None else late.detach().expand(self.sensors.shape[:2])

    @cached_property
    def _stated(self) -> list[tuple[Tensor, Tensor | None]]:
        """Errors of the arrivals in ``(batch, sensors)`` seconds, each with the ids of those that share it, if any."""
        deployment, errors = self.deployment, self.sensors.new_zeros(self.sensors.shape[:2])
        stated: list[tuple[Tensor, Tensor | None]] = [(errors, None)]
        if deployment.position_std is not None:
            stated.append((errors + deployment.position_std.detach() / self.speed[:, None], deployment.nodes))
        if deployment.clock_std is not None:
            stated.append((errors + deployment.clock_std.detach().nan_to_num(posinf=0.0), deployment.clock_ids))
        if deployment.heading_std is not None and deployment.nodes is not None:
            level, turn = self.sensors[..., :2], deployment.heading_std.detach().deg2rad().clamp(max=1)
            arms = level - group_means(level, torch.ones(()), leaders(deployment.nodes)[..., None], 1)
            stated.append((turn * arms.norm(dim=2) / self.speed[:, None], None))
        return stated

    @cached_property
    def stated_errors(self) -> Tensor:
        """Each arrival's standard deviation from its clock and its survey, ``(batch, sensors)`` seconds.

        What all sensors share is left out.
        """
        errors = (own if ids is None else own * (ids != ids[:, :1]).any(1, True) for own, ids in self._stated)
        return reduce(torch.hypot, errors)

    @cached_property
    def stated_error(self) -> Tensor:
        """That of a typical sensor, ``(batch,)``."""
        return self.stated_errors.median(-1).values

    @cached_property
    def path_error(self) -> Tensor:
        """An arrival's standard deviation from the medium, at worst: ``(batch,)`` seconds."""
        deployment, share = self.deployment, worst_error(self.size)
        if any(error is not None for error in (deployment.speed_std, deployment.wind_std, deployment.path_std)):
            share = share.maximum(
                torch.stack(torch.broadcast_tensors(*deployment.path_errors(share, False))).norm(dim=0)
            )
        return share.detach() * self.crossing

    @cached_property
    def tolerance(self) -> Tensor:
        """A typical arrival's standard deviation from everything but noise, at worst: ``(batch,)`` seconds."""
        return torch.hypot(self.stated_error, self.path_error)

    @cached_property
    def stated_variances(self) -> Tensor:
        """The variance of each delay from the clocks and the survey, ``(batch, pairs)`` seconds²."""
        first, second = self.pairs.T
        variances = (
            (own[:, first] ** 2 + own[:, second] ** 2) * (ids is None or ids[:, first] != ids[:, second])
            for own, ids in self._stated
        )
        return reduce(torch.add, variances)

    @cached_property
    def limits(self) -> Tensor:
        """The longest delay that each pair can see, ``(batch, pairs)`` seconds."""
        errors = (self.stated_variances + 2 * self.path_error[:, None].square()).sqrt()
        limits = self.deployment.max_delays(self.pairs) + REACH * errors
        return limits if self.lateness is None else limits + (self.lateness @ self.incidence.T).abs()

    @property
    def unknowns(self) -> int:
        return self.deployment.unknowns

    def arrivals(self, position: Tensor) -> Tensor:
        """When a source at ``(batch, dims)`` reaches each sensor, by its clock, less the mean of those times."""
        times = self.deployment.arrivals(position).detach()
        return times - times.mean(-1, keepdim=True)
