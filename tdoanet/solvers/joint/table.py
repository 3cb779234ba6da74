"""A table of events from one network, as pooling and calibration read it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_real, as_tensor
from tdoanet.model import Deployment
from tdoanet.solvers.joint.terms import Arrivals
from tdoanet.solvers.measurements import check_measurements

GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples fill the unit interval evenly, however many are taken
MOST_ID = 10**7
MOST_VALUES = 2**22  # events times sensors squared, which bounds the memory that pairs need
SPOT = 0.1  # radii: sources that are this close share their paths, and so the errors of those
SPOT_GRIDS = 4  # shifted copies of the grid that sorts sources into spots, since a spot may lie on a cell's edge
REWEIGHTINGS = 8  # steps of a robust fit to pairs, after which a wrong pair has no say


@dataclass(frozen=True)
class Table:
    """Events on the CPU, in float64. A slot is a column of the arrivals, and ``ids`` says which sensor fills it."""

    deployment: Deployment  # with one batch axis, and a sensor a slot
    values: Tensor  # (events, slots or pairs) seconds; NaN if missing
    pairs: Tensor | None
    std: Tensor | None  # like values
    ids: Tensor  # (events, slots)
    times: Tensor  # (events,) seconds: when each event happened, or the origin of its arrivals
    index: Tensor  # (events,): each one's place in the batch that was given
    sensors: int

    @classmethod
    def of(cls, deployment: Deployment, ids: Array | None, times: Array | None, **measured: Any) -> "Table":
        """``measured`` holds ``arrivals``, ``delays``, ``pairs`` and perhaps ``std``, as `solve` takes them."""
        deployment, checked, batch = check_measurements(deployment, **measured)
        count, shape = checked.events, (*batch, deployment.count)
        names = torch.arange(deployment.count) if ids is None else as_tensor(ids, "ids").cpu()
        if names.is_floating_point() or not _fits(names, shape) or ((names < 0) | (names > MOST_ID)).any():
            raise ValueError(f"ids must number the sensors from 0 and have shape {shape}, got {ids!r:.80}.")
        seconds = torch.zeros(()) if times is None else as_real(times, "times").detach().cpu()
        if not _fits(seconds, batch) or not seconds.isfinite().all():
            raise ValueError(f"times must be finite seconds of shape {batch}, one for each event, got {times!r:.80}.")
        values = checked.values.detach().cpu().T.expand(count, -1)
        return cls(
            deployment.on_cpu(),
            values,
            None if checked.pairs is None else checked.pairs.cpu(),
            None if checked.std is None else checked.std.detach().cpu().T.expand_as(values),
            names.long().expand(shape).reshape(count, deployment.count),
            seconds.double().expand(batch).reshape(count),
            torch.arange(count),
            int(names.max()) + 1 if names.numel() else 0,
        )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor) -> "Table":
        fields = {name: getattr(self, name) for name in ("deployment", "values", "std", "ids", "times", "index")}
        return replace(self, **{name: value[rows] for name, value in fields.items() if value is not None})

    @property
    def measured(self) -> dict[str, Any]:
        """The measurements, as arguments of `solve`."""
        return {"arrivals": self.values} if self.pairs is None else {"delays": self.values, "pairs": self.pairs}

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
        order = ((torch.arange(len(self), dtype=torch.float64) * GOLDEN % 1) / need).argsort()[:events]
        return order[sizes[order].cumsum(0) <= arrivals].sort().values

    def as_arrivals(self) -> "Table":
        """With pairs turned into arrivals, and what is known of each sensor's lateness taken off."""
        values, std = self.values, self.std
        if self.pairs is not None:
            if std is not None:  # a pair's noise is that of two arrivals
                std = (
                    std.where(values.isfinite(), torch.nan).nanmedian(1, keepdim=True).values.expand_as(self.ids)
                    / 2**0.5
                )
            values = arrivals_from_pairs(values, self.pairs, self.ids.shape[1])
        late = self.deployment.lateness()
        values = (values if late is None else values - late).where(self.heard, torch.nan)
        return replace(
            self, deployment=replace(self.deployment, offsets=None, wind=None), values=values, pairs=None, std=std
        )

    def at_places(self, sensors: Tensor) -> "Table":
        """With each sensor at its place in ``(sensors, dims)``."""
        return replace(self, deployment=replace(self.deployment, sensors=sensors[self.ids]))

    @cached_property
    def centres(self) -> Tensor:
        """``(events, dims)``, of the sensors that heard each event."""
        return self._placed.nanmean(1)

    @cached_property
    def radius(self) -> float:
        """Metres: the RMS distance of those sensors from their centre, in the median event."""
        return float((self._placed - self.centres.unsqueeze(1)).square().sum(2).nanmean(1).nanmedian().sqrt())

    @property
    def crossing(self) -> float:
        """Seconds that a signal takes over the radius."""
        return self.radius / float(self.deployment.speed.mean())

    def term(self, **fields: Any) -> Arrivals:
        """The arrivals that were heard, in the order of ``heard.nonzero()``, with these further ``fields``."""
        event, slowness = self.heard.nonzero()[:, 0].contiguous(), (1 / self.deployment.speed).expand(len(self))
        sensor, time = self._placed[self.heard], self.values[self.heard]
        return Arrivals(event=event, time=time, sensor=sensor, slowness=slowness[event], std=1.0, **fields)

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


def arrivals_from_pairs(delays: Tensor, pairs: Tensor, sensors: int) -> Tensor:
    """The ``(events, sensors)`` arrivals whose differences fit ``(events, pairs)`` delays, wrong ones aside.

    Only sensors that a chain of pairs joins to the best-joined one get an arrival. The others are NaN.
    """
    (first, second), known = pairs.T, delays.isfinite()
    delays, weights = delays.nan_to_num(0, 0, 0), known.double()

    def adjacency(weights: Tensor) -> Tensor:
        half = weights.new_zeros(len(weights), sensors**2).index_add_(1, first * sensors + second, weights)
        return half.view(-1, sensors, sensors) + half.view(-1, sensors, sensors).mT

    links = adjacency(weights)
    hub = torch.nn.functional.one_hot(links.sum(2).argmax(1), sensors).bool()
    joined = hub
    while not (grown := joined | ((links * joined.unsqueeze(1)).sum(2) > 0)).equal(joined):
        joined = grown
    for _ in range(REWEIGHTINGS if len(pairs) >= sensors else 1):
        links, pulls = adjacency(weights), weights * delays
        pull = pulls.new_zeros(joined.shape).index_add_(1, first, pulls).index_add_(1, second, -pulls)
        arrivals = torch.linalg.solve(torch.diag_embed(links.sum(2) + (hub | ~joined)) - links, pull)
        misfit = (delays - arrivals[:, first] + arrivals[:, second]).abs()
        typical = misfit.where(known, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num()
        typical = typical + 1e-9 * delays.abs().amax(1, keepdim=True) + 1e-300
        weights = known * (2 * typical / misfit).square().clamp(1e-9, 1)
    return arrivals.where(joined, torch.nan)


def _fits(values: Tensor, shape: tuple[int, ...]) -> bool:
    return values.ndim <= len(shape) and all(a in (1, b) for a, b in zip(values.shape[::-1], shape[::-1], strict=False))
