"""From the flags and the sensor table to a `Deployment`, on a flat site or on the curved Earth."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tdoanet.geometry import SPEED_OF_LIGHT, speed_of_sound
from tdoanet.inputs import positive
from tdoanet.io import Frame, Sensors
from tdoanet.io.frames import LEVEL_SPAN, EarthFrame
from tdoanet.io.speeds import AIR_CELSIUS
from tdoanet.model import Deployment
from tdoanet.model.medium import RADIO, is_above_ground
from tdoanet.solvers import Fix

log = logging.getLogger(__name__)

EARTH_RADIUS = 6.371e6  # m
CURVED_SPAN = 10_000.0  # m: over a narrower network, a path along the ground is under 5 mm longer than a straight one
CURVATURE_PASSES = 5  # each cuts the error from the Earth's curve some thirtyfold
# Beyond the horizon, the ground's conductivity and the sky wave delay radio by about a microsecond in 100 km.
GROUND_WAVE_ERROR = 3e-3


@dataclass(frozen=True)
class SiteOptions:
    """The flags of every command that takes a speed. Lengths are in metres, and times in seconds."""

    speed: float | str | None = None
    temperature: float | None = None
    speed_std: float | None = None
    wind: Sequence[float] | None = None
    wind_std: float | None = None
    path_std: float | None = None
    clock_std: float | None = None
    position_std: float | None = None
    survey_std: float | None = None
    height: float | None = None
    bounds: Sequence[float] | None = None
    dims: int | None = None
    crs: str | None = None
    device: str | torch.device = "cpu"

    def __post_init__(self) -> None:
        read_device(self.device)
        if self.speed is not None and self.temperature is not None:
            raise ValueError("Give --speed or --temperature, not both.")
        if self.temperature is not None and not AIR_CELSIUS[0] <= self.temperature <= AIR_CELSIUS[1]:
            raise ValueError(
                f"--temperature {self.temperature:g} is no air temperature in °C. Convert it, or use --speed."
            )
        if self.dims not in (None, 2, 3):
            raise ValueError(f"--dims must be 2 or 3, got {self.dims!r}.")

    @property
    def stated_speed(self) -> float | None:
        """What ``speed`` or ``temperature`` gives, in metres a second."""
        if self.temperature is not None:
            return speed_of_sound(self.temperature)
        if str(self.speed).lower() == "light":
            return SPEED_OF_LIGHT
        return None if self.speed is None else positive(self.speed, "--speed", "metres a second")

    def is_radio(self, table: Sensors | None) -> bool:
        """Whether the stated speed, or else the sensor table's, is that of radio."""
        return (self.stated_speed or (table and table.speed) or 0) > RADIO

    def site(
        self,
        frame: Frame,
        positions: np.ndarray,
        table_speed: float | np.ndarray | None,
        table: Sensors | None = None,
        rows: np.ndarray | Sequence[int] | slice = slice(None),
        clock_std: np.ndarray | None = None,
    ) -> "Site":
        """For sensors at ``(..., sensors, dims)`` local metres, which are these ``rows`` of the sensor ``table``.

        The flags' errors of the clocks and the survey add to the table's. A stated speed replaces the table's.
        """
        speed = torch.tensor(self.stated_speed or column_speed(table_speed), dtype=torch.float64)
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
            bounds = frame.box(_corners(self.bounds, frame, dims, self.height) * frame.scales[:dims])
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
        along_ground = isinstance(frame, EarthFrame) and dims == 2 and span > CURVED_SPAN
        if along_ground and span > LEVEL_SPAN and path_std is None:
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
            height=None if height is None else frame.level(middle, height),
            bounds=bounds,
            on_ground=frame.is_map,
        )
        if deployment.low is not None and (bounds is None or np.isinf(bounds[0, ..., -1]).all()):
            fall = (deployment.sensors[..., -1].amin(-1) - deployment.low[..., -1]).median()
            if fall.isfinite():
                log.info(
                    f"Sources are taken to be no more than {fall:.0f} m below the lowest sensor that heard them. "
                    "--bounds with heights lifts this."
                )
        return Site(deployment, frame, height, along_ground)


