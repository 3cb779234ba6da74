"""One event says little about its noise; a table of events from the same sensors says much."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_real, as_tensor
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers.events import EventTable, repeats
from tdoanet.solvers.fix import Fix, Status
from tdoanet.solvers.joint.adjustment import group_medians
from tdoanet.solvers.joint.evidence import MEDIAN_DEVIATE
from tdoanet.solvers.joint.steady import steady_errors
from tdoanet.solvers.noise import DECISIVE
from tdoanet.solvers.solve import solve

FEWEST_EVENTS = 5  # independent ones: repeats from one spot count for less
FEW_SPOTS, STRETCHES = 20, 32  # with fewer spots, a drift is looked for with each counted once in each stretch of time
MOST_EVENTS, MOST_ARRIVALS = 2000, 20_000  # more change nothing that matters
MOST_SENSORS = 500  # An event that more sensors hear measures its own noise well.
MOST_DOF = 50.0  # real events are never all alike
DIRECTION_RADII = 30.0  # The fit of an event that has only a direction starts so far out.
UNTRUSTED = 2 / 3  # of its events, each spot counted once: a sensor that is rejected in more hears only echoes
# A wrong survey shows as offsets, and as residuals that repeat at each spot, of about a third of the offsets' size.
# Fitting the offsets does not mend it, so offsets up to this many times those residuals count as an error of position.
SURVEY_LIKE = 3.0


@dataclass(frozen=True)
class PooledNoise:
    """What the events of a table have in common, as arguments for `solve`.

    Attributes:
        std: seconds, the noise of one measurement (an arrival or a pair, as given), less its steady part.
        std_dof: the degrees of freedom that ``std`` is worth. It is small where events differ widely in their noise,
            and 1 where they only repeat each other's errors.
        offsets: ``(sensors,)`` or ``(largest id + 1,)`` seconds by which each sensor is late at the time ``epoch``.
            They are shrunk towards 0 as far as the evidence for them is weak.
        offset_std: seconds, how far off those may be, in so far as that moves the sources.
        drifts: like ``offsets``, in seconds a second; None unless they outgrow the noise.
        drifting: whether the clocks drift, though the events come from too few spots to correct that.
        speed_factor: what the speed must be multiplied by; 1 if the events show no other.
        speed, speed_std: metres a second, the mean speed after that, and its error if it was fitted.
        extra_std: like ``offsets``, the further noise of each sensor that most events reject, such as one that hears
            only an echo. Its usual lateness is among the offsets. None if there is no such sensor.
    """

    std: float
    std_dof: float
    offsets: Tensor
    offset_std: float = 0.0
    drifts: Tensor | None = None
    epoch: float = 0.0
    drifting: bool = False
    speed_factor: float = 1.0
    speed: float = math.nan
    speed_std: float | None = None
    extra_std: Tensor | None = None
    stated_offsets: Tensor | None = field(default=None, repr=False)
    pairs: Tensor | None = field(default=None, repr=False)

    def arguments(self, ids: Array | None = None, times: Array | None = None) -> dict[str, Any]:
        """For ``solve(..., **pooled.arguments(ids, times))``, with the ``ids`` and ``times`` of the events to solve."""
        device = self.offsets.device
        sensor = slice(None) if ids is None else as_tensor(ids, "ids").to(device).long()
        offsets = self.offsets[sensor] if self.stated_offsets is None else self.offsets[sensor] + self.stated_offsets
        if self.drifts is not None:
            if times is None:
                raise ValueError("The clocks drift, so their offsets need a time. Pass times to arguments() as well.")
            elapsed = as_real(times, "times").to(device, torch.float64) - self.epoch
            offsets = offsets + self.drifts[sensor] * elapsed.unsqueeze(-1)
        speed = {} if self.speed_std is None else {"speed_factor": self.speed_factor, "speed_std": self.speed_std}
        std: Tensor | float = self.std
        if self.extra_std is not None:
            extra = (
                self.extra_std[sensor] if self.pairs is None else self.extra_std[sensor][..., self.pairs].norm(dim=-1)
            )
            std = (extra**2 + self.std**2).sqrt()
        return {"std": std, "std_dof": self.std_dof, "offsets": offsets, "offset_std": self.offset_std} | speed

    def describe(self, names: Sequence[str]) -> str:
        """What was found, in sentences. ``names`` are the sensors'."""
        parts = [f"The noise, pooled over the events, is {self.std:.3g} s."]
        if self.speed_std is not None:
            parts.append(
                f"The events show a speed of {self.speed:.6g} ± {self.speed_std:.2g} m/s, which is used in place of "
                f"{self.speed / self.speed_factor:.6g}."
            )
        if self.offsets.any():
            worst = int(self.offsets.abs().argmax())
            parts.append(
                f"Each sensor's steady offset is taken off; the largest is {self.offsets[worst]:+.3g} s, "
                f"at {names[worst]}."
            )
        if self.drifts is not None or self.drifting:
            done = (
                "The events come from too few spots to correct that."
                if self.drifting
                else "A steady drift is taken off."
            )
            parts.append(self.describe_drift(names, done))
        if self.extra_std is not None:
            echoes = ", ".join(names[sensor] for sensor in self.extra_std.nonzero()[:, 0].tolist())
            parts.append(f"Far off in most events, and so given less weight: {echoes}. Check their lines of sight.")
        return " ".join(parts)

    def describe_drift(self, names: Sequence[str], done: str = "The error bars grow with the residuals.") -> str:
        if self.drifts is None:
            return f"The clocks drift apart. {done} Synchronise them, or run `tdoanet calibrate` with a --known source."
        fast, slow = int(self.drifts.argmax()), int(self.drifts.argmin())
        return (
            f"The clocks drift apart: {names[fast]} gains {1e6 * (self.drifts[fast] - self.drifts[slow]):.3g} ppm on "
            f"{names[slow]}. {done} `tdoanet calibrate` finds the clocks, with their wander and jumps."
        )


