"""`solve_series`: a source that stays still, measured again and again by sensors that move.

Such an event has thousands of rows, and some are wild. As in satellite laser ranging, they are reduced to normal
points. Each stands for a run of rows: it is what a first fit expects at the middle row, plus the run's median residual.
Those points go to `solve` as one event, in which every point has sensors of its own.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_pairs, as_real, as_tensor, require
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers.fix import Fix
from tdoanet.solvers.joint.adjustment import group_medians
from tdoanet.solvers.normalisation import LEAST_PATH
from tdoanet.solvers.problem import FAR_RADII
from tdoanet.solvers.solve import solve

POINTS = 96  # normal points of an event: enough to follow a survey's lines, and to show how errors persist
LAG = 2.0  # seconds: the prior on how much later a reply is received than its round trip says
FITS = 3  # the first is to the runs' plain medians


class _Rows(NamedTuple):
    """The usable rows, in order of event, of their sensors, and of time."""

    ends: Deployment  # with a batch of rows, and two sensors each: a pair's, or one as it sends and as it receives
    ids: Tensor  # (rows, 2)
    values: Tensor  # seconds
    std: Tensor
    event: Tensor
    signs: Tensor  # (2,), with which the two travel times add up to a value


def solve_series(
    sensors: Array | Deployment,
    *,
    times: Array,
    delays: Array | None = None,
    pairs: Array | None = None,
    round_trips: Array | None = None,
    ids: Array | None = None,
    events: Array | None = None,
    std: Array | None = None,
    method: Any = "auto",
    **known: Unpack[Knowledge],
) -> Fix:
    """Find a still source from measurements at many times. It runs on the CPU, and carries no gradients.

    Args:
        sensors: as for `solve`. Those that move have ``paths``.
        times: ``(rows,)`` seconds at which each delay was measured, or each ping was sent.
        delays, pairs: ``(rows,)`` seconds, and the ``(rows, 2)`` sensors of each.
        round_trips, ids: or else ``(rows,)`` seconds until the reply came, and the sensor of each; 0 by default.
        events: ``(rows,)`` whole numbers from 0, where the rows are of several sources. It adds a batch axis.
        std: the least noise of a row, in seconds. The residuals may show more.

    Returns:
        A `Fix` whose ``residuals`` and ``inliers`` are those of the normal points.

    >>> from tdoanet import Paths
    >>> times = torch.arange(0.0, 600, 2)
    >>> ship = torch.stack([times * (times / 50).cos(), times * (times / 50).sin(), 0 * times], 1)
    >>> paths = Paths.of(sensor=0, time=times, position=ship, count=1)
    >>> trips = 2 * (ship[:-1] - torch.tensor([40, -70, -900])).norm(dim=1) / 1485
    >>> sent, below = times[:-1] - trips / 2, ([-1e4] * 3, [1e4, 1e4, 0])
    >>> fix = solve_series(ship[:1], paths=paths, times=sent, round_trips=trips, speed=1500, bounds=below)
    >>> fix.position.round().tolist()
    [40.0, -70.0, -900.0]
    """
    deployment = Deployment.of(sensors, **known).on_cpu()
    if deployment.batch:
        raise ValueError(f"A series takes one deployment, got a batch of {deployment.batch}. Loop over it.")
    rows, count = _rows(deployment, times, delays, pairs, round_trips, ids, events, std)
    middle, point, sizes = _normal_points(rows, count)
    ends, is_ranged, present = rows.ends, round_trips is not None, sizes > 0
    speed = group_medians(ends.speed.expand(len(rows.event)), rows.event, count).nan_to_num(float(deployment.speed))
    values = rows.values * ends.speed / speed[rows.event]
    plain = replace(ends, speed=speed[rows.event], wind=None)
    places = ends.sensors[middle].where(present[..., None, None], torch.nan)
    # A sensor that moves little during a round trip measures twice the range from half-way.
    places, length = (places.mean(2), values) if is_ranged else (places.flatten(1, 2), plain.max_delays(_PAIR)[:, 0])
    at_points = _at_points(deployment, rows.ids[middle], places, speed, is_ranged)
    least = (rows.std.fmax(LEAST_PATH * length)[middle] / sizes.sqrt()).where(present, torch.nan)
    links = torch.arange(2 * sizes.shape[1]).view(-1, 2)
    left, expected = values, 0.0 * least
    for _ in range(FITS):
        points = expected + group_medians(left, point, sizes.numel()).view_as(sizes)
        measured: Any = {"round_trips": points} if is_ranged else {"delays": points, "pairs": links}
        fix = solve(at_points, **measured, std=least, std_dof=0, method=method)
        far = at_points.centre + FAR_RADII * fix.direction * (places - at_points.centre[:, None]).norm(dim=2).nanmean()
        source = fix.position.where(fix.position.isfinite(), far)
        travel = at_points.travel_times(source).nan_to_num()
        expected = 2 * travel if is_ranged else travel[:, ::2] - travel[:, 1::2]
        legs = plain.travel_times(source[rows.event]).nan_to_num()
        left = values - legs @ rows.signs
        if is_ranged:
            slowing, lag = _slowing_and_lag(left, legs, plain.travel(source[rows.event])[1].sum(1), point, fix.inliers)
            left = left - slowing[rows.event] * legs.sum(1) - lag[rows.event] * _range_rates(legs)
            expected = expected * (1 + slowing[:, None])
    fix = _widened(fix, rows.ids[middle], deployment.count)
    return fix.map(lambda field: field[0]) if events is None else fix


_PAIR = torch.tensor([[0, 1]], device="cpu")


def _rows(
    deployment: Deployment,
    times: Array,
    delays: Array | None,
    pairs: Array | None,
    trips: Array | None,
    ids: Array | None,
    events: Array | None,
    std: Array | None,
) -> tuple[_Rows, int]:
    """Check the rows, and take off what the clocks and the wind add. Also returns the number of events."""
    if (delays is None) == (trips is None) or (delays is None) != (pairs is None):
        raise ValueError("Give either delays with their pairs, or round_trips.")
    kind, seconds = "delays" if trips is None else "round_trips", as_real(times, "times").detach().cpu().double()
    given = {kind: delays if trips is None else trips, "std": std, "events": events, "ids": ids}
    tensors = {name: as_tensor(0 if value is None else value, name).detach().cpu() for name, value in given.items()}
    for name, tensor in tensors.items():
        if seconds.ndim != 1 or not len(seconds) or tensor.shape not in ((), seconds.shape):
            raise ValueError(f"times and {name} must have one value for each row, got {seconds.shape}, {tensor.shape}.")
    values, errors, event, sensor = (tensor.expand_as(seconds) for tensor in tensors.values())
    require(seconds.isfinite(), seconds, "times", "finite")
    require((event >= 0) & (event % 1 == 0), event, "events", "whole numbers from 0")
    require((sensor >= 0) & (sensor < deployment.count), sensor, "ids", f"from 0 to {deployment.count - 1}")
    both = sensor.long()[:, None].expand(-1, 2) if pairs is None else as_pairs(pairs, deployment.count, seconds.device)
    both, values = both.expand(len(seconds), 2) if len(both) == 1 else both, values.double()
    if len(both) != len(seconds):
        raise ValueError(f"pairs must have shape ({len(seconds)}, 2), one for each delay, got {tuple(both.shape)}.")
    ends = deployment.at(torch.stack([seconds, seconds + values.nan_to_num() * (trips is not None)], 1), both)
    if trips is None and (late := ends.lateness()) is not None:
        values = values - late[:, 0] + late[:, 1]
    usable = values.isfinite() & (True if ends.clock_std is None else ends.clock_std.isfinite().all(-1))
    order = seconds.argsort(stable=True)
    order = order[
        ((event.long() * deployment.count + both[:, 0]) * deployment.count + both[:, 1])[order].argsort(stable=True)
    ]
    order = order[usable[order]] if usable.any() else order[:1]
    ends = replace(ends, offsets=None).flatten((len(seconds),))[order]
    ends = replace(ends, sensors=ends.sensors.expand(len(order), -1, -1))
    signs = torch.tensor([1, -1 if trips is None else 1], dtype=torch.float64)
    values = values.where(usable, torch.nan)
    rows = _Rows(ends, both[order], values[order], errors[order].double(), event[order].long(), signs)
    return rows, int(event.max()) + 1


def _normal_points(rows: _Rows, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The middle row ``(events, points)`` of each point, the flat point of each row, and each point's rows."""
    keys = torch.column_stack([rows.event, rows.ids])
    _, series, lengths = keys.unique_consecutive(dim=0, return_inverse=True, return_counts=True)
    firsts = lengths.cumsum(0) - lengths
    owner = rows.event[firsts]
    shares = (POINTS * lengths // rows.event.bincount()[owner]).clamp(min=1).minimum(lengths)
    totals = owner.bincount(shares.double(), count).long()
    before = shares.cumsum(0) - shares - (totals.cumsum(0) - totals)[owner]
    within = (torch.arange(len(series)) - firsts[series]) * shares[series] // lengths[series]
    width = max(int(totals.max()), 2)
    point = rows.event * width + before[series] + within
    sizes = point.bincount(minlength=count * width)
    middle = (sizes.cumsum(0) - sizes + sizes // 2).clamp(max=len(point) - 1)
    return middle.view(count, width), point, sizes.view(count, width)


def _range_rates(legs: Tensor) -> Tensor:
    """How fast each round trip's second leg grows, in seconds a second, from its ``(rows, 2)`` travel times."""
    return (legs.diff()[:, 0] / legs.sum(1)).nan_to_num()


def _slowing_and_lag(
    left: Tensor, legs: Tensor, gradient: Tensor, point: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor]:
    """For each event, the share by which its signal is slower, and the seconds by which its replies lag on the path.

    A transponder takes about a second to reply, and the ship moves on meanwhile. A path's own times may be off too.
    Both are fitted to the normal points' residuals, beside a move of the source.
    """
    columns = torch.column_stack([legs.sum(1), _range_rates(legs), gradient.nan_to_num(), left])
    medians = torch.stack([group_medians(column, point, kept.numel()) for column in columns.T], 1)
    design, residuals = (medians.view(*kept.shape, -1).nan_to_num() * kept[..., None]).tensor_split([-1], 2)
    normal, fitted = design.mT @ design, torch.linalg.lstsq(design, residuals, driver="gelsd").solution
    normal[:, 1, 1] += (residuals - design @ fitted).square().sum((1, 2)) / LAG**2  # the points' errors persist
    return (torch.linalg.pinv(normal, hermitian=True) @ design.mT @ residuals)[:, :2, 0].unbind(1)


def _at_points(deployment: Deployment, ids: Tensor, places: Tensor, speed: Tensor, is_ranged: bool) -> Deployment:
    """With a sensor for each end of each point. A clock's error lasts through the series, and a node's does not."""
    slots = ids[..., 0] if is_ranged else ids.flatten(1)
    clocks = torch.arange(deployment.count).double() if deployment.clock_ids is None else deployment.clock_ids
    still = replace(deployment, clocks=None, paths=None, weather=None, offsets=None, wind=None, recorders=clocks)
    still = replace(still.at(None, slots), sensors=places, speed=speed)
    if still.nodes is None or is_ranged:
        return still
    return replace(still, nodes=still.nodes * slots.shape[1] + torch.arange(slots.shape[1]) // 2)


def _widened(fix: Fix, ids: Tensor, sensors: int) -> Fix:
    """For errors that last from point to point, as in a first-order autoregression; and with each sensor's verdict."""
    residuals = fix.residuals.where(fix.inliers, 0.0).nan_to_num()
    kept = ((residuals[:, 1:] * residuals[:, :-1]).sum(1) / residuals.square().sum(1)).nan_to_num().clamp(min=0)
    factor = ((1 + kept) / (1 - kept)).minimum(fix.spare.clamp(min=1))
    heard, used = (
        torch.zeros(len(ids), sensors).scatter_add_(1, ids.flatten(1), mask.float().repeat_interleave(2, 1)) > 0
        for mask in (fix.residuals.isfinite(), fix.inliers)
    )
    return replace(
        fix,
        covariance=fix.covariance * factor[:, None, None],
        azimuth_std=fix.azimuth_std * factor.sqrt(),
        elevation_std=fix.elevation_std * factor.sqrt(),
        rejected=heard & ~used,
    )
