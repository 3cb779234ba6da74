"""What each sensor's clock reads at each true time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Seconds a second. No crystal is off by 1%, so a steeper stretch between two knots is a jump.
STEEPEST_DRIFT = 0.01
# How far a drift may change outside the span of the knots, as a share of the clocks' RMS drift. Crystals that differ
# by 20 ppm move by about 1 ppm with the day's temperature.
DRIFT_CHANGE = 0.05


class Knots(NamedTuple):
    """One clock. Each field is ``(knots,)`` seconds, in order of time."""

    time: np.ndarray
    offset: np.ndarray
    std: np.ndarray

    def drift(self) -> tuple[float, float]:
        """The mean drift in seconds a second, jumps left out, and the RMS by which it wanders."""
        span, rise = np.diff(self.time), np.diff(self.offset)
        steady = np.abs(rise) < STEEPEST_DRIFT * span
        if not steady.any():
            return 0.0, 0.0
        span, rise = span[steady], rise[steady]
        drift = rise.sum() / span.sum()
        return float(drift), float(np.average((rise / span - drift) ** 2, weights=span) ** 0.5)


@dataclass(frozen=True, eq=False)
class Clocks:
    """For each sensor, the seconds by which its clock reads ahead: ``reading = time + offset(time)``.

    An offset is linear between knots. Two knots at one time are a jump. Beyond the ends a clock keeps its mean drift,
    and its std grows. An infinite std marks a clock that is not tied to the others.

    The methods return offsets, not corrected times. Float64 seconds since 1970 are only good to 0.2 µs, which is ample
    for looking an offset up, but not for holding an arrival: take the offset off a time that has a nearer origin.

    Attributes:
        knots: one `Knots` for each sensor.
        dated: whether the times are seconds since 1970 in UTC. Otherwise they count from the data's own zero.

    >>> clocks = Clocks.of(sensor=[1, 1], time=[0, 100], offset=[2.0, 2.005], count=2)
    >>> clocks.offset([0, 1, 1], [50, 50, 200]).round(6).tolist()
    [0.0, 2.0025, 2.01]
    """

    knots: tuple[Knots, ...]
    dated: bool = False

    @classmethod
    def of(
        cls,
        *,
        sensor: ArrayLike,
        offset: ArrayLike,
        time: ArrayLike = 0.0,
        std: ArrayLike = 0.0,
        count: int | None = None,
        dated: bool = False,
    ) -> "Clocks":
        """From one row a knot, in any order but for the two rows of a jump. ``sensor`` counts from 0 to ``count`` - 1.

        A sensor with no row has a true clock. A sensor's only row needs no time: it may be NaN.
        """
        sensors, *columns = np.broadcast_arrays(np.atleast_1d(sensor), time, offset, std)
        times, offsets, stds = (column.astype(np.float64).ravel() for column in columns)
        sensors = sensors.astype(np.int64).ravel()
        count = int(sensors.max(initial=-1)) + 1 if count is None else count
        if ((sensors < 0) | (sensors >= count)).any():
            raise ValueError(f"A clock's sensor must be numbered from 0 to {count - 1}.")
        if not (np.isfinite(offsets) & (stds >= 0)).all():
            raise ValueError("Each clock offset must be a finite number of seconds, and each std zero or more.")
        knots = [Knots(*np.zeros((3, 1)))] * count
        for number, rows in by_sensor(sensors):
            if len(rows) > 1 and not np.isfinite(times[rows]).all():
                raise ValueError(f"Sensor {number} has several clock offsets, so each needs a time.")
            rows = rows[np.argsort(times[rows], kind="stable")]
            knots[number] = Knots(np.nan_to_num(times[rows]), offsets[rows], stds[rows])
        return cls(tuple(knots), dated)

    def __len__(self) -> int:
        return len(self.knots)

    @property
    def tied(self) -> np.ndarray:
        """``(sensors,)``, false for a clock of which nothing is known at any time."""
        return np.array([np.isfinite(knots.std).any() for knots in self.knots], dtype=bool)

    @property
    def steady(self) -> bool:
        """Whether every offset is a constant, so that no time is needed to look it up."""
        return all(len(knots.time) == 1 for knots in self.knots)

    def take(self, sensors: Sequence[int] | np.ndarray) -> "Clocks":
        """The clocks of these sensors, in this order."""
        return Clocks(tuple(self.knots[sensor] for sensor in sensors), self.dated)

    def shifted(self, origin: float) -> "Clocks":
        """The same clocks, undated, for times and readings that count from ``origin``."""
        return Clocks(tuple(knots._replace(time=knots.time - origin) for knots in self.knots))

    def offset(self, sensor: ArrayLike, time: ArrayLike) -> np.ndarray:
        """Seconds to add to a true ``time`` to get the clock's reading. The arguments broadcast."""
        return self._each(sensor, time, lambda knots, at: _interpolate(at, knots.time, knots.offset, knots.drift()[0]))

    def offset_at_reading(self, sensor: ArrayLike, reading: ArrayLike) -> np.ndarray:
        """Seconds to take off a clock's ``reading`` to get the true time. The arguments broadcast.

        A reading that a backward jump repeats gets its first time, which is right for a recorder that dropped samples.
        One that a forward jump skips gets the time of the jump.
        """

        def offset(knots: Knots, at: np.ndarray) -> np.ndarray:
            drift = knots.drift()[0]
            return _interpolate(at, knots.time + knots.offset, knots.offset, drift / (1 + drift))

        return self._each(sensor, reading, offset)

    def std(self, sensor: ArrayLike, time: ArrayLike) -> np.ndarray:
        """Seconds, the error of the offset at a true ``time``. The arguments broadcast."""
        change = DRIFT_CHANGE * float(np.sqrt(np.mean([knots.drift()[0] ** 2 for knots in self.knots] or [0])))

        def std(knots: Knots, at: np.ndarray) -> np.ndarray:
            inside = np.nan_to_num(np.interp(at, knots.time, knots.std), nan=np.inf, posinf=np.inf)
            span = knots.time[-1] - knots.time[0]
            if span == 0:
                return inside
            ends = np.nan_to_num(knots.std[[0, -1]], posinf=0.0)
            growth = np.linalg.norm([change, knots.drift()[1], *ends / span])
            return inside + growth * np.abs(at - at.clip(knots.time[0], knots.time[-1]))

        return self._each(sensor, time, std)

    def _each(self, sensor: ArrayLike, time: ArrayLike, read: Callable[[Knots, np.ndarray], np.ndarray]) -> np.ndarray:
        sensors, times = np.broadcast_arrays(np.asarray(sensor, dtype=np.int64), np.asarray(time, dtype=np.float64))
        flat, values = times.ravel(), np.empty(times.size)
        for number, rows in by_sensor(sensors.ravel()):
            values[rows] = read(self.knots[number], flat[rows])
        return values.reshape(times.shape)


def by_sensor(sensors: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each sensor that occurs, with its rows."""
    order = np.argsort(sensors, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(sensors[order])) + 1):
        if len(rows):
            yield int(sensors[rows[0]]), rows


def _interpolate(at: np.ndarray, knots: np.ndarray, values: np.ndarray, slope: float) -> np.ndarray:
    """Linear along the first segment that passes ``at``, and with ``slope`` beyond the ends."""
    after = np.searchsorted(np.maximum.accumulate(knots), at, side="right")
    before, after = (after - 1).clip(min=0), after.clip(max=len(knots) - 1)
    width = knots[after] - knots[before]
    slopes = np.divide(values[after] - values[before], width, out=np.full(at.shape, slope), where=width > 0)
    return values[before] + slopes * (at - knots[before])