@torch.no_grad()
def pool_noise(
    sensors: Array | Deployment,
    *,
    arrivals: Array | None = None,
    delays: Any = None,
    pairs: Array | None = None,
    ids: Array | None = None,
    times: Array | None = None,
    **known: Unpack[Knowledge],
) -> PooledNoise | None:
    """Measure what a batch of events share, or return None if fewer than five have a measurement to spare.

    It also returns None for events of over 500 sensors, which need no help. At most 2,000 evenly spaced events are
    read. The arguments are those of `solve`; ``speed_std=0`` holds the speed. Where a column is not the same sensor in
    every event, ``ids`` ``(..., sensors)`` numbers the sensors from 0. ``times`` ``(...)`` says when each event
    happened, in seconds, and lets clocks that drift apart be found.

    >>> sensors, sources = torch.rand(8, 3) * 100, torch.rand(500, 1, 3) * 100
    >>> arrivals = (sources - sensors).norm(dim=-1) / 343 + 1e-4 * torch.randn(500, 8)
    >>> pooled = pool_noise(sensors, speed=350, arrivals=arrivals)
    >>> round(pooled.std, 4), round(pooled.speed)
    (0.0001, 343)
    """
    given = Deployment.of(sensors, **known)
    table = EventTable.in_slots(given, ids, times, None, arrivals=arrivals, delays=delays, pairs=pairs)
    if (found := _pool(table)) is None:
        return None
    tensors: Any = {name: value.to(table.device) for name, value in vars(found).items() if isinstance(value, Tensor)}
    return replace(found, **tensors, stated_offsets=given.offsets)


@torch.no_grad()
def pool_events(table: EventTable, sample: EventTable | None = None) -> tuple[EventTable, PooledNoise | None]:
    """The table with the offsets and the speed that its events show, or a ``sample`` of them, and what was found.

    It also gets their noise, unless it has a floor under that. Noise that is stated as known leaves nothing to pool.
    """
    if table.is_noise_known or (found := _pool(table if sample is None else sample)) is None:
        return table, None
    ids = table.ids[:1] if (table.ids == table.ids[:1]).all() else table.ids
    known = replace(found, stated_offsets=table.deployment.offsets, pairs=table.pairs).arguments(ids, table.times)
    std, dof = torch.as_tensor(known.pop("std"), dtype=torch.float64), known.pop("std_dof")
    table = replace(table, deployment=Deployment.of(table.deployment, **known).flatten((len(table),)))
    return table if table.std is not None else replace(table, std=std.expand_as(table.values), std_dof=dof), found


