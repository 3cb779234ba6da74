"""From the flags and the sensor table to a `Deployment`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tdoanet.geometry import SPEED_OF_LIGHT, speed_in_water, speed_of_sound
from tdoanet.inputs import positive
from tdoanet.io import Arrivals, Frame, Recordings, Sensors, read_recordings, read_sensors
from tdoanet.io.detections import read_detections
from tdoanet.io.frames import LEVEL_SPAN, EarthFrame
from tdoanet.io.logs import Logged, TimeAxis, read_weather
from tdoanet.io.speeds import AIR_CELSIUS, NO_SALINITY, SALTIEST
from tdoanet.io.tables import FilePath
from tdoanet.model import Deployment, Weather
from tdoanet.model.medium import RADIO, is_above_ground
from tdoanet.model.nodes import joined

log = logging.getLogger(__name__)

CURVED_SPAN = 10_000.0  # m: over a narrower network, a path along the ground is under 5 mm longer than a straight one
# Beyond the horizon, the ground's conductivity and the sky wave delay radio by about a microsecond in 100 km.
GROUND_WAVE_ERROR = 3e-3


@dataclass
class SiteOptions:
    """The flags of every command that takes a speed. Lengths are in metres, and times in seconds."""

    speed: float | str | None = None
    temperature: float | None = None
    salinity: float | None = None
    speed_std: float | None = None
    wind: Sequence[float] | None = None
    wind_std: float | None = None
    weather: FilePath | None = None
    path_std: float | None = None
    clock_std: float | None = None
    position_std: float | None = None
    survey_std: float | None = None
    height: float | None = None
    bounds: Sequence[float] | None = None
    room: Sequence[float] | None = None
    dims: int | None = None
    crs: str | None = None
    column: Mapping[str, str] | Sequence[str] | None = None
    format: str | None = None
    device: str | torch.device = "cpu"

    def __post_init__(self) -> None:
        read_device(self.device)
        if self.speed is not None and self.temperature is not None:
            raise ValueError("Give --speed or --temperature, not both.")
        if self.temperature is not None and not AIR_CELSIUS[0] <= self.temperature <= AIR_CELSIUS[1]:
            raise ValueError(
                f"--temperature {self.temperature:g} is no air temperature in °C. Convert it, or use --speed."
            )
        if (self.salinity or 0) < 0 or (self.salinity or 0) > SALTIEST:
            raise ValueError(f"--salinity {self.salinity:g} must be in parts a thousand, from 0 to {SALTIEST:g}.")
        if self.dims not in (None, 2, 3):
            raise ValueError(f"--dims must be 2 or 3, got {self.dims!r}.")

    @property
    def flags(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    @cached_property
    def logged(self) -> Logged[Weather] | None:
        """The ``weather``."""
        if self.weather is None:
            return None
        logged = read_weather(self.weather, salinity=self.salinity)
        for flag, given in (("speed", logged.log.speed), ("temperature", logged.log.speed), ("wind", logged.log.wind)):
            if given and getattr(self, flag) is not None:
                raise ValueError(f"--weather {self.weather} stands in for --{flag}. Leave out one of them.")
        return logged

    @property
    def stated_speed(self) -> float | None:
        """What ``speed`` or ``temperature`` gives, or the lowest of the ``weather``, in metres a second."""
        if self.logged and self.logged.log.speed:
            return float(self.logged.log.speed.values.min())
        if self.temperature is not None:
            is_air = self.salinity is None
            return speed_of_sound(self.temperature) if is_air else speed_in_water(self.temperature, self.salinity or 0)
        if str(self.speed).lower() == "light":
            return SPEED_OF_LIGHT
        return None if self.speed is None else positive(self.speed, "--speed", "metres a second")

    def survey(self, sensors: FilePath | None) -> Sensors | None:
        """The sensor table. From here on, the flags and it agree on whether the medium is water, and on its salt."""
        if not sensors:
            return None
        survey = read_sensors(sensors, crs=self.crs)
        if self.salinity is None:
            self.salinity = survey.salinity
        if self.temperature is not None and np.isnan(self.salinity or 0):
            raise ValueError(f"The sensors of {sensors} are under water. {NO_SALINITY}.")
        return replace(survey, salinity=self.salinity)

    def recordings(
        self, paths: FilePath | Iterable[FilePath], survey: Sensors | None, iq: bool | None, rate: float | None
    ) -> Recordings:
        is_radio = (self.stated_speed or (survey and survey.speed) or 0) > RADIO
        return read_recordings(paths, survey, iq=iq, rate=rate, format=self.format, radio=is_radio)

    def arrivals(
        self, path: FilePath | Iterable[FilePath], survey: Sensors | None, free_clocks: bool = False, **reading: Any
    ) -> Arrivals:
        """Without ``clock_std``, the clocks are one unless they are ``free_clocks``."""
        clock_std = self.clock_std if free_clocks else self.clock_std or 0.0
        return read_detections(path, survey, speed=self.stated_speed, clock_std=clock_std, crs=self.crs, **reading)

    def of_recordings(self, recordings: Recordings, table_speed: float | np.ndarray | None) -> Deployment:
        """With the lowest of the table's speeds. Where there are several files, the channels of each share a clock."""
        survey = required(recordings.sensors)
        speed = None if table_speed is None else float(np.nanmin(table_speed))
        deployment = self.deployment(survey.frame, recordings.positions, speed, survey, recordings.rows)
        return with_recorders(self.timed(deployment, recordings.axis, survey, recordings.rows), recordings.recorders)

    def timed(
        self, deployment: Deployment, axis: TimeAxis, table: Sensors | None = None, rows: Sequence[int] | None = None
    ) -> Deployment:
        """With the weather, and the paths of these ``rows`` of the sensor ``table``, for the seconds of ``axis``."""
        paths = table.paths.on(axis) if table and table.paths else None
        paths = paths.take(rows) if paths and rows is not None else paths
        return replace(deployment, paths=paths, weather=self.logged.on(axis) if self.logged else None)

    def deployment(
        self,
        frame: Frame,
        positions: np.ndarray,
        table_speed: float | np.ndarray | None,
        table: Sensors | None = None,
        rows: np.ndarray | Sequence[int] | slice = slice(None),
        clock_std: np.ndarray | None = None,
    ) -> Deployment:
        """For sensors at ``(..., sensors, dims)`` local metres, which are these ``rows`` of the sensor ``table``.

        The flags' errors of the clocks and the survey add to the table's. A stated speed replaces the table's.
        """
        speed = torch.tensor(self.stated_speed or _column_speed(table_speed), dtype=torch.float64)
        dims = self.dims or positions.shape[-1]
        if self.height is not None and dims == 2:
            raise ValueError(
                "--height needs three dimensions. Give the sensors heights, or add --dims 3 if they are level."
            )
        if dims > positions.shape[-1]:
            positions = np.concatenate([positions, frame.level(positions, 0.0)[..., None]], -1)
        positions, middle = positions[..., :dims], positions[..., :dims].mean(-2)
        bounds, height = None, None if self.height is None else self.height * frame.scales[2]
        if self.bounds is not None:
            bounds = frame.box(_corners("--bounds", self.bounds, frame, dims, self.height) * frame.scales[:dims])
        room = None
        if self.room is not None:
            _corners("--room", self.room, frame, dims, self.height)
            room = frame.box(_corners("--room", self.room, frame, dims, None) * frame.scales[:dims])
        if dims == 3 and frame.is_depth and self.height is None and not is_above_ground(speed).any():
            bounds = _below(frame.level(middle, 0.0), bounds)

        speed_std, position_std, path_std = self.speed_std, None, self.path_std
        if table is not None:
            position_std = None if table.position_std is None else table.position_std[rows]
            speed_std = table.speed_std if speed_std is None and self.stated_speed is None else speed_std
        if position_std is not None and np.isinf(position_std).any():  # a sensor that could not be placed is left out
            clock_std = np.where(np.isinf(position_std), np.inf, 0.0 if clock_std is None else clock_std)
            position_std = np.nan_to_num(position_std, posinf=0.0)
        span = float(np.ptp(positions[..., :2], axis=-2).max())
        is_curved = height is not None or (dims == 2 and span > CURVED_SPAN)
        earth = frame.origin[..., 1:] if isinstance(frame, EarthFrame) and is_curved else None
        if earth is not None and dims == 2 and span > LEVEL_SPAN and path_std is None:
            path_std = GROUND_WAVE_ERROR
        deployment = Deployment.of(
            torch.tensor(positions, dtype=torch.float64, device=self.device),
            speed=speed,
            speed_std=speed_std,
            wind=self.wind,
            wind_std=self.wind_std,
            path_std=path_std,
            clock_std=_together(self.clock_std, clock_std),
            position_std=_together(self.position_std, position_std),
            survey_std=_together(self.survey_std, None if table is None else table.survey_std),
            height=None if height is None else frame.level(0 * middle, height),
            earth=earth,
            bounds=bounds,
            room=room,
            on_ground=frame.is_map,
            **_node_knowledge(table, rows),
        )
        if deployment.low is not None and room is None and (bounds is None or np.isinf(bounds[0, ..., -1]).all()):
            fall = (deployment.sensors[..., -1].amin(-1) - deployment.low[..., -1]).median()
            if fall.isfinite():
                log.info(
                    f"Sources are taken to be no more than {fall:.0f} m below the lowest sensor that heard them. "
                    "--bounds with heights lifts this."
                )
        return deployment


