"""Bearings as arrivals, so that the one cost serves them too.

A bearing becomes a small node whose arrivals are those of a plane wave from its direction. The node is a tetrahedron
that is squashed along that direction. Across it, a turn of the source by δ then costs (δ / σ)². Along it, the node is
just deep enough to tell a source in front from one behind. Without an elevation it is a level triangle.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_real, require
from tdoanet.model import Deployment
from tdoanet.model.nodes import FREE_CLOCK

CORNERS = 4
NODE_SIZE = 1e-4  # of the network's radius: no source is so near that its wavefront would be curved
DEPTH = 3.0  # times σ: a source behind then costs as much as a turn of twice this
USUAL_BEARING = 5.0  # degrees: the σ of a bearing that states none, for that depth alone
# The corners along the bearing, across it and above it. Each column has a mean of 0 and a norm of 1.
_TETRAHEDRON = torch.tensor([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], dtype=torch.float64, device="cpu") / 2
_TRIANGLE = torch.tensor([[2, 0, 0], [-1, 3**0.5, 0], [-1, -(3**0.5), 0], [torch.nan] * 3], device="cpu") / 6**0.5


class BearingNodes(NamedTuple):
    deployment: Deployment
    values: Tensor  # (events, slots) seconds
    std: Tensor | None


def bearing_nodes(
    deployment: Deployment,
    arrivals: Tensor,
    std: Tensor | None,
    bearings: Array,
    elevations: Array | None,
    bearing_std: Array | None,
    timed: bool,
) -> BearingNodes:
    """The arguments are ``(events, slots)``, and the result has `CORNERS` slots for each."""
    given = {"bearings": bearings, "elevations": elevations, "bearing_std": bearing_std}
    azimuth, upward, error = (_radians(value, name, arrivals.shape) for name, value in given.items())
    require(~(upward.abs() > torch.pi / 2), upward.rad2deg(), "elevations", "degrees from -90 to 90")
    require(~(error <= 0), error.rad2deg(), "bearing_std", "a positive number of degrees")
    is_level, dims = upward.isnan() | (deployment.dims == 2), deployment.dims
    upward, zero = upward.masked_fill(is_level, 0.0), torch.zeros_like(azimuth)
    along = torch.stack([azimuth.sin() * upward.cos(), azimuth.cos() * upward.cos(), upward.sin()], -1)
    across = torch.stack([azimuth.cos(), -azimuth.sin(), zero], -1)
    depth = (DEPTH * error.nan_to_num(USUAL_BEARING * torch.pi / 180)).clamp(max=1).unsqueeze(-1)
    axes = torch.stack([along * depth, across, torch.linalg.cross(across, along)], -2)
    spread = deployment.sensors - deployment.centre.unsqueeze(1)
    size = NODE_SIZE * (float(spread.square().sum(2).nanmean().sqrt()) or 1.0)
    arms = size * torch.where(is_level[..., None, None], _TRIANGLE, _TETRAHEDRON) @ axes
    speed, has_time = deployment.speed[:, None, None], arrivals.isfinite() & timed
    values = arrivals.nan_to_num().unsqueeze(-1) - (arms * along.unsqueeze(-2)).sum(-1) / speed
    # A sensor with a time and no bearing keeps one corner.
    values[..., 0], arms = (
        values[..., 0].where(azimuth.isfinite(), arrivals.where(has_time, torch.nan)),
        arms.nan_to_num(),
    )
    slots = torch.arange(deployment.count).repeat_interleave(CORNERS)
    nodes = deployment.at(None, slots.unsqueeze(0))
    free = FREE_CLOCK + size / NODE_SIZE / float(speed.min())
    errors = (zero if std is None else std.nan_to_num()).where(has_time, free)
    nodes = replace(
        nodes,
        sensors=nodes.sensors + arms.flatten(1, 2)[..., :dims],
        nodes=slots.double().unsqueeze(0),
        recorders=nodes.clock_ids,
        node_std=errors[:, slots],
        wind=nodes.wind if timed else None,
        of_bearings=True,
        resolution=0.0,
    )
    noise = (error.nan_to_num(float(error.nanmedian())) * size / speed[..., 0])[:, slots]
    return BearingNodes(nodes, values.flatten(1), noise if error.isfinite().any() else None)


def _radians(degrees: Array | None, name: str, shape: torch.Size) -> Tensor:
    values = as_real(torch.nan if degrees is None else degrees, name).detach().cpu().double()
    try:
        return values.deg2rad().expand(shape)
    except RuntimeError:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(values.shape)}.") from None