def _pool(table: EventTable) -> PooledNoise | None:
    if len(table) < FEWEST_EVENTS or table.values.shape[1] == 0 or table.deployment.count > MOST_SENSORS:
        return None
    table = table[table.sample(MOST_EVENTS, MOST_ARRIVALS)]
    is_grouped = table.deployment.is_grouped
    if not is_grouped:  # stated errors would weigh the arrivals, and the noise is to be that of a plain one
        untied = None if (stated := table.deployment.clock_std) is None else stated.where(stated.isinf(), 0)
        table = replace(table, deployment=replace(table.deployment, position_std=None, clock_std=untied))
    table = replace(table, std=None, std_dof=None, device=torch.device("cpu"))
    fix = solve(table)
    usable = ((fix.noise > 0) & fix.direction.isfinite().all(1)).nonzero()[:, 0]
    if len(usable) < FEWEST_EVENTS:
        return None
    table, fix = table[usable], fix.map(lambda values: values[usable])
    positions = fix.position.where(
        fix.position.isfinite(), table.centres + DIRECTION_RADII * table.radius * fix.direction
    )
    spots = table.spots(positions)
    weights, steady = 1 / repeats(spots), None
    pooled = PooledNoise(1.0, 1.0, positions.new_zeros(table.sensors), pairs=table.pairs)

    variance, dof = _spread(fix, weights)
    own = ((dof * variance + fix.spare * fix.noise**2) / (dof + fix.spare)).sqrt()
    if weights.sum().round() >= FEWEST_EVENTS and not is_grouped:
        steady = steady_errors(table.as_arrivals(), positions, own, weights)
    is_repetitive = weights.sum() < min(FEW_SPOTS, len(table) / 2) and not is_grouped
    if is_repetitive and table.times.any() and (steady is None or steady.drifts is None):
        # Few spots cannot tell a drift from a slow move of their sources, but they show that there is one.
        stretch = table.times.argsort().argsort() * STRETCHES // len(table)
        by_time = steady_errors(table.as_arrivals(), positions, own, 1 / repeats(spots * STRETCHES + stretch), False)
        pooled = replace(pooled, drifting=by_time is not None and by_time.drifts is not None)
    if steady is not None:
        offsets = pooled.offsets if steady.offsets is None else steady.offsets
        factor = steady.speed_factor or 1.0
        pooled = replace(pooled, offsets=offsets, drifts=steady.drifts, epoch=steady.epoch, speed_factor=factor)
        late = replace(pooled, stated_offsets=table.deployment.offsets).arguments(table.ids, table.times)["offsets"]
        table = replace(table, deployment=Deployment.of(table.deployment, offsets=late, speed_factor=factor))
        fix = solve(table)
    if (untrusted := _untrusted(table, fix, weights) & (not is_grouped)).any():
        without = table.deployment.sensors.where(~untrusted[table.ids].unsqueeze(2), math.nan)
        fix = solve(replace(table, deployment=replace(table.deployment, sensors=without)))
        late, scatter = _lateness(table.as_arrivals(), fix.position, untrusted)
        # Only the trusted sensors can say where the spot is, so the scatter is doubled, to keep an echo from leading.
        pooled = replace(pooled, offsets=pooled.offsets + late * untrusted, extra_std=2 * scatter * untrusted)

    correlation, overall = _correlation(table, fix, spots[0])
    weights = ((fix.noise > 0) & (fix.status != Status.INCONSISTENT.value)) / (1 + (repeats(spots) - 1) * correlation)
    if not weights.any():
        return None
    variance, dof = _spread(fix, weights)
    speed = float(table.deployment.speed.mean())
    if steady is not None:
        variance /= max(1 - steady.determined / float(fix.spare.sum()), 0.5)
        survey = min(steady.offset_spread, SURVEY_LIKE * float(fix.noise.nanquantile(0.75)) * math.sqrt(overall))
        speed_std = None if steady.speed_factor is None else speed * steady.speed_error
        pooled = replace(pooled, offset_std=math.hypot(steady.offset_error, survey), speed_std=speed_std)
    dof = dof if weights.sum().round() >= FEWEST_EVENTS else 1.0
    if steady is None and not (pooled.drifting or is_grouped) and weights.sum() < min(FEW_SPOTS, len(table) / 2):
        spot, plain = fix.position.nanmedian(0).values, table.as_arrivals()
        if _is_one_spot(plain, spot, late := _lateness(plain, spot, untrusted)[0], variance):
            # Events that miss a sensor then agree with those that hear all. What the offsets hide stays in the ellipse.
            pooled, dof = replace(pooled, offsets=late, offset_std=math.sqrt(variance)), 1.0
    return replace(pooled, std=math.sqrt(variance * (1 if table.pairs is None else 2)), std_dof=dof, speed=speed)


