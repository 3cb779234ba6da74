"""Logs of the weather, and how any log's times are laid on those of the data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tdoanet.io import speeds
from tdoanet.io.tables import FilePath, read_table
from tdoanet.io.times import PART_ROLES, TIME_HEADINGS, TimeForm, is_dated, to_seconds
from tdoanet.io.units import ANGLES, METRES_A_SECOND
from tdoanet.model import Paths, Weather

ROLES = {
    "time": TIME_HEADINGS,
    **PART_ROLES,
    **speeds.ROLES,
    "humidity": ["humidity", "relativehumidity", "rh"],
    "wind_east": ["windeast"],
    "wind_north": ["windnorth"],
    "wind_speed": ["windspeed"],
    "wind_direction": ["winddirection", "winddir"],
}
Kind = TypeVar("Kind", Paths, Weather)


class TimeAxis(NamedTuple):
    """How some data count their seconds."""

    name: str  # of the data, for messages
    origin: float | None  # their zero, in seconds since 1970 or on their own clock; None if they have no times
    dated: bool
    east: int | None = None  # the time zone that they state, in seconds


@dataclass(frozen=True)
class Logged(Generic[Kind]):
    """A log as its table has it."""

    log: Kind
    path: Path
    form: TimeForm

    def on(self, axis: TimeAxis) -> Kind:
        """For the seconds of ``axis``. Dates that state no time zone are taken to be in that of the others."""
        if axis.origin is None or (self.log.dated and not axis.dated):
            wanted = "dates" if self.log.dated else "seconds"
            raise ValueError(f"{self.path} has its times in {wanted}, and there are none in {axis.name}. Add them.")
        if not self.log.dated:
            if axis.dated and not axis.origin:
                raise ValueError(f"{self.path} counts seconds, and {axis.name} has dates. Give both the same form.")
            return self.log.shifted(0.0 if axis.dated else axis.origin)
        ours, theirs = self.form.east, axis.east
        apart = 0 if self.form.kind != "date" or (ours is None) == (theirs is None) else (theirs or 0) - (ours or 0)
        return self.log.shifted(axis.origin + apart)


def read_weather(path: FilePath, *, salinity: float | None = None) -> Logged[Weather]:
    """Read a log of ``time`` and any of ``temperature``, ``humidity``, ``speed``, and the wind.

    That is ``wind_east,wind_north``, or ``wind_speed,wind_direction`` with the degrees from which it blows. With a
    ``salinity``, or a column of it, the temperature is the water's.
    """
    table = read_table(path, ROLES)
    ticks, form = table.times_and_form("date" if "date" in table and "time" not in table else "time")
    table.require_rows()
    for pair in (("wind_east", "wind_north"), ("wind_speed", "wind_direction")):
        if sum(role in table for role in pair) == 1:
            raise table.lacks(f"only one of {' and '.join(pair)}. Add the other, or remove it")
    humidity = table.optional_numbers("humidity", {"%": 1.0})
    if "humidity" in table:
        table.refuse((humidity < 0) | (humidity > 100), "humidity", "is no relative humidity in percent")
    east, north, strength = (table.optional_numbers(f"wind_{x}", METRES_A_SECOND) for x in ("east", "north", "speed"))
    # A vane shows no direction in a calm.
    vane = np.radians(np.where(strength == 0, 0, table.optional_numbers("wind_direction", ANGLES)))
    wind = np.where(np.isnan(east + north), -strength * np.array([np.sin(vane), np.cos(vane)]), [east, north]).T
    speed, celsius = speeds.stated_speeds(table), speeds.read_celsius(table)
    if salinity is not None or table.has_values("salinity"):
        in_water = speeds.read_speeds(table, salinity, required=True)
        speed, celsius = speed if in_water is None else in_water, np.full(len(table), np.nan)
    if np.isnan(np.fmax(speed, celsius)).all() and (np.isnan(wind).all() or not np.isnan(humidity).all()):
        raise table.lacks("no temperature or speed. Add one; only a log of the wind alone does without")
    for role, values in (("wind_east", east), ("wind_north", north), ("wind_speed", strength)):
        if role in table:
            table.refuse(abs(values) > speeds.FASTEST_WIND, role, "is no wind in m/s. Leave a missing reading empty")
    weather = Weather.of(
        time=to_seconds(ticks), temperature=celsius, humidity=humidity, speed=speed, wind=wind, dated=is_dated(ticks)
    )
    return Logged(weather, table.path, form)
