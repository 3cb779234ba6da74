"""Detection tables, ``time,receiver,tag``, whose rows are not yet grouped into pings."""

import logging
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from tdoanet.calibration.pings import MOST_OFFSET, align_clocks, group_pings, ping_window
from tdoanet.io.arrivals import Arrivals, read_arrivals
from tdoanet.io.names import listed
from tdoanet.io.sensors import Sensors
from tdoanet.io.tables import FilePath, as_paths

log = logging.getLogger(__name__)

SLOWEST = 330.0  # m/s, for a ping's length where only the detections' own rows give the speed
UNSURVEYED = 0.5  # seconds that a ping may last without a survey: 750 m in water
CLOCK_REACH = 4.0  # standard deviations by which two clocks may differ
FEWEST_TIED = 3  # receivers, or all that there are


def read_detections(
    path: FilePath | Iterable[FilePath],
    sensors: Sensors | None = None,
    *,
    speed: float | None = None,
    clock_std: float | None = 0.0,
    **options: Any,
) -> Arrivals:
    """As `read_arrivals`, which it is for any other table. From a detection table, each ping becomes an event.

    ``speed`` is in metres a second, and None takes it from the tables. ``clock_std`` is how far the clocks may be off,
    in seconds, after any correction by the sensor table. With None they are free, and are aligned by the pings.
    """
    group = partial(_group, speed=speed, clock_std=clock_std, path=listed(list(map(str, as_paths(path))), 2))
    return read_arrivals(path, sensors, speed=speed is None, group=group, **options)


def _group(
    tag: np.ndarray,
    sensor: np.ndarray,
    time: np.ndarray,
    sensors: Sensors,
    speed: float | None,
    clock_std: float | None,
    path: str,
) -> np.ndarray:
    if not len(time):
        return sensor
    across = float(np.linalg.norm(np.ptp(sensors.positions, axis=0))) / (speed or sensors.speed or SLOWEST)
    across = across if across > 0 else UNSURVEYED
    origin, time = time.min(), time - time.min()
    if sensors.clocks is not None:
        time = time - sensors.clocks.offset_at_reading(sensor, origin + time)
    error = math.inf if clock_std is None else CLOCK_REACH * clock_std
    window = ping_window(tag, sensor, time, across + min(error, across))
    if error <= across:
        pings = group_pings(tag, sensor, time, window)
        if 2 * (pings.max() + 1) > (pings >= 0).sum() and len(np.unique(sensor)) > FEWEST_TIED:
            log.warning(
                f"Most pings of {path} are heard by one or two receivers. If the receivers' clocks run free, find them "
                "with `tdoanet calibrate`, and give its table as --sensors."
            )
        return pings

    search = MOST_OFFSET if clock_std is None else error + across
    time, pings = align_clocks(tag, sensor, time, window, search), np.full(len(time), -1)
    tied = np.isfinite(time)
    if 2 * tied.sum() <= len(time) or len(np.unique(sensor[tied])) < min(FEWEST_TIED, len(np.unique(sensor))):
        apart = [sensors.names[number] for number in np.unique(sensor[~tied])]
        raise ValueError(
            f"No one offset within {search:.3g} s makes the detections of {listed(apart)} fall on the others' pings. "
            "If the clocks are further apart, say how far with --clock-std. If the tags ping at a fixed interval, give "
            "a --clock-std under a tenth of it."
        )
    pings[tied] = group_pings(tag[tied], sensor[tied], time[tied], window)
    return pings
