"""From rows that each mention a sensor in an event, to arrays with a row an event and a slot a sensor."""

from typing import NamedTuple

import numpy as np

from tdoanet.io.sensors import Sensors, first_of_each
from tdoanet.io.tables import Table

MAX_CELLS = 10**8  # events times the most measurements that one event has


class Layout(NamedTuple):
    """Where each mention of a sensor in an event goes."""

    slot: np.ndarray  # (mentions,)
    earlier: np.ndarray  # (mentions,): the first mention of the same sensor in the same event
    slots: np.ndarray  # as in Arrivals


def lay_out(table: Table, event: np.ndarray, sensor: np.ndarray, events: int, sensors: int) -> Layout:
    is_used = np.bincount(sensor, minlength=sensors) > 0
    width, slot = int(is_used.sum()), (is_used.cumsum(dtype=np.int32) - 1)[sensor]
    # Where one event is heard by all, every sensor keeps one slot, so all events share one set of positions.
    if (np.bincount(event) >= width).any():
        require_size(table, events, width)
        cell = event * width + slot
        earlier = first_of_each(cell, events * width)
        if (earlier.reshape(events, width) < len(cell)).all(1).any():
            return Layout(slot, earlier[cell], np.broadcast_to(np.flatnonzero(is_used), (events, width)))
    keys, first_mentions, mention = np.unique(
        event * np.int64(sensors) + sensor, return_index=True, return_inverse=True
    )
    key_event, key_sensor = np.divmod(keys, sensors)
    counts = np.bincount(key_event, minlength=events)
    require_size(table, events, counts.max())
    slot = np.arange(len(keys)) - (counts.cumsum() - counts)[key_event]
    slots = np.full((events, counts.max()), -1)
    slots[key_event, slot] = key_sensor
    return Layout(slot[mention], first_mentions[mention], slots)


def place(slots: np.ndarray, sensors: Sensors) -> np.ndarray:
    if (slots == slots[0]).all():
        return sensors.positions[slots[0]]
    return sensors.positions[np.where(slots < 0, slots[:, :1], slots)]


def spread(values: np.ndarray | None, event: np.ndarray, slot: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    if values is None:
        return None
    filled = np.full(shape, np.nan)
    filled[event, slot] = values
    return filled


def require_size(table: Table, events: int, width: int) -> None:
    if events * width > MAX_CELLS:
        raise ValueError(
            f"{table.path} has {events:,} events with up to {width:,} measurements each; "
            f"their product may be {MAX_CELLS:,}. Split the table."
        )
