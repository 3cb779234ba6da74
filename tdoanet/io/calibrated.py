"""The tables of ``tdoanet calibrate``: the known sources that it reads, and the sensor table that it writes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tdoanet.calibration import Calibration
from tdoanet.calibration.recordings import MARK_ERROR
from tdoanet.io import positions, sensors
from tdoanet.io.arrivals import ROLES as ARRIVAL_ROLES
from tdoanet.io.arrivals import Arrivals
from tdoanet.io.events import ROLES as EVENT_ROLES
from tdoanet.io.frames import WGS84, EarthFrame, Frame
from tdoanet.io.names import listed
from tdoanet.io.nodes import OFFSETS, Nodes
from tdoanet.io.results import position_columns
from tdoanet.io.sensors import Sensors
from tdoanet.io.tables import FilePath, Table, read_table
from tdoanet.io.times import is_dated, to_seconds
from tdoanet.model import Clocks, Deployment
from tdoanet.model.nodes import turned

KNOWN_ROLES = {
    "event": ARRIVAL_ROLES["event"],
    "tag": ARRIVAL_ROLES["tag"],
    "start": [*EVENT_ROLES["start"], "begintime"],
    "end": EVENT_ROLES["end"],
    "sensor": sensors.NAME_HEADINGS,
    **positions.ROLES,
}


@dataclass(frozen=True)
class Known:
    """Sources at known places, a row each."""

    table: Table
    positions: np.ndarray  # (rows, dims) local metres; NaN for a source on a sensor, and for a height that is not given
    sensors: np.ndarray  # (rows,), the sensor that each sits on, or -1
    spans: np.ndarray  # (rows, 2) seconds, the start and end; NaN in a row that has none
    dated: bool

    def rows_of(self, arrivals: Arrivals) -> np.ndarray:
        """For each event, its row or -1. A row picks the events that suit everything that it names."""
        rows, times = np.full(len(arrivals.events), -1), arrivals.origin_seconds
        names = {role: self.table.text(role, required=False) for role in ("event", "tag") if role in self.table}
        columns = {"event": arrivals.events, "tag": arrivals.tags}
        if times is not None and arrivals.times is not None:
            times = times + np.ma.median(np.ma.masked_invalid(arrivals.times), 1).filled(0)
        nearest = np.full(len(rows), np.inf)
        for row, (start, end) in enumerate(self.spans):
            picked, named = np.ones(len(rows), bool), [role for role, text in names.items() if text[row] is not None]
            for role in named:
                column = columns[role]
                picked &= False if column is None else column.eq_missing(names[role][row]).to_numpy()
            if np.isfinite(start):
                picked &= False if times is None else (start - MARK_ERROR <= times) & (times <= end + MARK_ERROR)
            if not picked.any():
                problem = "matches no event of the input. Correct it, or remove the row"
                raise self.table.error(row, "start" if np.isfinite(start) else named[0], problem)
            # Where the margins of two rows overlap, an event goes to the one that it is nearer to.
            outside = np.zeros(len(rows)) if times is None else np.nan_to_num(np.abs(times - times.clip(start, end)))
            picked &= outside <= nearest
            rows[picked], nearest[picked] = row, outside[picked]
        return rows


def read_known(path: FilePath, names: list[str], frame: Frame, dims: int) -> Known:
    """Each row names an ``event``, a ``tag``, or a ``start`` and ``end``; and gives a position in the survey's
    coordinates, or the ``sensor`` out of ``names`` that the source sits on."""
    table = read_table(path, KNOWN_ROLES)
    table.require_rows()

    def filled(role: str) -> np.ndarray:
        return (
            table.text(role, required=False).is_not_null().to_numpy() if role in table else np.zeros(len(table), bool)
        )

    timed, placed = filled("start"), np.broadcast_to(positions.is_placed(table).to_numpy(), len(table))
    for given, what in (
        (timed | filled("event") | filled("tag"), "which source it is: an event, a tag, or a start and end"),
        (placed | filled("sensor"), "where the source is: a position, or the sensor that it sits on"),
    ):
        if not given.all():
            raise ValueError(f"{table.place(int(given.argmin()))} does not say {what}. Add columns so headed.")

    spans, dated = np.full((len(table), 2), np.nan), False
    if timed.any():
        ticks = [table.subset(timed).times(role) for role in ("start", "end")]
        spans[timed], dated = np.stack([to_seconds(one) for one in ticks], 1), is_dated(ticks[0])
        table.refuse(spans[:, 1] < spans[:, 0], "end", "is before the start")
    places, sensor = np.full((len(table), 3), np.nan), np.full(len(table), -1)
    if placed.any():
        local = _in_frame(table.subset(placed), frame)
        places[placed, : local.shape[1]] = local
    if not placed.all():
        sensor = table.text("sensor", required=False).replace_strict(names, range(len(names)), default=-1).to_numpy()
        sensor = np.where(placed, -1, sensor)
        table.refuse(~placed & (sensor < 0), "sensor", f"is none of the sensors, which are {listed(names)}")
    return Known(table, places[:, :dims], sensor.astype(np.int64), spans, dated)


def _in_frame(table: Table, frame: Frame) -> np.ndarray:
    local, own = positions.read_positions(table, frame.crs)
    if not isinstance(own, EarthFrame):
        return local
    if not isinstance(frame, EarthFrame):
        raise ValueError(
            f"{table.path} has places on the globe, and the sensors do not. Use the same coordinates, or give --crs."
        )
    degrees = replace(frame, crs=WGS84, axes=("latitude", "longitude", "height"))
    return degrees.to_local(own.geodetic(local)[:, [1, 0, 2][: local.shape[1]]])


def calibrated_rows(
    found: Calibration,
    names: list[str],
    frame: Frame,
    survey: Sensors | None,
    write_times: Callable[[np.ndarray], list[pl.Series]],
) -> pl.DataFrame:
    """A row for each knot of each clock, and for each place of a sensor that moves.

    ``write_times`` gives the columns for the rows' times, which may be NaN. The survey's other columns are kept, since
    they may say which recording is whose.
    """
    deployment = found.deployment
    assert deployment.position_std is not None
    sensor, time, places, offset, std = _knots(deployment, found.clocks)
    dims, nodes = deployment.dims, dict[str, pl.Series]()
    if survey is not None and survey.nodes is not None and deployment.heading_std is not None:
        nodes, origins = _node_columns(survey.nodes, found, frame)
        places = places if origins is None else origins[sensor]
    place = list(position_columns(places, frame).values())[:dims]
    headings = ["easting", "northing", "elevation"] if frame.is_map and frame.axes[0] == "x" else list(frame.axes)
    if frame.is_depth and dims == 3:
        headings[2], place[2] = "depth", -place[2]
    for axis, unit in enumerate((frame.units[0], *frame.units)[:dims]):
        if unit != "m":
            headings[axis], place[axis] = f"{headings[axis]} ({unit})", (place[axis] / frame.scales[axis]).round(6)
    rows = pl.DataFrame({"sensor": pl.Series(names)[sensor], **dict(zip(headings, place, strict=False))}).with_columns(
        *(values[sensor].alias(name) for name, values in nodes.items()),
        pl.Series("position_std", deployment.position_std.numpy()[sensor]).round_sig_figs(3),
        pl.lit(float(deployment.speed)).round_sig_figs(9).alias("speed"),
        *write_times(time),
        clock_offset=pl.Series(offset, nan_to_null=True).round(12) + 0.0,
        clock_std=pl.Series(std, nan_to_null=True).round_sig_figs(3),
    )
    for name, shared in (("speed_std", deployment.speed_std), ("survey_std", deployment.survey_std)):
        if shared is not None:
            rows = rows.with_columns(pl.lit(float(shared)).round_sig_figs(3).alias(name))
    if frame.crs not in (None, WGS84):
        rows = rows.with_columns(crs=pl.lit(frame.crs))
    if survey is not None:
        table, kept = survey.table, ("sensor", "file", "channel", "start", "sensitivity")
        replaced = {name for role, names in sensors.ROLES.items() if role not in kept for name in names}
        for index, heading in enumerate(table.headings):
            column = table.text(index, required=False)
            is_name = column.to_list() == names and heading.name not in sensors.ROLES["channel"] + sensors.ROLES["file"]
            if heading.text and heading.name not in replaced and heading.text not in rows.columns and not is_name:
                rows = rows.with_columns(column.gather(sensor).alias(heading.text))
    return rows


def _knots(deployment: Deployment, clocks: Clocks) -> tuple[np.ndarray, ...]:
    """Each row's sensor, time, place, clock offset and its std. A path's rows and its clock's are apart."""
    parts = []
    for sensor, (place, knots) in enumerate(zip(deployment.sensors.numpy(), clocks.knots, strict=True)):
        if path := deployment.paths and deployment.paths.logs[sensor]:
            none = np.full(len(path.time), np.nan)
            parts.append((np.full(len(none), sensor), path.time, path.values, none, none))
        count = len(knots.time)
        time, places = knots.time if count > 1 else [np.nan], np.tile(place * np.nan if path else place, (count, 1))
        parts.append((np.full(count, sensor), np.array(time), places, knots.offset, knots.std))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _node_columns(nodes: Nodes, found: Calibration, frame: Frame) -> tuple[dict[str, pl.Series], np.ndarray | None]:
    """A row a sensor and, if those have offsets, the ``(sensors, dims)`` places from which they count.

    Offsets stay as they were given, with their new heading. Where sensors move, each has a path of its own instead.
    """
    deployment = found.deployment
    assert deployment.heading_std is not None
    _, first, node, sizes = np.unique(nodes.ids, return_index=True, return_inverse=True, return_counts=True)
    names = [
        name or (f"node {own + 1}" if sizes[own] > 1 else None) for name, own in zip(nodes.names, node, strict=True)
    ]
    places, columns = deployment.sensors.numpy(), {"node": pl.Series(names, dtype=pl.String)}
    has_offsets = nodes.offsets is not None and deployment.paths is None
    heading, origins = np.nan_to_num(nodes.heading, nan=0 if has_offsets else np.nan) + found.turns.numpy(), None
    if nodes.offsets is not None and has_offsets:
        columns |= {name: pl.Series(values) for name, values in zip(OFFSETS, nodes.offsets.T, strict=True)}
        arms = frame.from_upright(places, turned(nodes.offsets, heading))[:, : places.shape[1]]
        origins = (places - arms)[first[node]]
    if deployment.paths is None and not np.isnan(heading).all():
        columns["heading"] = pl.Series(heading % 360, nan_to_null=True).round(4)
    return columns | {"heading_std": pl.Series(deployment.heading_std.numpy()).round_sig_figs(3)}, origins
