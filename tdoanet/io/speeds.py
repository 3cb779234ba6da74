"""The columns that give the speed of the signal."""

import numpy as np

from tdoanet.geometry import speed_of_sound
from tdoanet.io.tables import Table
from tdoanet.io.units import METRES_A_SECOND, TEMPERATURES

ROLES = {
    "speed": ["soundspeed", "speedofsound", "propagationspeed", "speed"],
    "temperature": ["airtemperature", "airtemp", "temperature", "temp", "tempc"],
}
AIR_CELSIUS = (-100.0, 100.0)  # a value outside is in another unit, or a logger's mark for no reading
FASTEST_WIND = 70.0  # m/s, likewise


def read_speeds(table: Table) -> np.ndarray | None:
    """Each row's speed in metres a second, from a column of speed or else of air temperature; NaN where empty."""
    speeds = stated_speeds(table)
    speeds = speed_of_sound(read_celsius(table)) if np.isnan(speeds).all() else speeds
    return None if np.isnan(speeds).all() else speeds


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
    table.refuse(wrong, "temperature", "is no air temperature in °C. Put the unit in the heading: temperature_K")
    return celsius
