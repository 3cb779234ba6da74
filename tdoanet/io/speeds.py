"""The columns that give the speed of the signal."""

import numpy as np

from tdoanet.geometry import speed_in_water, speed_of_sound
from tdoanet.io.tables import Table
from tdoanet.io.units import METRES_A_SECOND, TEMPERATURES

ROLES = {
    "speed": ["soundspeed", "speedofsound", "propagationspeed", "speed"],
    "temperature": ["airtemperature", "airtemp", "temperature", "temp", "tempc", "watertemperature", "watertemp"],
    "salinity": ["salinity"],
}
AIR_CELSIUS = (-100.0, 100.0)  # a value outside is in another unit, or a logger's mark for no reading
FASTEST_WIND, SALTIEST = 70.0, 45.0  # m/s and parts a thousand, likewise
NO_SALINITY = "Under water, a temperature needs --salinity or a salinity column: 0 for fresh water, about 35 at sea"


def read_speeds(table: Table, salinity: float | None = None, *, required: bool = False) -> np.ndarray | None:
    """Each row's speed in metres a second, from a column of speed or else of temperature; NaN where empty.

    The temperature is the water's if the table says so, or with a ``salinity``, which is NaN if it is not known.
    """
    speeds = stated_speeds(table)
    if np.isnan(speeds).all() and table.has_values("temperature"):
        salt, celsius = read_salinity(table, salinity), read_celsius(table)
        if required and salt is not None and np.isnan(salt):
            raise ValueError(f"{table.path} gives no speed. {NO_SALINITY}.")
        speeds = speed_of_sound(celsius) if salt is None else speed_in_water(celsius, salt)
    return None if np.isnan(speeds).all() else speeds


def read_salinity(table: Table, otherwise: float | None = None) -> float | None:
    """The mean in parts a thousand. None in air, and NaN for a table that tells of water and not of its salt."""
    if table.has_values("salinity"):
        values = table.numbers("salinity", {"ppt": 1.0, "psu": 1.0, "‰": 1.0}, required=False)
        table.refuse((values < 0) | (values > SALTIEST), "salinity", "is no salinity in parts a thousand")
        return float(np.nanmean(values))
    names = (heading.name for heading in table.headings)
    is_wet = table.has_values("depth") or any(name.startswith(("hydrophone", "watertemp")) for name in names)
    return np.nan if otherwise is None and is_wet else otherwise


def stated_speeds(table: Table) -> np.ndarray:
    speeds = table.optional_numbers("speed", METRES_A_SECOND)
    table.refuse(speeds <= 0, "speed", "is not a positive number of metres a second")
    return speeds


def read_celsius(table: Table) -> np.ndarray:
    if "temperature" not in table:
        return np.full(len(table), np.nan)
    table.scale("temperature", dict.fromkeys([*TEMPERATURES, "deg"], 1.0))
    zero, size = TEMPERATURES.get(table.heading("temperature").unit, TEMPERATURES["c"])
    celsius = (table.numbers("temperature", required=False) - zero) * size
    wrong = (celsius < AIR_CELSIUS[0]) | (celsius > AIR_CELSIUS[1])
    table.refuse(wrong, "temperature", "is no temperature in °C. Put the unit in the heading: temperature_K")
    return celsius