def with_recorders(deployment: Deployment, files: np.ndarray) -> Deployment:
    """``files`` ``(sensors,)`` is the same for the channels of one file."""
    if len(np.unique(files)) in (1, len(files)):
        return deployment
    ids = joined(files) if deployment.nodes is None else joined(files, deployment.nodes.cpu().numpy())
    return replace(deployment, recorders=deployment.speed.new_tensor(ids))


def _node_knowledge(table: Sensors | None, rows: np.ndarray | Sequence[int] | slice) -> dict[str, Any]:
    if table is None or (nodes := table.nodes) is None:
        return {}
    if nodes.lacks_heading.any():
        raise ValueError(
            f"{table.table.place(int(nodes.lacks_heading.argmax()))} has offsets, and no heading to say which way they "
            "point. Add one, in degrees clockwise from north, or let `tdoanet calibrate` find it."
        )
    return {"nodes": nodes.ids[rows], "heading_std": np.nan_to_num(nodes.heading_std[rows])}


def report_uncovered(count: int, total: int, what: str, options: SiteOptions, table: Sensors | None) -> None:
    """Say that so many of ``what`` lie outside the paths or the weather's log."""
    logs = [f"the times of {one.path}" for one in (table and table.paths, options.logged) if isinstance(one, Logged)]
    if count:
        log.warning(
            f"{count:,} of {total:,} {what} lie outside {' or '.join(logs)}, and are not answered. "
            "Add rows there that reach them, and check that both have the same time zone."
        )


