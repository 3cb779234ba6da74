"""What the options say about where the source can be and how fast its signal travels."""

import logging
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

import numpy as np
import torch
from torch import Tensor

from tdoanet.geometry import SPEED_OF_LIGHT, speed_of_sound
from tdoanet.io import Frame
from tdoanet.io.speeds import AIR_CELSIUS

log = logging.getLogger(__name__)

WATER_AND_ROCK = (1000, 10_000)  # m/s: at these speeds a source may well lie far below the sensors
LEAST_NETWORK = 30.0  # m wide; a smaller array may stand on a mast, and tells nothing of where the ground is
# The ground is taken to fall below the lowest sensor by at most a quarter of the network's width, within these metres.
LEAST_MARGIN, RADIO_MARGIN = 20.0, 100.0


@dataclass(frozen=True)
class Setting:
    """The geometry of a run, in the local metres of ``frame``."""

    frame: Frame
    sensors: np.ndarray  # (..., sensors, dims)
    height: float | None  # in the sensors' own coordinates
    bounds: np.ndarray | None  # (2, ..., dims)

    def level(self, points: np.ndarray | None = None) -> np.ndarray | None:
        """The local z of the known height above ``points``, or above the middle of the sensors."""
        if self.height is None:
            return None
        return self.frame.level(self.sensors.mean(-2) if points is None else points, self.height)

    def box(self, device: torch.device) -> tuple[Tensor, ...] | None:
        bounds = on_device(self.bounds, device)
        return None if bounds is None else tuple(bounds)

    def above_ground(self, speed: np.ndarray) -> "Setting":
        """On a map, add a floor below the lowest sensor, which rules out a flat network's mirror image underground."""
        is_free = self.height is None and (self.bounds is None or np.isinf(self.bounds[0, ..., -1]).all())
        is_in_air = ((speed < WATER_AND_ROCK[0]) | (speed > WATER_AND_ROCK[1])).all()
        if not (self.frame.is_map and self.sensors.shape[-1] == 3 and is_free and is_in_air):
            return self
        span = np.ptp(self.sensors[..., :2], axis=-2).max(-1)
        if span.max() < LEAST_NETWORK:
            return self
        margin = np.clip(span / 4, LEAST_MARGIN, np.where(speed > WATER_AND_ROCK[1], RADIO_MARGIN, np.inf))
        lowest = self.frame.from_local(self.sensors)[..., 2].min(-1)
        floor = self.frame.level(self.sensors.mean(-2), lowest) - margin
        corners = np.array([-np.inf, np.inf])[:, None] if self.bounds is None else np.moveaxis(self.bounds, 0, -2)
        bounds = np.moveaxis(np.broadcast_to(corners, (*floor.shape, 2, 3)), -2, 0).copy()
        bounds[0, ..., 2] = floor
        log.info(
            f"Sources are taken to be no more than {np.median(margin):.0f} m below the lowest sensor that heard them. "
            "--bounds with heights lifts this."
        )
        return replace(self, bounds=bounds)


def read_setting(options: Namespace, frame: Frame, sensors: np.ndarray) -> Setting:
    dims = options.dims or sensors.shape[-1]
    if options.height is not None and dims == 2:
        raise ValueError(
            "--height needs three dimensions. Give the sensors heights, or add --dims 3 if they are level."
        )
    if dims > sensors.shape[-1]:
        sensors = np.concatenate([sensors, frame.level(sensors, 0.0)[..., None]], -1)
    bounds = None if options.bounds is None else frame.box(_corners(options.bounds, frame, dims, options.height))
    return Setting(frame, sensors[..., :dims], options.height, bounds)


def stated_speed(options: Namespace) -> float | None:
    """The speed that ``--speed`` or ``--temperature`` gives, in metres a second."""
    if options.temperature is None:
        return SPEED_OF_LIGHT if options.speed == "light" else options.speed
    if not AIR_CELSIUS[0] <= options.temperature <= AIR_CELSIUS[1]:
        raise ValueError(
            f"--temperature {options.temperature:g} is no air temperature in °C. Convert it, or use --speed."
        )
    return speed_of_sound(options.temperature)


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


def read_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # torch raises each for some device
        raise ValueError(
            f"--device {name} is not available here. Use cpu, or cuda on a machine that has it."
        ) from error
    return device


@overload
def on_device(values: np.ndarray, device: torch.device) -> Tensor: ...
@overload
def on_device(values: None, device: torch.device) -> None: ...
def on_device(values: np.ndarray | None, device: torch.device) -> Tensor | None:
    return None if values is None else torch.from_numpy(np.array(values, np.float64)).to(device)


def check_plot(path: Path | None) -> None:
    if path is not None and not is_picture(path):
        raise ValueError(f"Cannot draw {path} in that format. End the name with .png, .pdf, .svg or .jpg.")


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff")


def _corners(values: list[float], frame: Frame, dims: int, height: float | None) -> np.ndarray:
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
