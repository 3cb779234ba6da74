"""The table of events: what measuring gives, and what `solve`, `calibrate` and `track` take."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import Tensor

from tdoanet.dsp import evenly
from tdoanet.inputs import Array, as_real, as_tensor
from tdoanet.model import Deployment, Knowledge
from tdoanet.model.nodes import FREE_CLOCK, group_means, leaders
from tdoanet.solvers.bearings import CORNERS, bearing_nodes
from tdoanet.solvers.measurements import check_measurements
from tdoanet.solvers.noise import KNOWN
from tdoanet.solvers.pairs import arrivals_from_pairs, node_arrivals

MOST_ID = 10**7
MOST_VALUES = 2**22  # events times sensors squared, which bounds the memory that pairs need
ROUNDED_VALUES, FINEST_ROUNDING = 3, 1e-3  # So many show a rounding, which matters from this share of a crossing.
SPOT = 0.1  # radii: sources that are this close share their paths, and so the errors of those
SPOT_GRIDS = 4  # shifted copies of the grid that sorts sources into spots, since a spot may lie on a cell's edge


@dataclass(frozen=True, eq=False)
class EventTable:
    """Events of one deployment, on the CPU and in float64. Make one with `of`. ``table[rows]`` picks some.

    A slot is a column of the arrivals, and ``ids`` says which sensor fills it.

    Attributes:
        deployment: as it is for each event: with one batch axis, and a sensor a slot.
        values: ``(events, slots)`` arrivals or, with ``pairs``, ``(events, pairs)`` delays. NaN where missing.
        std, std_dof: their noise, and how sure that is, as for `solve`.
        ids: ``(events, slots)``, numbered from 0 to ``sensors`` - 1.
        times: ``(events,)`` seconds from which each event's arrivals count, or at which its delays were measured.
        labels: ``(events,)`` whole numbers that say which source each event is, if that is known.
        index: ``(events,)``, each one's place in the table that was given.
        network: the deployment with a row for each sensor, if each keeps to one place.
        device: where `solve` runs.
        rounding: the seconds to which the times were rounded, if `with_rounding` found any.
    """

    deployment: Deployment
    values: Tensor
    pairs: Tensor | None
    std: Tensor | None
    std_dof: float | None
    ids: Tensor
    times: Tensor
    labels: Tensor | None
    index: Tensor
    sensors: int
    network: Deployment | None
    device: torch.device
    rounding: float = 0.0

    @classmethod
    def of(
        cls,
        sensors: Array | Deployment,
        *,
        arrivals: Array | None = None,
        delays: Any = None,
        pairs: Array | None = None,
        std: Array | None = None,
        std_dof: float | None = None,
        ids: Array | None = None,
        times: Array | None = None,
        labels: Array | None = None,
        **known: Unpack[Knowledge],
    ) -> "EventTable":
        """Check the events. The arguments are those of `solve`, and the attributes of the same names.

        Without ``ids``, each sensor has its own column. Clocks, paths and weather are read at each event's time.

        >>> from tdoanet import solve
        >>> sensors = torch.tensor([[0.0, 0], [80, 0], [0, 60], [80, 60], [40, 90]], dtype=torch.float64)
        >>> ids = torch.tensor([[3, 1, 0, 4]])
        >>> arrivals = (sensors[ids] - torch.tensor([30, 20])).norm(dim=-1) / 343
        >>> solve(EventTable.of(sensors, speed=343, arrivals=arrivals, ids=ids)).position.round().tolist()
        [[30.0, 20.0]]
        """
        network, slots = Deployment.of(sensors, **known), None if ids is None else as_tensor(ids, "ids").cpu()
        if slots is not None and (slots.is_floating_point() or ((slots < 0) | (slots >= network.count)).any()):
            raise ValueError(f"ids must number the sensors from 0 to {network.count - 1}, got {ids!r:.80}.")
        readings = None if times is None else as_real(times, "times").cpu().double().unsqueeze(-1)
        if arrivals is not None and (network.clocks is not None or network.changes):
            readings = as_real(arrivals, "arrivals").cpu() + (0 if readings is None else readings)
        deployment = network.at(readings, None if slots is None else slots.long())
        measured = {"arrivals": arrivals, "delays": delays, "pairs": pairs, "std": std, "std_dof": std_dof}
        return replace(
            cls.in_slots(deployment, slots, times, labels, **measured), sensors=network.count, network=network
        )

    @classmethod
    def of_bearings(
        cls,
        sensors: Array | Deployment,
        bearings: Array,
        *,
        elevations: Array | None = None,
        bearing_std: Array | None = None,
        arrivals: Array | None = None,
        std: Array | None = None,
        ids: Array | None = None,
        times: Array | None = None,
        labels: Array | None = None,
        **known: Unpack[Knowledge],
    ) -> "EventTable":
        """From ``(events, sensors)`` degrees clockwise from +y, towards the source, and NaN where there is none.

        ``elevations`` are degrees upwards, and ``bearing_std`` the degrees of error in both. ``arrivals`` and their
        ``std`` sharpen the positions. Each bearing becomes a small node of four slots, which all have its sensor's id.

        >>> from tdoanet import solve
        >>> table = EventTable.of_bearings([[0, 0], [100, 0]], [[45, 315]], bearing_std=2, speed=343)
        >>> solve(table).position.round().tolist()
        [[50.0, 50.0]]
        """
        degrees = as_real(bearings, "bearings").double()
        clock = degrees * 0 if arrivals is None else arrivals
        table = cls.of(sensors, arrivals=clock, std=std, ids=ids, times=times, labels=labels, **known)
        return table.with_bearings(degrees, elevations, bearing_std, timed=arrivals is not None)

    def with_bearings(
        self, bearings: Array, elevations: Array | None, bearing_std: Array | None, timed: bool
    ) -> "EventTable":
        """`of_bearings`, from a table that has a slot for each. Its arrivals are used only if it is ``timed``."""
        nodes = bearing_nodes(self.deployment, self.values, self.std, bearings, elevations, bearing_std, timed)
        ids = self.ids.repeat_interleave(CORNERS, 1)
        return replace(self, **nodes._asdict(), std_dof=None, ids=ids, network=None)

    @classmethod
    def in_slots(
        cls, deployment: Deployment, ids: Array | None, times: Array | None, labels: Array | None, **measured: Any
    ) -> "EventTable":
        """`of`, from a deployment that has a sensor for each slot already."""
        deployment, checked, batch = check_measurements(deployment, **measured)
        count, shape = checked.events, (*batch, deployment.count)
        names = torch.arange(deployment.count) if ids is None else as_tensor(ids, "ids").cpu()
        if names.is_floating_point() or not _fits(names, shape) or ((names < 0) | (names > MOST_ID)).any():
            raise ValueError(f"ids must number the sensors from 0 and have shape {shape}, got {ids!r:.80}.")
        seconds = torch.zeros(()) if times is None else as_real(times, "times").detach().cpu()
        if not _fits(seconds, batch) or not seconds.isfinite().all():
            raise ValueError(f"times must be finite seconds of shape {batch}, one for each event, got {times!r:.80}.")
        tags = None if labels is None else as_tensor(labels, "tags").cpu()
        if tags is not None and (tags.shape != batch or tags.is_floating_point() or (tags < 0).any()):
            raise ValueError(f"tags must be {batch} whole numbers from 0, one for each event, got {labels!r:.80}.")
        values = checked.values.detach().cpu().T.expand(count, -1)
        return cls(
            deployment=deployment.on_cpu(),
            values=values,
            pairs=None if checked.pairs is None else checked.pairs.cpu(),
            std=None if checked.std is None else checked.std.detach().cpu().T.expand_as(values),
            std_dof=checked.noise.dof if checked.noise.stated and checked.noise.dof != KNOWN else None,
            ids=names.long().expand(shape).reshape(count, deployment.count),
            times=seconds.double().expand(batch).reshape(count),
            labels=None if tags is None else tags.long().reshape(count),
            index=torch.arange(count),
            sensors=int(names.max()) + 1 if names.numel() else 0,
            network=None,
            device=checked.values.device,
        )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor) -> "EventTable":
        names = "deployment", "values", "std", "ids", "times", "labels", "index"
        return replace(self, **{name: value[rows] for name in names if (value := getattr(self, name)) is not None})

    @property
    def is_noise_known(self) -> bool:
        return self.std is not None and self.std_dof is None

    def arguments(self, **given: Any) -> dict[str, Any]:
        """The measurements and their noise, for `solve`. Whatever is ``given`` besides the table is refused."""
        if extra := [name for name, value in given.items() if value is not None]:
            raise ValueError(f"An EventTable holds its own {extra[0]}. Leave that out, or give it to EventTable.of.")
        arrivals, delays = (self.values, None) if self.pairs is None else (None, self.values)
        return {"arrivals": arrivals, "delays": delays, "pairs": self.pairs, "std": self.std, "std_dof": self.std_dof}

    @cached_property
    def heard(self) -> Tensor:
        """``(events, slots)``."""
        usable, deployment = self.values.isfinite(), self.deployment
        if self.pairs is not None:
            counts = torch.zeros(self.ids.shape, dtype=torch.int16)
            usable = counts.index_add_(1, self.pairs.T.flatten(), usable.short().repeat(1, 2)) > 0
        usable = usable & deployment.sensors.isfinite().all(-1)
        return usable if deployment.clock_std is None else usable & deployment.clock_std.isfinite()

    def sample(self, events: int, arrivals: int, favoured: Tensor | None = None) -> Tensor:
        """The rows of about so many evenly spaced events at most. Sensors that are seldom heard keep more of theirs.

        The ``favoured`` events ``(events,)`` are sampled apart, with as large an allowance.
        """
        if favoured is not None:
            parts = (part.nonzero()[:, 0] for part in (favoured, ~favoured))
            return torch.cat([rows[self[rows].sample(events, arrivals)] for rows in parts]).sort().values
        if self.pairs is not None:
            events = min(events, MOST_VALUES // self.ids.shape[1] ** 2)
        counts = self.ids[self.heard].bincount(minlength=self.sensors).clamp(min=1)
        need, sizes = ((1 / counts.double())[self.ids] * self.heard).amax(1), self.heard.sum(1)
        if len(self) <= events and sizes.sum() <= arrivals:
            return torch.arange(len(self))
        order = (evenly(len(self)) / need).argsort()[:events]
        return order[sizes[order].cumsum(0) <= arrivals].sort().values

    def with_rounding(self) -> "EventTable":
        """With the error of times that are all multiples of a second, or of a tenth, and so on."""
        values = self.values[self.values.isfinite()][:MOST_VALUES]
        for step in (10.0**-digits for digits in range(10)) if len(values) >= ROUNDED_VALUES + len(self) else ():
            if step < FINEST_ROUNDING * self.crossing or (self.std is not None and self.std.nanmedian() > step / 4):
                break
            if ((values / step - (values / step).round()).abs() < 1e-4).all():
                deployment = self.deployment.with_clock_errors(self.values.new_full(self.ids[:1].shape, step / 12**0.5))
                return replace(self, deployment=deployment, rounding=step)
        return self

    def as_arrivals(self) -> "EventTable":
        """With pairs turned into arrivals, and the sensors' known offsets taken off."""
        values, std, deployment = self.values, self.std, self.deployment
        if self.pairs is not None:
            if std is not None:  # a pair's noise is that of two arrivals
                typical = std.where(values.isfinite(), torch.nan).nanmedian(1, keepdim=True).values
                std = typical.expand_as(self.ids) / 2**0.5
            if deployment.nodes is None:
                values = arrivals_from_pairs(values, self.pairs, self.ids.shape[1])
            else:
                values, tied = node_arrivals(values, self.pairs, leaders(deployment.nodes))
                own = 0.0 if deployment.node_std is None else deployment.node_std
                deployment = replace(deployment, node_std=(tied.double() * own).where(tied, FREE_CLOCK + self.crossing))
        late = deployment.offsets
        values = (values if late is None else values - late).where(self.heard, torch.nan)
        return replace(self, deployment=replace(deployment, offsets=None), values=values, pairs=None, std=std)

    def as_single_pairs(self) -> "EventTable":
        """Events of two sensors and one delay each, as two arrivals that share the delay's error."""
        assert self.pairs is not None
        column = self.values.isfinite().long().argmax(1, keepdim=True)
        halves = self.values.gather(1, column) * (0.5 - self.pairs[column, 0])
        std = None if self.std is None else (self.std.gather(1, column) / 2**0.5).expand(-1, 2)
        return replace(self, values=torch.cat([halves, -halves], 1), pairs=None, std=std)

    def at_places(self, sensors: Tensor) -> "EventTable":
        """With each sensor at its place in ``(sensors, dims)``. One that moves has its path start there."""
        assert self.network is not None
        moves = 0.0 if self.network.paths is None else self.deployment.sensors - self.network.sensors[self.ids]
        deployment = replace(self.deployment, sensors=sensors[self.ids] + moves)
        return replace(self, deployment=deployment, network=replace(self.network, sensors=sensors))

    @cached_property
    def centres(self) -> Tensor:
        """``(events, dims)``, of the sensors that heard each event."""
        return self._placed.nanmean(1)

    @cached_property
    def radius(self) -> float:
        """Metres: the RMS distance of those sensors from their centre, in the median event."""
        return float((self._placed - self.centres.unsqueeze(1)).square().sum(2).nanmean(1).nanmedian().sqrt())

    @cached_property
    def span(self) -> float:
        """Metres over which a wavefront is measured: the like radius of the nodes, or else of all the sensors."""
        if self.deployment.nodes is None:
            return self.radius
        placed, nodes = self._placed.nan_to_num(), leaders(self.deployment.nodes).unsqueeze(2)
        arms = (placed - group_means(placed, self.heard.unsqueeze(2), nodes, 1))[self.heard].square().sum(1)
        return float(arms[arms > 0].mean().sqrt().nan_to_num(self.radius))

    def each(self, values: Tensor | None) -> Tensor:
        """For each arrival, from a field of the deployment that has the axes ``(events, slots)`` or the first; or 0."""
        values = self.values.new_zeros(1) if values is None else values
        return (values if values.ndim == 2 else values[:, None]).expand_as(self.heard)[self.heard]

    @property
    def crossing(self) -> float:
        """Seconds that a signal takes over the radius."""
        return self.radius / float(self.deployment.speed.mean())

    def spots(self, positions: Tensor, kinds: Tensor | None = None) -> Tensor:
        """``(SPOT_GRIDS, events)`` labels, equal for sources at about one place and, if given, of one kind.

        Far sources in one direction count as one spot, since their signals cross the network alike.
        """
        kinds = torch.zeros_like(self.index) if kinds is None else kinds
        placed, ids, width = self._placed[self.heard], self.ids[self.heard], SPOT * self.radius
        one_place = placed.new_zeros(self.sensors, placed.shape[1]).index_copy_(0, ids, placed)
        if (placed - one_place[ids]).norm(dim=1).median() > width:  # each event has a frame of its own
            nearest = (self._placed - positions.unsqueeze(1)).norm(dim=2).nan_to_num(math.inf).argmin(1)
            rows = torch.arange(len(self))
            places, kinds = positions - self._placed[rows, nearest], kinds * self.sensors + self.ids[rows, nearest]
        else:
            places, reach = positions - placed.mean(0), (placed - placed.mean(0)).norm(dim=1).max()
            places = places * (2 * reach / places.norm(dim=1, keepdim=True)).clamp(max=1)
        labels = []
        for grid in range(SPOT_GRIDS):
            label = kinds
            for cell in (places[:, :2] / width + (grid + 0.5) / SPOT_GRIDS).floor().T:
                label = (label * len(self) + cell.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
            labels.append(label)
        return torch.stack(labels)

    @cached_property
    def _placed(self) -> Tensor:
        return self.deployment.sensors.where(self.heard.unsqueeze(2), torch.nan)


def repeats(spots: Tensor) -> Tensor:
    """``(events,)``, how many events share each one's spot, itself included."""
    return torch.stack([label.bincount()[label] for label in spots]).amax(0).double()


def _fits(values: Tensor, shape: tuple[int, ...]) -> bool:
    return values.ndim <= len(shape) and all(a in (1, b) for a, b in zip(values.shape[::-1], shape[::-1], strict=False))
