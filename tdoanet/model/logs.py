"""What changes with time besides the clocks: where the sensors are, and the weather. Both are linear between rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tdoanet.geometry import speed_of_sound
from tdoanet.model.clocks import by_sensor


class Log(NamedTuple):
    time: np.ndarray  # (rows,) seconds, rising
    values: np.ndarray  # (rows, columns)

    @classmethod
    def of(cls, time: np.ndarray, values: np.ndarray) -> "Log":
        """From rows in any order. Those that lack a value are left out."""
        kept = np.flatnonzero(np.isfinite(values).all(1))
        kept = kept[np.argsort(time[kept], kind="stable")]
        return cls(time[kept], values[kept])

    def __call__(self, time: np.ndarray) -> np.ndarray:
        """``(..., columns)``. Beyond the ends it holds the last values."""
        return np.stack([np.interp(time, self.time, column) for column in self.values.T], -1)

    def shifted(self, origin: float) -> "Log":
        return self._replace(time=self.time - origin)


@dataclass(frozen=True, eq=False)
class Paths:
    """Where the sensors that move are at each true time.

    Attributes:
        logs: for each sensor its positions, or None if it stands still.
        dated: whether the times are seconds since 1970 in UTC. Otherwise they count from the data's own zero.

    >>> paths = Paths.of(sensor=[1, 1], time=[0, 100], position=[[0, 0], [250, 0]], count=2)
    >>> paths.moves([0, 1], 10.0).tolist()
    [[0.0, 0.0, 0.0], [25.0, 0.0, 0.0]]
    """

    logs: tuple[Log | None, ...]
    dated: bool = False

    @classmethod
    def of(cls, *, sensor: ArrayLike, time: ArrayLike, position: ArrayLike, count: int, dated: bool = False) -> "Paths":
        """From a row for each ``position``, in any order. ``sensor`` counts from 0 to ``count`` - 1."""
        places, times = np.asarray(position, np.float64), np.asarray(time, np.float64)
        if places.shape not in ((*times.shape, 2), (*times.shape, 3)) or not np.isfinite(places.T + times).all():
            raise ValueError(f"A path needs a finite time and 2 or 3 coordinates in each row, got {places.shape}.")
        sensors = np.broadcast_to(sensor, times.shape).astype(np.int64)
        if ((sensors < 0) | (sensors >= count)).any():
            raise ValueError(f"A path's sensor must be numbered from 0 to {count - 1}.")
        logs = {number: Log.of(times[rows], places[rows]) for number, rows in by_sensor(sensors)}
        return cls(tuple(map(logs.get, range(count))), dated)

    def __len__(self) -> int:
        return len(self.logs)

    @property
    def span(self) -> tuple[float, float]:
        """The first and the last second that all paths cover."""
        ends = np.array([[-np.inf, np.inf], *(log.time[[0, -1]] for log in self.logs if log)])
        return float(ends[:, 0].max()), float(ends[:, 1].min())

    def take(self, sensors: Sequence[int]) -> "Paths":
        return replace(self, logs=tuple(self.logs[sensor] for sensor in sensors))

    def shifted(self, origin: float) -> "Paths":
        """The same paths, undated, for times that count from ``origin``."""
        return Paths(tuple(log and log.shifted(origin) for log in self.logs))

    def moves(self, sensor: ArrayLike, time: ArrayLike) -> np.ndarray:
        """``(..., 3)`` metres from where each sensor's path starts. The arguments broadcast."""
        sensors, times = np.broadcast_arrays(sensor, time)
        moves, flat = np.zeros((times.size, 3)), times.ravel()
        for number, rows in by_sensor(sensors.ravel()):
            if log := self.logs[number]:
                moves[rows, : log.values.shape[1]] = log(flat[rows]) - log.values[0]
        return moves.reshape(*times.shape, 3)

    def covers(self, sensor: ArrayLike, time: ArrayLike) -> np.ndarray:
        ends = np.array([log.time[[0, -1]] if log else [-np.inf, np.inf] for log in self.logs])[np.asarray(sensor)]
        return (ends[..., 0] <= time) & (ends[..., 1] >= time)


@dataclass(frozen=True, eq=False)
class Weather:
    """The speed of the signal and the wind at each true time. Either may be None, where it was not logged.

    >>> weather = Weather.of(time=[0, 3600], temperature=[20, 10], humidity=50)
    >>> weather.speed(1800.0).round(1).tolist()
    [340.7]
    """

    speed: Log | None
    wind: Log | None
    dated: bool = False

    @classmethod
    def of(
        cls,
        *,
        time: ArrayLike,
        temperature: ArrayLike = np.nan,
        humidity: ArrayLike = np.nan,
        speed: ArrayLike = np.nan,
        wind: ArrayLike = (np.nan, np.nan),
        dated: bool = False,
    ) -> "Weather":
        """From a row for each time. NaN is a missing reading, which the rows beside it make up for.

        Args:
            temperature, humidity: of the air, in °C and percent. They give the speed where that is not logged.
            speed, wind: metres a second. The wind is ``(rows, 2)``: towards the east, and towards the north.
        """
        times = np.ravel(np.asarray(time, np.float64))
        if not np.isfinite(times).all():
            raise ValueError("Each row of the weather needs a time in seconds.")

        def logged(values: ArrayLike, columns: int = 1) -> Log | None:
            log = Log.of(times, np.broadcast_to(np.reshape(values, (-1, columns)), (len(times), columns)).astype(float))
            return log if len(log.time) else None

        speeds, warmth, damp, winds = logged(speed), logged(temperature), logged(humidity), logged(wind, 2)
        if speeds is None and warmth:
            speeds = warmth._replace(values=speed_of_sound(warmth.values, damp(warmth.time) if damp else 0.0))
        if speeds is None and (winds is None or damp):
            raise ValueError("The weather needs a temperature or a speed. Only a log of the wind alone does without.")
        if speeds and (speeds.values <= 0).any():
            raise ValueError(f"Each speed must be a positive number of metres a second, got {speeds.values.min():g}.")
        return cls(speeds, winds, dated)

    def shifted(self, origin: float) -> "Weather":
        """The same weather, undated, for times that count from ``origin``."""
        return Weather(self.speed and self.speed.shifted(origin), self.wind and self.wind.shifted(origin))

    def covers(self, time: np.ndarray) -> np.ndarray:
        """Whether each time lies within the log. A column that begins late or ends early holds its nearest value."""
        ends = np.array([log.time[[0, -1]] for log in (self.speed, self.wind) if log])
        return (ends.min() <= time) & (time <= ends.max())
