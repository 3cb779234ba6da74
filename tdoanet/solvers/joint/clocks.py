"""A clock's parameters: offset(t) = the offset of its segment + drift · (t − middle) + wander(t).

Segments are the stretches between a clock's jumps. The wander is linear between evenly spaced knots, and 0 at the
ends. Its prior is a random walk in frequency, which is how a crystal follows the temperature.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from tdoanet.solvers.joint.terms import WIDE_CAUCHY, Linear, Prior

DRIFT = 50e-6  # seconds a second: the tolerance of a common crystal
USUAL_DRIFT = DRIFT / 3  # Makers keep three standard deviations within it.
WANDER = 2e-9  # the same, per √second: a drift that changes by about 0.1 ppm in an hour. It is only a first guess
# Events within this many crossings of the array's radius each count from their own zero, and date nothing.
SHORTEST_SPAN = 10.0


@dataclass(frozen=True)
class ClockParameters:
    """Where the clocks stand among the shared parameters: from ``first``, the drifts, the wander, then the offsets.

    Attributes:
        knots: how many lie from ``start`` to ``end`` seconds. With 2 there is no wander, and with 1 no drift.
        jumps: for each sensor that has any, their times in rising order.
    """

    first: int
    sensors: int
    start: float = 0.0
    end: float = 0.0
    knots: int = 1
    jumps: dict[int, Tensor] = field(default_factory=dict)

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def drifts(self) -> Tensor:
        """``(sensors,)`` columns, or none."""
        return self.first + torch.arange(self.sensors * (self.knots > 1))

    @property
    def offsets(self) -> Tensor:
        """``(segments,)`` columns, sensor by sensor and in order of time."""
        return self.first + self.sensors * (self.knots - 1) + torch.arange(len(self.owners))

    @cached_property
    def owners(self) -> Tensor:
        """``(segments,)``, the sensor of each."""
        counts = torch.tensor([1 + len(self.jumps.get(sensor, ())) for sensor in range(self.sensors)])
        return torch.repeat_interleave(counts)

    def segments(self, sensor: Tensor, time: Tensor) -> Tensor:
        segment = torch.searchsorted(self.owners, sensor.contiguous())
        for number, jumps in self.jumps.items():
            segment += (sensor == number) * torch.searchsorted(jumps, time.contiguous())
        return segment

    def at(self, sensor: Tensor, time: Tensor, wander: bool = True) -> Linear:
        """The offsets of these ``(rows,)`` sensors at these true times."""
        parts = [Linear.pick(self.offsets[self.segments(sensor, time)])]
        if self.knots > 1:
            parts.append(Linear(self.drifts[sensor, None], (time - self.middle).unsqueeze(1)))
        if self.knots > 2 and wander:
            place = ((time - self.start) / self._spacing).clamp(0, self.knots - 1).unsqueeze(1)
            knots = place.floor().long() + torch.arange(2)
            parts.append(self._wander(sensor, knots, 1 - (place - knots).abs()))
        return Linear.beside(parts)

    def drift_prior(self, bounds: Tensor | None = None) -> Prior:
        """``bounds`` ``(sensors,)`` seconds are how far the clocks may be off, if that is known.

        If not, the width is estimated. Some drifts look like a source that creeps, and the others say how large
        drifts are in this network.
        """
        prior = Prior(of=Linear.pick(self.drifts), std=USUAL_DRIFT, guess=USUAL_DRIFT, knee=WIDE_CAUCHY)
        if bounds is None:
            return prior
        return replace(prior, std=(2 * bounds / (self.end - self.start)).clamp(max=DRIFT), guess=None)

    def wander_prior(self, wander: float) -> Prior:
        """On the second differences of the knots, from a first estimate of their size in the unit of `WANDER`."""
        sensor, knot = torch.cartesian_prod(torch.arange(self.sensors), torch.arange(self.knots - 2)).T
        bend = torch.tensor([1, -2, 1], dtype=torch.float64) / math.sqrt(self._spacing**3)
        bends = self._wander(sensor, knot.unsqueeze(1) + torch.arange(3), bend)
        return Prior(of=bends, std=wander, guess=WANDER, knee=WIDE_CAUCHY)

    def with_knots(self, knots: int, shared: Tensor) -> tuple["ClockParameters", Tensor]:
        """The same drifting clocks on another number of knots, and the shared parameters for that."""
        inner = torch.linspace(self.start, self.end, knots, dtype=torch.float64)[1:-1]
        sensor, time = torch.arange(self.sensors).repeat_interleave(knots - 2), inner.repeat(self.sensors)
        wander = self.at(sensor, time)(shared) - self.at(sensor, time, wander=False)(shared)
        return replace(self, knots=knots), torch.cat(
            [shared[: self.first + self.sensors], wander, shared[self.offsets]]
        )

    @property
    def _spacing(self) -> float:
        return (self.end - self.start) / (self.knots - 1)

    def _wander(self, sensor: Tensor, knots: Tensor, values: Tensor) -> Linear:
        inner = knots.clamp(1, self.knots - 2)
        columns = self.first + self.sensors + sensor.unsqueeze(1) * (self.knots - 2) + inner - 1
        return Linear(columns, values * (inner == knots))
