"""A deployment of small arrays is heard in parts: each array on its own, and one sensor of each against the others.

What bends a path between two nodes, or parts their clocks, is far more than the delays within one. So the parts have
their own tolerances and estimators, and only the search for a place is shared. Any other deployment is one part.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import Delays
from tdoanet.localize.association import Association, associate
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.likelihood import Likelihoods, without
from tdoanet.model.nodes import FREE_CLOCK

# From signals, their geometry, and whether that is a single node's.
Hear = Callable[[Tensor, Geometry, bool], tuple[Delays, Likelihoods]]


class Part(NamedTuple):
    sensors: Tensor  # (batch, some)
    geometry: Geometry
    delays: Delays
    likelihoods: Likelihoods

    def pick(self, values: Tensor) -> Tensor:
        """From ``(batch, sensors)``."""
        return values.gather(1, self.sensors)

    def without(self, arrivals: Tensor) -> "Part":
        return self._replace(likelihoods=without(self.likelihoods, self.pick(arrivals), self.geometry))

    def associate(self, position: Tensor) -> Association:
        return associate(self.delays, self.likelihoods, self.geometry, position)


def hear_parts(signals: Tensor, geometry: Geometry, hear: Hear) -> list[Part]:
    """The part between the groups comes last."""
    index, parts, heads = torch.arange(signals.shape[1], device=signals.device).expand(len(signals), -1), [], []
    if geometry.groups is None:
        return [Part(index, geometry, *hear(signals, geometry, False))]
    for group in geometry.groups:
        head = index[:, group[0]]
        if len(group) > 1:
            own = geometry.take(group)
            parts.append(part := Part(index[:, group], own, *hear(signals[:, group], own, True)))
            # A node's first sensor speaks for it, unless that shares far less with the others than they do.
            shared = part.likelihoods.strength.clamp(min=0) @ own.incidence.abs()
            head = part.sensors.gather(1, (2 * shared >= shared.amax(1, keepdim=True)).long().argmax(1, True))[:, 0]
        heads.append(head)
    ids = torch.stack(heads, 1)
    between = replace(geometry, deployment=geometry.deployment.at(None, ids))
    return [*parts, Part(ids, between, *hear(signals.take_along_dim(ids[..., None], 1), between, False))]


def joined_likelihoods(parts: list[Part], geometry: Geometry) -> tuple[Likelihoods, Geometry]:
    """For the search, which needs no lags: all the parts' pairs, and the geometry that has just those."""
    if geometry.groups is None:
        return parts[0].likelihoods, geometry
    sensors = [*(group for group in geometry.groups if len(group) > 1), [group[0] for group in geometry.groups]]
    links = [geometry.pairs.new_tensor(own)[part.geometry.pairs] for own, part in zip(sensors, parts, strict=True)]
    names = "reach", "tolerance", "density", "strength"
    fields = {name: torch.cat([getattr(part.likelihoods, name) for part in parts], 1) for name in names}
    return replace(parts[-1].likelihoods, **fields), replace(geometry, links=torch.cat(links))  # type: ignore[arg-type]


def joined_arrivals(
    parts: list[Part], found: list[Association], geometry: Geometry, position: Tensor
) -> tuple[Association, Tensor]:
    """Each group's arrivals, moved to where its one sensor was heard among the others.

    Also returns the error ``(batch, sensors)`` of that move, which is `FREE_CLOCK` where it was not heard so.
    """
    between, expected = found[-1], geometry.arrivals(position)
    if geometry.groups is None:
        return between, torch.zeros_like(expected)
    group = expected.new_zeros(expected.shape[1], dtype=torch.int64)
    for number, members in enumerate(geometry.groups):
        group[members] = number
    late = between.times - parts[-1].pick(expected)
    late = (late - late.nanmean(1, keepdim=True))[:, group]
    times, std, live, mistimed = expected + late, *(field[:, group] for field in between[1:4])
    shared = torch.zeros_like(expected)
    for part, own in zip(parts[:-1], found, strict=False):
        left, moved = own.times - part.pick(expected), part.pick(late)
        left = left - left.nanmean(1, keepdim=True)
        shared = shared.scatter(1, part.sensors, part.pick(std).where(moved.isfinite(), FREE_CLOCK))
        fields = part.pick(expected) + moved.where(moved.isfinite(), 0.0) + left, *own[1:4]
        times, std, live, mistimed = (
            old.scatter(1, part.sensors, new) for old, new in zip((times, std, live, mistimed), fields, strict=True)
        )
    clarity = torch.stack([own.clarity.where(own.times.isfinite().any(1), math.nan) for own in found]).nanmean(0)
    return Association(times, std, live, mistimed, clarity.nan_to_num(), between.coherence), shared
