"""The places and directions that sources keep to, from rows of results."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.analysis.clustering import Clusters, agglomerate, are_significant, assign, numbered
from tdoanet.geometry import dot
from tdoanet.solvers import Fix, Status
from tdoanet.solvers.algebra import identity, outer, take, times, where_true
from tdoanet.solvers.fix import decide, unanswered
from tdoanet.solvers.noise import DECISIVE, ELLIPSE_SCALE

# A source passes by if a steady drift explains this share of its scatter. A hop between two perches explains up to 3/4.
PASSING = 0.8
ELONGATED = 3.0  # An ellipse that is so many times longer than wide lies outside its array, where ranges get lost.
DIFFUSE = 10.0  # Rows that scatter by so many times their error bars fill a region, which is no one place.
FINEST = 1e-7  # metres or radians: tables are rounded to about this, so no error bar is smaller


@dataclass(frozen=True)
class Sightings:
    """Rows of results, with NaN for what they lack. The first axis is the rows'.

    Attributes:
        position, alternative: ``(rows, 3)`` metres, with z = 0 in two dimensions.
        covariance: ``(rows, 3, 3)``. A height that was not sought has no variance.
        angles, angle_std: ``(rows, 2)`` degrees of azimuth and elevation.
        alternative_azimuth: degrees.
        status: integers of `Status`.
        time: in any one unit.
        label, track: integers from 1, and 0 for none.
    """

    position: np.ndarray
    alternative: np.ndarray
    covariance: np.ndarray
    angles: np.ndarray
    angle_std: np.ndarray
    alternative_azimuth: np.ndarray
    status: np.ndarray
    time: np.ndarray
    label: np.ndarray
    track: np.ndarray

    @property
    def is_answered(self) -> np.ndarray:
        is_known = np.isfinite(self.position[:, 0]) | np.isfinite(self.angles[:, 0])
        return is_known & np.isin(self.status, [Status.OK, Status.AMBIGUOUS, Status.DIRECTION_ONLY])


class Spots(NamedTuple):
    """The busiest first."""

    of_row: np.ndarray  # each row's spot, or -1
    fix: Fix  # with a row for each spot, in three dimensions
    label: np.ndarray
    is_still: np.ndarray  # whether its rows scatter no more than their error bars


def find_spots(rows: Sightings) -> Spots:
    """Rows with one label, or none, that their error bars put in one place or direction more often than chance would.

    An ambiguous row may join a spot, but starts none. If most rows have only a direction, all go by their directions.
    """
    is_aimed = rows.is_answered & np.isfinite(rows.angles[:, 0] + rows.angle_std[:, 0])
    is_bare = is_aimed & (rows.status == Status.DIRECTION_ONLY)
    is_placed = rows.is_answered & np.isfinite(rows.position[:, 0] + rows.covariance[:, 0, 0])
    # A flat array's mirror image differs only in height, and a line's has its own azimuth.
    gap = np.linalg.norm((rows.alternative - rows.position)[:, :2], axis=1)
    is_mirrored = (gap < ELLIPSE_SCALE * np.sqrt(rows.covariance[:, 0, 0])) | np.isfinite(rows.alternative_azimuth)
    is_sure = (rows.status != Status.AMBIGUOUS) | is_mirrored
    if 2 * is_bare.sum() > (is_bare | is_placed).sum():
        is_placed, is_bare = np.zeros_like(is_placed), is_aimed

    label, of_row = torch.tensor(rows.label), torch.full((len(rows.label),), -1)
    placed, aimed = (where_true(torch.from_numpy(mask)) for mask in (is_placed, is_aimed))
    places = Clusters.of(*_places(rows, placed.numpy()), label[placed])
    of_row[placed] = _group(places, rows, placed.numpy(), is_sure, 2)
    at_places = places.joined(of_row[placed])

    directions = Clusters.of(*_directions(rows, aimed.numpy()), label[aimed])
    if is_bare.any():
        widths = torch.linalg.eigvalsh(at_places.covariance[:2, :2].permute(2, 0, 1))
        outside = where_true(widths[:, 1] > ELONGATED**2 * widths[:, 0])
        outside = outside[torch.isin(outside, of_row[aimed])]
        bare = where_true(torch.from_numpy(is_bare)[aimed])
        joins = _join(take(directions, bare), directions.joined(_among(of_row[aimed], outside)))
        of_row[aimed[bare[joins >= 0]]] = outside[joins[joins >= 0]]
        bare, dims = bare[joins < 0], 1 + bool((rows.angle_std[is_bare, 1] > 0).any())
        own = _group(take(directions, bare), rows, aimed[bare].numpy(), is_sure, dims)
        of_row[aimed[bare]] = own.where(own < 0, own + len(at_places.size))
    return _described(rows, of_row, at_places, directions, aimed)


def _group(points: Clusters, rows: Sightings, index: np.ndarray, is_sure: np.ndarray, dims: int) -> Tensor:
    """The spot of each of ``points``, which are those rows, or -1."""
    owner, founds = torch.full_like(points.label, -1), torch.from_numpy(is_sure[index])
    if not founds.any():
        return owner
    # Neighbours are sought in units of the typical error along each axis, as heights are often far less certain.
    units = points.information.diagonal().median(0).values.sqrt()[:, None]
    centred = (points.mean - points.mean.median(1, keepdim=True).values) * units
    points = points._replace(mean=centred, information=points.information / outer(units))

    named, nameless = (where_true(founds & is_named) for is_named in (points.label > 0, points.label == 0))
    owner[named] = agglomerate(take(points, named))
    owner[nameless] = _join(take(points, nameless), points.joined(owner))
    left = nameless[owner[nameless] < 0]
    owner[left] = agglomerate(take(points, left)) + owner.max() + 1

    clusters = points.joined(owner)
    is_kept = are_significant(clusters, dims) & ~_is_passing(points, clusters, owner, rows, index)
    owner = _join(points, take(clusters, where_true(is_kept)))
    return _among(owner, where_true(torch.bincount(owner + 1, minlength=1)[1:] > 1))


def _join(points: Clusters, clusters: Clusters) -> Tensor:
    """`assign`, by which a point with no label may join a cluster that has one."""
    owner = torch.full_like(points.label, -1)
    for is_nameless in (False, True):
        some = where_true((points.label == 0) == is_nameless)
        owner[some] = assign(take(points, some), clusters, any_label=is_nameless)
    return owner


def _among(owner: Tensor, kept: Tensor) -> Tensor:
    """Where each ``owner`` stands in ``kept``, or -1."""
    places = torch.full((int(torch.cat([owner, kept, owner.new_zeros(1)]).max()) + 2,), -1)
    places[kept] = torch.arange(len(kept))
    return places[owner]


def _is_passing(points: Clusters, clusters: Clusters, owner: Tensor, rows: Sightings, index: np.ndarray) -> Tensor:
    """Which clusters are only stretches of a path. Each visit by a track may have its own drift."""
    members = where_true((owner >= 0) & torch.from_numpy(np.isfinite(rows.time[index])))
    points, owner, index = take(points, members), owner[members], index[members.numpy()]
    table = pl.DataFrame({"owner": owner.numpy(), "track": rows.track[index], "time": rows.time[index]})
    visit = pl.when(pl.col("track") > 0).then(pl.col("owner").rle_id().over("track", order_by="time"))
    table = table.with_columns(visit=visit)
    visits = numbered(table.drop("time"))
    time = table.select(pl.col("time") - pl.mean("time").over("owner", "track", "visit")).to_series().to_torch()
    # A velocity is the weighted mean of offset / time, with information in proportion to time².
    time = time.where(time != 0, FINEST)
    offsets = points.mean - points.joined(visits).mean[:, visits]
    velocity = points._replace(mean=offsets / time, information=points.information * time**2).joined(visits).mean
    drift = velocity[:, visits] * time
    explained = torch.zeros_like(clusters.misfit).index_add_(0, owner, dot(drift, times(points.information, drift)))
    # Rows that no track has smoothed scatter on their own, and a few of them may line up by chance.
    chance = torch.zeros_like(explained).index_fill_(0, owner[torch.from_numpy(rows.track[index] == 0)], DECISIVE)
    return (explained > PASSING * clusters.misfit) & (explained > clusters.size.maximum(chance))


def _places(rows: Sightings, index: np.ndarray) -> tuple[Tensor, Tensor]:
    """A mirror image is taken above its array. A height that was not sought counts like the other coordinates."""
    position, covariance = rows.position[index], np.nan_to_num(rows.covariance[index])
    is_mirrored = (rows.status[index] == Status.AMBIGUOUS) & (rows.alternative[index, 2] > position[:, 2])
    is_mirrored &= np.linalg.norm((rows.alternative[index] - position)[:, :2], axis=1) ** 2 < covariance[:, 0, 0]
    position = np.where(is_mirrored[:, None], rows.alternative[index], position)
    across = covariance[:, 0, 0] + covariance[:, 1, 1]
    covariance[:, 2, 2] = np.where(covariance[:, 2, 2] > FINEST**2 + across * FINEST, covariance[:, 2, 2], across)
    matrices = torch.from_numpy(covariance).permute(1, 2, 0).contiguous()
    return torch.from_numpy(position.T.copy()), matrices + FINEST**2 * identity(3, matrices)


def _axes(angles: Tensor) -> Tensor:
    """``(3, 3, rows)``: the unit vectors outward, towards more azimuth and towards more elevation, from radians."""
    (east, level), (north, up) = angles.cos(), angles.sin()
    outward, across = [east * level, north * level, up], [-north, east, 0 * up]
    return torch.stack([torch.stack(axis) for axis in (outward, across, [-east * up, -north * up, level])])


def _directions(rows: Sightings, index: np.ndarray) -> tuple[Tensor, Tensor]:
    """Unit vectors, on one side of a line of sensors. A length is free, and an elevation that was not sought level."""
    angles, std = (np.radians(np.nan_to_num(values[index].T)) for values in (rows.angles, rows.angle_std))
    other = np.radians(rows.alternative_azimuth[index])
    line = np.angle(np.nansum(np.exp(1j * (angles[0] + other))) + FINEST * 1j) / 2
    angles[0] = np.where(np.sin(other - line) > np.sin(angles[0] - line), other, angles[0])
    across = np.hypot(std[0] * np.cos(angles[1]), FINEST)
    upward = np.where(std[1] > 0, std[1], across)
    axes, spreads = (
        _axes(torch.from_numpy(angles)),
        torch.from_numpy(np.stack([np.hypot(across, upward), across, upward])),
    )
    return axes[0], sum((outer(axis * spread) for axis, spread in zip(axes, spreads, strict=True)), torch.zeros(()))


def _described(rows: Sightings, of_row: Tensor, at_places: Clusters, directions: Clusters, aimed: Tensor) -> Spots:
    """The first spots are ``at_places``. Any spot's direction is the mean of those of its rows that are ``aimed``."""
    count = torch.bincount(of_row + 1, minlength=1)[1:]
    fix, placed = unanswered((len(count),), 3, 0, 0, torch.device("cpu")), len(at_places.size)
    fix.position[:placed], fix.covariance[:placed] = at_places.mean.T, at_places.covariance.permute(2, 0, 1)
    if not (rows.covariance[:, 2, 2] > FINEST * rows.covariance[:, 0, 0]).any():
        fix.covariance[:placed, 2], fix.covariance[:placed, :, 2] = 0, 0

    with_direction = of_row[aimed].unique()
    with_direction = with_direction[with_direction >= 0]
    aims = directions.joined(_among(of_row[aimed], with_direction))
    unit = functional.normalize(aims.mean, dim=0)
    angles = torch.stack([unit[1].atan2(unit[0]), unit[2].asin()])
    across, upward = (dot(axis, times(aims.covariance, axis)).sqrt().rad2deg() for axis in _axes(angles)[1:])
    fix.direction[with_direction], fix.azimuth_std[with_direction] = unit.T, across / angles[1].cos()
    fix.elevation_std[with_direction] = upward * bool((rows.angle_std[:, 1] > 0).any())

    # A spot has a mirror image if most of its rows have.
    member = of_row.numpy() >= 0
    owner, sums = of_row.numpy()[member], np.radians(rows.angles[:, 0] + rows.alternative_azimuth)[member]
    turns = np.nan_to_num(np.exp(1j * sums))
    mirror = np.bincount(owner, turns.real, len(count)) + 1j * np.bincount(owner, turns.imag, len(count))
    azimuth = fix.direction[:, 1].atan2(fix.direction[:, 0]).rad2deg()
    mirrored = (torch.from_numpy(np.angle(mirror, True)) - azimuth).where(
        torch.from_numpy(2 * abs(mirror)) > count, np.nan
    )
    doubts = np.bincount(owner, rows.status[member] == Status.AMBIGUOUS, len(count))
    scale, is_placed = torch.ones(len(count), dtype=torch.float64), torch.arange(len(count)) < placed
    scale[with_direction], scale[:placed] = aims.scale, at_places.scale
    tests = {"second_position": torch.from_numpy(doubts) == count, "imprecise": scale > DIFFUSE**2}
    fix = replace(fix, reason=decide(0 * count, far_source=~is_placed, **tests), alternative_azimuth=mirrored)
    label = np.zeros(len(count), np.int64)
    np.maximum.at(label, owner, rows.label[member])
    order = count.argsort(descending=True, stable=True)
    is_still = scale[order].numpy() < ELLIPSE_SCALE**2 / 2
    return Spots(_among(of_row, order).numpy(), fix.map(lambda values: values[order]), label[order.numpy()], is_still)