def required(survey: Sensors | None) -> Sensors:
    if survey is None:
        raise ValueError("The sensors' positions are needed. Give --sensors.")
    return survey


def _column_speed(speed: float | np.ndarray | None) -> float | np.ndarray:
    """The speed that a table gave, which is the last place to look for one."""
    if speed is None:
        raise ValueError(
            "The speed of the signal is needed. Give --speed M_PER_S (about 1500 in water), --speed light, "
            f"--temperature C, or a speed or temperature column. {NO_SALINITY}."
        )
    span = " to ".join(dict.fromkeys(f"{extreme:.6g}" for extreme in (np.nanmin(speed), np.nanmax(speed))))
    log.info(f"The table's column gives a speed of {span} m/s.")
    return speed


def read_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # torch raises each for some device
        raise ValueError(
            f"--device {name} is not available here. Use cpu, or cuda on a machine that has it."
        ) from error
    return device


def _together(stated: float | None, listed: np.ndarray | float | None) -> np.ndarray | float | None:
    return stated if listed is None else np.hypot(stated or 0.0, listed)


def _below(surface: np.ndarray, bounds: np.ndarray | None) -> np.ndarray | None:
    """``bounds`` ``(2, ..., 3)`` with the ``surface`` for their top, unless they give heights."""
    if bounds is not None and np.isfinite(bounds[1, ..., 2]).any():
        return bounds
    corners = np.array([-np.inf, np.inf])[:, None] if bounds is None else np.moveaxis(bounds, 0, -2)
    bounds = np.moveaxis(np.broadcast_to(corners, (*surface.shape, 2, 3)), -2, 0).copy()
    bounds[1, ..., 2] = surface
    return bounds


def _corners(flag: str, values: Sequence[float], frame: Frame, dims: int, height: float | None) -> np.ndarray:
    axes = frame.axes[:dims]
    if len(values) not in (4, 2 * dims):
        raise ValueError(
            f"{flag} got {len(values)} numbers. Give the lowest {', '.join(axes)}, then the highest"
            f"{'; the heights may be left out' if dims == 3 else ''}."
        )
    corners = np.tile([[-np.inf], [np.inf]], dims)
    corners[:, : len(values) // 2] = np.reshape(values, (2, -1))
    for axis, low, high in zip(axes, *corners, strict=True):
        if low >= high:
            raise ValueError(
                f"{flag} has {axis} from {low:g} to {high:g}. Give the lowest {', '.join(axes)}, then the highest."
            )
    if axes[0] == "latitude" and np.abs(corners[:, 0]).max() > 90:
        raise ValueError(f"{flag} has latitudes from {corners[0, 0]:g} to {corners[1, 0]:g}. Put latitude first.")
    if height is not None:
        if not corners[0, 2] <= height <= corners[1, 2]:
            raise ValueError(f"--height {height:g} lies outside {flag}. Change one of them.")
        corners[:, 2] = -np.inf, np.inf
    return corners