def _untrusted(table: EventTable, fix: Fix, weights: Tensor) -> Tensor:
    """``(sensors,)``. Only events that reject some sensor, or could have, get a say."""
    able = table.heard & ((fix.spare + fix.rejected.sum(1) > 1) & fix.ok).unsqueeze(1)
    ids, say = table.ids[able], weights.unsqueeze(1).expand_as(able)[able]
    rejected, heard = (ids.bincount(votes, table.sensors) for votes in (say * fix.rejected[able], say))
    return (rejected > UNTRUSTED * heard) & (ids.bincount(minlength=table.sensors) >= 2 * FEWEST_EVENTS)


def _lateness(table: EventTable, positions: Tensor, untrusted: Tensor) -> tuple[Tensor, Tensor]:
    """``(sensors,)``: each one's median residual for sources at these ``positions``, and the scatter about it."""
    left = table.values - table.deployment.travel_times(positions)
    left = left - left.where(~untrusted[table.ids], math.nan).nanmedian(1, keepdim=True).values
    ids, left = table.ids[left.isfinite()], left[left.isfinite()]
    late = group_medians(left, ids, table.sensors).nan_to_num()
    return late, (group_medians((left - late[ids]).abs(), ids, table.sensors) / MEDIAN_DEVIATE).nan_to_num(
        table.crossing
    )


def _is_one_spot(table: EventTable, spot: Tensor, late: Tensor, variance: float) -> bool:
    """Whether a source at this spot suits most arrivals of every event, both with these offsets and without.

    Offsets alone would make one spot of any number that are each heard by other sensors.
    """
    left = table.values - table.deployment.travel_times(spot) - torch.stack([late, 0 * late])[:, table.ids]
    misfits = (left - left.nanmedian(2, keepdim=True).values).abs().nanmedian(2).values
    return bool((misfits**2 < DECISIVE * variance).all())


def _spread(fix: Fix, weights: Tensor) -> tuple[float, float]:
    """Each event's variance is taken to be drawn from a scaled inverse χ² distribution, so that its estimate from ν
    spare measurements is variance × F(ν, dof). Both numbers are fitted by maximum likelihood."""
    noise, spare, weights = (values[weights > 0].double() for values in (fix.noise, fix.spare, weights))
    cost, count = spare * noise**2, float(weights @ spare)
    dof = torch.logspace(0, math.log10(min(MOST_DOF, max(count / 2, 1))), 16, dtype=torch.float64).unsqueeze(1)
    variance, total = (noise.median() ** 2).expand_as(dof), spare + dof
    for _ in range(20):  # the likelihood's fixed point, for every dof at once
        variance = variance * ((total * cost / (cost + dof * variance)) @ weights).unsqueeze(1) / count
    likelihood = 2 * ((total / 2).lgamma() - (dof / 2).lgamma()) + dof * (dof * variance).log()
    best = ((likelihood - total * (cost + dof * variance).log()) @ weights).argmax()
    return float(variance[best]), float(dof[best])


def _correlation(table: EventTable, fix: Fix, spots: Tensor) -> tuple[Tensor, float]:
    """Between the residuals that events from one spot leave on one measurement: at each event's spot, and over all.

    It is 1 where there are no repeats to tell.
    """
    ids = table.ids if table.pairs is None else table.ids[:, table.pairs] @ torch.tensor([table.sensors, 1])
    kept = fix.inliers & (fix.noise > 0).unsqueeze(1) & fix.residuals.isfinite()
    residuals, spot = (fix.residuals / fix.noise.unsqueeze(1))[kept], spots.unsqueeze(1).expand_as(kept)[kept]
    keys, path = (ids[kept] * len(table) + spot).unique(return_inverse=True)
    sums, squares, counts = path.bincount(residuals), path.bincount(residuals**2), path.bincount()
    shared, most = ((keys % len(table)).bincount(x, len(table)) for x in (sums**2 - squares, (counts - 1) * squares))
    each, overall = ((a / b).where(b > 0, 1).clamp(0, 1) for a, b in ((shared, most), (shared.sum(), most.sum())))
    return each[spots], float(overall)