@dataclass(frozen=True)
class Site:
    """A deployment in the local metres of ``frame``, with what is needed to allow for the Earth's curve."""

    deployment: Deployment
    frame: Frame
    height: float | None  # of the source, in metres on the sensor table's datum
    along_ground: bool  # whether paths follow the ground, as they do between far sensors that have no heights

    @property
    def sensors(self) -> np.ndarray:
        return self.deployment.sensors.cpu().numpy()

    def fit(self, fit: Callable[[Deployment], Fix], deployment: Deployment | None = None, share: float = 1e-3) -> Fix:
        """``fit(deployment)``, repeated until the Earth's curve changes the lengths by under a ``share`` of the error.

        The local z of a known height, and the length of a path along the ground, both depend on where the source is.
        """
        flat = curved = deployment or self.deployment
        if not (self.along_ground or (self.height is not None and isinstance(self.frame, EarthFrame))):
            return fit(flat)
        lengths = torch.zeros(()) if flat.height is None else flat.height[..., None]
        for _ in range(CURVATURE_PASSES):
            fix = fit(curved)
            position, variance = fix.position.detach(), fix.covariance.detach()[..., 0, 0]
            if position.ndim == 3:  # the strongest of several sources stands for them all
                position, variance = position[:, 0], variance[:, 0]
            before, lengths = lengths, torch.from_numpy(self._lengths(position.cpu().numpy(), flat)).to(position)
            lengths = lengths.where(lengths.isfinite(), before.to(position))
            if not ((lengths - before).abs().amax(-1) > 1e-3 + share * variance.nan_to_num(0, 0).sqrt()).any():
                break
            if self.along_ground:
                late = lengths / flat.speed[..., None]
                curved = replace(flat, offsets=late if flat.offsets is None else flat.offsets + late)
            else:
                curved = replace(flat, height=lengths[..., 0])
        return fix

    def _lengths(self, points: np.ndarray, deployment: Deployment) -> np.ndarray:
        """The local z of the known height, ``(events, 1)``, or what the ground adds to each path."""
        if self.height is not None:
            return self.frame.level(points, self.height)[:, None]
        assert isinstance(self.frame, EarthFrame)
        sensors, level = deployment.sensors.cpu().numpy(), float(self.frame.origin[..., 2].mean())
        straight = np.linalg.norm(points[:, None] - sensors, axis=-1)
        chord = np.hypot(straight, self.frame.level(points, level)[:, None] - self.frame.level(sensors, level))
        return 2 * EARTH_RADIUS * np.arcsin((chord / (2 * EARTH_RADIUS)).clip(max=1)) - straight


def column_speed(speed: float | np.ndarray | None) -> float | np.ndarray:
    """The speed that a table gave, which is the last place to look for one."""
    if speed is None:
        raise ValueError(
            "The speed of the signal is needed. Give --speed M_PER_S (about 1500 in water), --speed light, "
            "--temperature C for sound in air, or a speed or temperature column."
        )
    span = " to ".join(dict.fromkeys(f"{extreme:.6g}" for extreme in (np.nanmin(speed), np.nanmax(speed))))
    log.info(f"The table's column gives a speed of {span} m/s. A temperature is taken to be that of air.")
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


def _corners(values: Sequence[float], frame: Frame, dims: int, height: float | None) -> np.ndarray:
    axes = frame.axes[:dims]
    if len(values) not in (4, 2 * dims):
        raise ValueError(
            f"--bounds got {len(values)} numbers. Give the lowest {', '.join(axes)}, then the highest"
            f"{'; the heights may be left out' if dims == 3 else ''}."
        )
    corners = np.tile([[-np.inf], [np.inf]], dims)
    corners[:, : len(values) // 2] = np.reshape(values, (2, -1))
    for axis, low, high in zip(axes, *corners, strict=True):
        if low >= high:
            raise ValueError(
                f"--bounds has {axis} from {low:g} to {high:g}. Give the lowest {', '.join(axes)}, then the highest."
            )
    if axes[0] == "latitude" and np.abs(corners[:, 0]).max() > 90:
        raise ValueError(f"--bounds has latitudes from {corners[0, 0]:g} to {corners[1, 0]:g}. Put latitude first.")
    if height is not None:
        if not corners[0, 2] <= height <= corners[1, 2]:
            raise ValueError(f"--height {height:g} lies outside --bounds. Change one of them.")
        corners[:, 2] = -np.inf, np.inf
    return corners
