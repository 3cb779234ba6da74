"""The one description of a deployment that `solve`, `locate`, `calibrate` and `track` all read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.inputs import Array, as_real, batch_shape, flatten_batch, require, resolution
from tdoanet.model.clocks import Clocks
from tdoanet.model.logs import Paths, Weather
from tdoanet.model.medium import Ground, PathErrors, typical_errors
from tdoanet.model.propagation import ground_rays, level_rays, level_surface, rays, wind_delay

THIN = 0.02  # of an array's width: an axis along which it is thinner shows nothing


class Knowledge(TypedDict, total=False):
    """What may be stated about a deployment, besides its sensors. `Deployment` gives the meanings."""

    speed: Array | None
    speed_factor: float | None
    position_std: Array | None
    survey_std: Array | None
    offsets: Array | None
    offset_std: Array | None
    clock_std: Array | None
    clocks: Clocks | None
    speed_std: Array | None
    wind: Array | None
    wind_std: Array | None
    path_std: Array | None
    height: Array | None
    bounds: tuple[Array, Array] | Array | None
    room: tuple[Array, Array] | Array | None
    on_ground: bool
    earth: Array | None
    nodes: Array | None
    recorders: Array | None
    heading_std: Array | None
    node_std: Array | None
    paths: Paths | None
    weather: Weather | None


@dataclass(frozen=True, eq=False)
class Deployment:
    """Sensors with their clocks, the medium, and where sources may be. Make one with `of`, which checks it.

    Tensors are float64, in metres and seconds, and None where nothing was stated. Their leading axes are a batch, and
    broadcast. The errors of the medium that are None take the values typical of it: see `path_errors`.

    Attributes:
        sensors: ``(..., sensors, 2 or 3)``, in any Cartesian frame with z up. A row of NaN is an absent sensor.
        speed: ``(...)``.
        position_std: ``(..., sensors)``, each sensor's own survey error along each axis. It moves a node whole.
        survey_std: ``(...)``, the error that all sensors share: a shift of the whole survey.
        offsets: ``(..., sensors)`` by which each sensor is known to be late.
        offset_std: ``(...)``, the error of offsets that were fitted to these events, and so leave no residuals.
        clock_std: ``(..., sensors)``, the error of each clock. A sensor whose error is infinite is left out.
        clocks: offsets that change with time. `at` turns them into ``offsets`` and ``clock_std``.
        speed_std: ``(...)``, the error of the speed.
        wind: ``(..., 2)``, the air's or water's velocity along x and y.
        wind_std: ``(...)``, the error of each of those two.
        path_std: ``(...)``, the error of each path's length from bending and detours, as a share of that length.
        height: ``(...)``, the source's known z.
        low, high: ``(..., dims)``, the corners of the ``bounds`` that hold the source.
        room: ``(..., 2, 3)``, the lowest and the highest corner of a box whose faces reflect.
        earth: ``(..., 2)``, the latitude in degrees and the height of the origin, if x, y and z are east, north and up
            there on the curved Earth. ``height`` is then that of a level surface, over the origin.
        along_ground: whether paths follow that curve, as they do between sensors that were given no heights.
        nodes: ``(..., sensors)`` numbers. Sensors that have the same are one rigid body, on one clock.
        recorders: likewise for sensors that share a clock, rigid or not. A node's sensors must have the same.
        heading_std: ``(..., sensors)`` degrees by which each node may be turned about the vertical.
        node_std: ``(..., sensors)``, the error that a node's arrivals share in one event, besides their clock's.
        paths, weather: the sensors' moves from ``sensors``, and the speed and the wind. `at` applies them.
        of_bearings: whether each node only stands for a bearing: see `EventTable.of_bearings`.
        resolution: the relative spacing of the numbers in which the sensors were given.

    >>> deployment = Deployment.of([[0, 0], [686, 0]], speed=343, wind=[3.43, 0])
    >>> deployment.travel_times(torch.tensor([343.0, 0])).round(decimals=3).tolist()
    [1.01, 0.99]
    """

    sensors: Tensor
    speed: Tensor
    position_std: Tensor | None = None
    survey_std: Tensor | None = None
    offsets: Tensor | None = None
    offset_std: Tensor | None = None
    clock_std: Tensor | None = None
    clocks: Clocks | None = None
    speed_std: Tensor | None = None
    wind: Tensor | None = None
    wind_std: Tensor | None = None
    path_std: Tensor | None = None
    height: Tensor | None = None
    low: Tensor | None = None
    high: Tensor | None = None
    earth: Tensor | None = None
    nodes: Tensor | None = None
    recorders: Tensor | None = None
    heading_std: Tensor | None = None
    node_std: Tensor | None = None
    paths: Paths | None = None
    weather: Weather | None = None
    along_ground: bool = False
    of_bearings: bool = False
    resolution: float = 0.0
    room: Tensor | None = None

    @classmethod
    def of(cls, sensors: "Array | Deployment", **known: Unpack[Knowledge]) -> "Deployment":
        """Check what is known. Given a deployment in place of the sensors, it returns that with these changes.

        ``bounds`` is ``(low_corner, high_corner)``, and its sides may be infinite. ``room`` is written alike: it holds
        the source too, and says that its faces reflect. ``on_ground`` says that z is height on a map, which puts a
        floor below a wide network unless ``height`` or ``bounds`` give one. ``speed_factor`` multiplies the speed: it
        is how `pool_noise` hands over one that it has measured.
        """
        if unknown := [name for name in known if name not in Knowledge.__annotations__]:
            raise TypeError(f"Unknown argument {unknown.pop()!r}. Choose from: {', '.join(Knowledge.__annotations__)}.")
        given: dict[str, Any] = {name: value for name, value in known.items() if value is not None}
        if isinstance(sensors, Deployment) and not given:
            return sensors
        on_ground, factor = given.pop("on_ground", False), given.pop("speed_factor", None)
        others: dict[str, Any] = {name: given.pop(name) for name in ("clocks", "paths", "weather") if name in given}
        if "bounds" in given:
            given["low"], given["high"] = _corners(given.pop("bounds"), "bounds")
        if "room" in given:
            given = _within_room(given)
        if "weather" in others and others["weather"].speed:  # the lowest allows for the longest delays
            given["speed"] = others["weather"].speed.values.min()
        starts = others.get("paths")
        if isinstance(sensors, Deployment):
            given = sensors.tensors | given
            others = {name: getattr(sensors, name) for name in _OTHER_FIELDS} | others
        else:
            given["sensors"] = as_real(sensors, "sensors")
            others["resolution"] = resolution(given["sensors"])
        if "speed" not in given:
            raise ValueError("speed must be a positive number of metres a second, got None. Sound in air is about 343.")
        devices = [value.device for value in given.values() if isinstance(value, Tensor) and not value.is_cpu]
        device = devices[0] if devices else "cpu"
        tensors: dict[str, Any] = {
            name: as_real(value, "bounds" if name in ("low", "high") else name).to(device, torch.float64)
            for name, value in given.items()
        }
        if factor is not None:
            tensors["speed"] = tensors["speed"] * factor
        if "earth" in tensors and tensors["sensors"].shape[-1:] == (2,):
            others["along_ground"] = True
        deployment = cls(**tensors, **others)
        _check(deployment)
        if starts is not None:
            deployment = replace(deployment, sensors=deployment.sensors.clone())
            for sensor, log in enumerate(starts.logs):
                if log:
                    start = deployment.sensors.new_tensor(log.values[0, : deployment.dims])
                    deployment.sensors[..., sensor, : len(start)] = start
        return deployment._with_floor() if on_ground else deployment

    @property
    def count(self) -> int:
        return self.sensors.shape[-2]

    @property
    def dims(self) -> int:
        return self.sensors.shape[-1]

    @property
    def unknowns(self) -> int:
        """The source's free coordinates and its emission time."""
        return self.dims + (self.height is None)

    @property
    def clock_ids(self) -> Tensor | None:
        """``(..., sensors)``, the same for sensors that share a clock. None if each has its own."""
        return self.nodes if self.recorders is None else self.recorders

    @property
    def is_grouped(self) -> bool:
        """Whether some sensors share an error: that of their node, or of their clock."""
        return self.nodes is not None or (self.recorders is not None and self.clock_std is not None)

    @property
    def changes(self) -> bool:
        """Whether the sensors move or the weather is logged, so that travel times need `at`."""
        return self.paths is not None or self.weather is not None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that hold a tensor."""
        return {name: value for name in _OWN_AXES if (value := getattr(self, name)) is not None}

    @cached_property
    def batch(self) -> tuple[int, ...]:
        """The shape to which the leading axes broadcast."""
        sizes = {"sensors": self.count, "dims": self.dims, "two": 2, "three": 3}
        return batch_shape(
            self.tensors, {name: tuple(sizes[axis] for axis in _OWN_AXES[name]) for name in self.tensors}
        )

    @cached_property
    def centre(self) -> Tensor:
        """``(..., dims)``, the mean of the sensors."""
        return self.sensors.detach().nanmean(-2)

    @cached_property
    def ground(self) -> Ground | None:
        """The prior on a source's height, where that is unknown."""
        return Ground.under(self.sensors, self.speed.detach()) if self.unknowns == 4 else None

    def level_with_a_line(self) -> "Deployment":
        """With the sources at the sensors' height, if those are all on one level line in three dimensions."""
        if self.unknowns < 4 or self.count < 2 or self.nodes is not None:
            return self
        widths = torch.linalg.svdvals(
            offsets := (self.sensors.detach() - self.centre.unsqueeze(-2)).nan_to_num(0, 0, 0)
        )
        is_line = torch.maximum(widths[..., 1], offsets[..., 2].norm(dim=-1)) < THIN * widths[..., 0]
        return replace(self, height=self.centre[..., 2]) if is_line.all() else self

    def path_errors(self, radius: Tensor, typical: bool = True) -> PathErrors:
        """The stated errors, and for the others those ``typical`` of sensors within this RMS radius, or else 0."""
        speed, wind, path = typical_errors(self.speed, radius) if typical else [torch.zeros_like(radius)] * 3
        return PathErrors(
            speed if self.speed_std is None else self.speed_std / self.speed,
            wind if self.wind_std is None else self.wind_std / self.speed,
            path if self.path_std is None else self.path_std,
        )

    def travel_times(self, points: Tensor) -> Tensor:
        """Seconds ``(..., sensors)`` from sources at ``(..., dims)`` to the sensors, without the offsets."""
        return self._seconds(points, self._rays(points)[1])

    def travel(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """`travel_times`, and their gradient ``(..., sensors, dims)`` in the source's position."""
        vectors, lengths = self._rays(points)
        gradient = vectors / (lengths * self.speed[..., None]).unsqueeze(-1)
        if self.wind is not None:
            gradient[..., :2] += (self.wind / self.speed[..., None] ** 2).unsqueeze(-2)
        return self._seconds(points, lengths), gradient

    def arrivals(self, points: Tensor) -> Tensor:
        """`travel_times` as the sensors' clocks show them: with the offsets."""
        times = self.travel_times(points)
        return times if self.offsets is None else times + self.offsets

    def at_height(self, points: Tensor) -> Tensor:
        """``(..., 2 or 3)`` points with the z that the known height has there, if there is one."""
        if self.height is None:
            return points
        z = self.height if self.earth is None else level_surface(points, self.earth, self.height)[0]
        return torch.stack(torch.broadcast_tensors(points[..., 0], points[..., 1], z), -1)

    def straightened(self, points: Tensor) -> "Deployment":
        """With straight rays and a flat Earth, and yet the same `arrivals` from these points."""
        flat = replace(self, earth=None, along_ground=False)
        if self.along_ground:
            return replace(flat, offsets=self.arrivals(points) - flat.travel_times(points))
        return flat if self.height is None else replace(flat, height=self.at_height(points)[..., 2])

    def _rays(self, points: Tensor) -> tuple[Tensor, Tensor]:
        points = points.unsqueeze(-2)
        if self.earth is not None and self.along_ground:
            return ground_rays(points, self.sensors, self.earth.unsqueeze(-2))
        if self.earth is not None and self.height is not None:
            return level_rays(points, self.sensors, self.earth.unsqueeze(-2), self.height.unsqueeze(-1))
        return rays(points, self.sensors)

    def _seconds(self, points: Tensor, lengths: Tensor) -> Tensor:
        times = lengths / self.speed[..., None]
        if self.wind is None:
            return times
        return times + wind_delay(self.sensors - points.unsqueeze(-2), self.speed[..., None], self.wind.unsqueeze(-2))

    def lateness(self) -> Tensor | None:
        """Seconds ``(..., sensors)`` by which the offsets and the wind make each sensor late, wherever the source."""
        if self.wind is None:
            return self.offsets
        from_centre = (self.sensors - self.centre.unsqueeze(-2)).nan_to_num()
        late = wind_delay(from_centre, self.speed[..., None], self.wind.unsqueeze(-2))
        return late if self.offsets is None else late + self.offsets

    def max_delays(self, pairs: Tensor) -> Tensor:
        """The longest difference in travel time, ``(..., pairs)`` seconds, from within the bounds, in still air."""
        first, second = (self.sensors.detach()[..., side, :] for side in pairs.unbind(1))
        longest = rays(first, second)[1]
        if self.low is not None and self.high is not None:
            # A range difference changes by at most twice the distance moved.
            middle, diagonal = ((self.low + self.high) / 2).unsqueeze(-2), rays(self.low, self.high)[1]
            longest = longest.fmin((rays(middle, first)[1] - rays(middle, second)[1]).abs() + diagonal[..., None])
        return longest.detach() / self.speed.detach()[..., None]

    def at(self, readings: Tensor | np.ndarray | float | None, ids: Tensor | None = None) -> "Deployment":
        """As it is when the clocks show ``(..., sensors)`` seconds, with their offsets, the paths and the weather.

        This is the one place where time enters. With ``ids`` ``(..., slots)``, each event has only those sensors. A
        sensor outside its path or the weather's log is left out. With no readings, only steady clocks are applied.
        """
        if self.clocks is None and (readings is None or not self.changes):
            return self if ids is None else self._in_slots(ids)
        if readings is None and self.clocks is not None and not self.clocks.steady:
            raise ValueError("These clocks drift, so their offsets need a time. Pass deployment.at(seconds).")
        shown = torch.atleast_1d(torch.as_tensor(0.0 if readings is None else readings, dtype=torch.float64))
        shown = shown.detach().cpu().nan_to_num(math.nan, math.nan, math.nan)
        middle = shown.nanmedian(-1, keepdim=True).values.nan_to_num()
        times, sensor = shown.where(shown.isfinite(), middle).numpy(), np.arange(self.count) if ids is None else ids
        sensor, then = np.asarray(sensor), replace(self, clocks=None).at(None, ids)
        if self.clocks is not None:
            ahead = self.clocks.offset_at_reading(sensor, times)
            times, late = times - ahead, torch.from_numpy(ahead).to(self.speed)
            then = replace(then, offsets=late if then.offsets is None else then.offsets + late)
            then = then.with_clock_errors(self.clocks.std(sensor, times))
        if readings is None or not self.changes:
            return then
        changes: dict[str, Any] = {"paths": None, "weather": None}
        if self.paths is not None:
            changes["sensors"] = then.sensors + then.speed.new_tensor(self.paths.moves(sensor, times)[..., : self.dims])
        if self.weather is not None and self.weather.speed:
            changes["speed"] = then.speed.new_tensor(self.weather.speed(np.median(times, -1))[..., 0])
        if self.weather is not None and self.weather.wind:
            changes["wind"] = then.speed.new_tensor(self.weather.wind(np.median(times, -1)))
        covered = self.covers(times, sensor)
        return replace(then, **changes).with_clock_errors(None if covered.all() else np.where(covered, 0, np.inf))

    def covers(self, times: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Whether the paths of these sensors, and the weather's log, reach these true seconds. They broadcast."""
        covered = np.ones(np.broadcast_shapes(times.shape, ids.shape), bool)
        covered &= self.paths is None or self.paths.covers(ids, times)
        return covered & (self.weather is None or self.weather.covers(times))

    def frozen(self) -> "Deployment":
        """With its steady clocks applied, for a caller that has no time to give."""
        if self.changes:
            raise ValueError(
                "The sensors move or the weather changes, so this needs a time. Pass deployment.at(seconds)."
            )
        return self.at(None)

    def with_clock_errors(self, std: Tensor | np.ndarray | None) -> "Deployment":
        """With ``(..., sensors)`` seconds of further, independent error in the clocks, if there is any."""
        if std is None:
            return self
        more = torch.as_tensor(std).to(self.speed)
        return replace(self, clock_std=more if self.clock_std is None else torch.hypot(self.clock_std, more))

    def with_shared_errors(self, std: Tensor) -> "Deployment":
        """With ``(..., sensors)`` seconds of further error that each node's arrivals share, or else each clock's."""
        if self.nodes is None:
            return self if self.recorders is None else self.with_clock_errors(std)
        return replace(self, node_std=std if self.node_std is None else self.node_std.hypot(std))

    def on_cpu(self) -> "Deployment":
        """With its tensors on the CPU and out of any graph, for work in NumPy."""
        return self._with({name: value.detach().cpu() for name, value in self.tensors.items()})

    def to(self, device: torch.device) -> "Deployment":
        return self._with({name: value.to(device) for name, value in self.tensors.items()})

    def flatten(self, batch: tuple[int, ...], device: torch.device | None = None) -> "Deployment":
        """With the leading axes broadcast to ``batch`` and made one. A field that all members share gets length 1."""
        flat = {name: flatten_batch(value, batch, len(_OWN_AXES[name])) for name, value in self.tensors.items()}
        return self._with({name: value.to(device) for name, value in flat.items()})

    def __getitem__(self, rows: Tensor | slice) -> "Deployment":
        """Some members of a flat batch."""
        return self._with({name: value[rows] for name, value in self.tensors.items() if value.shape[0] != 1})

    def take(self, sensors: Sequence[int]) -> "Deployment":
        """With only these sensors, in this order."""
        index, clocks = list(sensors), self.clocks and self.clocks.take(sensors)
        each = {
            name: value[..., index]
            for name, value in self.tensors.items()
            if _OWN_AXES[name] == ("sensors",) and value.shape[-1:] == (self.count,)
        }
        return self._with(
            each
            | {"sensors": self.sensors[..., index, :], "clocks": clocks, "paths": self.paths and self.paths.take(index)}
        )

    def with_sensors(self, sensors: Tensor) -> "Deployment":
        """The medium and the bounds, with other sensors of which nothing more is known."""
        own = dict.fromkeys(name for name in self.tensors if _OWN_AXES[name] == ("sensors",))
        return self._with(own | {"sensors": sensors, "clocks": None, "paths": None, "of_bearings": False})

    def in_three_dimensions(self) -> "Deployment":
        """With sensors that have no heights at z = 0. Sources may then be anywhere above or below them."""
        if self.dims == 3:
            return self
        corners = {"low": -math.inf, "high": math.inf, "sensors": 0.0}
        given = {name: z for name, z in corners.items() if name in self.tensors}
        return self._with({name: functional.pad(self.tensors[name], (0, 1), value=z) for name, z in given.items()})

    def unbounded(self) -> "Deployment":
        """For sources anywhere."""
        return replace(self, low=None, high=None, height=None, room=None)

    def _in_slots(self, ids: Tensor) -> "Deployment":
        def gathered(values: Tensor) -> Tensor:
            index, shape = ids.to(values.device), np.broadcast_shapes(values.shape[:-1], ids.shape[:-1])
            return values.expand(*shape, self.count).gather(-1, index.expand(*shape, -1))

        each = {name: gathered(value) for name, value in self.tensors.items() if _OWN_AXES[name] == ("sensors",)}
        return self._with(each | {"sensors": torch.stack([gathered(axis) for axis in self.sensors.unbind(-1)], -1)})

    def _with(self, changes: dict[str, Any]) -> "Deployment":
        return replace(self, **changes) if changes else self

    def _with_floor(self) -> "Deployment":
        if self.ground is None or self.ground.floor.isinf().all():
            return self
        everywhere = self.sensors.new_full((3,), math.inf)
        low, high = (-everywhere, everywhere) if self.low is None or self.high is None else (self.low, self.high)
        if low[..., 2].isfinite().any():
            return self
        floor = self.ground.floor.minimum(high[..., 2])
        return replace(self, low=torch.stack(torch.broadcast_tensors(low[..., 0], low[..., 1], floor), -1), high=high)


# The axes of each tensor that follow the batch's.
_OWN_AXES: dict[str, tuple[str, ...]] = {
    "sensors": ("sensors", "dims"),
    **dict.fromkeys(["speed", "survey_std", "offset_std", "speed_std", "wind_std", "path_std", "height"], ()),
    **dict.fromkeys(["position_std", "offsets", "clock_std"], ("sensors",)),
    **dict.fromkeys(["nodes", "recorders", "heading_std", "node_std"], ("sensors",)),
    **dict.fromkeys(["low", "high"], ("dims",)),
    **dict.fromkeys(["wind", "earth"], ("two",)),
    "room": ("two", "three"),
}
_OTHER_FIELDS = "clocks", "paths", "weather", "along_ground", "of_bearings", "resolution"
_ERROR_UNITS = {
    **dict.fromkeys(["position_std", "survey_std"], "metres"),
    **dict.fromkeys(["clock_std", "offset_std", "node_std"], "seconds"),
    "heading_std": "degrees",
    **dict.fromkeys(["speed_std", "wind_std"], "metres a second"),
    "path_std": "metres for each metre of path",
}


def _corners(bounds: Any, name: str) -> tuple[Any, Any]:
    try:
        low, high = bounds
    except (TypeError, ValueError):
        low = high = None
    if low is None or high is None:
        raise ValueError(f"{name} must be (low_corner, high_corner), with inf for an open side, got {bounds!r:.80}.")
    return low, high


def _within_room(given: dict[str, Any]) -> dict[str, Any]:
    """With the bounds cut to the ``room``. Its faces count only in three dimensions."""
    low, high = (as_real(corner, "room").double() for corner in _corners(given.pop("room"), "room"))
    ends = (as_real(given.get(name, end), "bounds") for name, end in (("low", low), ("high", high)))
    corners = [corner.to(low) for corner in (low, high, *ends)]
    if len({corner.shape[-1:] for corner in corners}) > 1:
        raise ValueError("The corners of room, and of any bounds, must each have as many coordinates as a sensor.")
    low, high, lowest, highest = torch.broadcast_tensors(*corners)
    require(low < high, low, "The first corner of room", "below the second on every axis")
    faces = {"room": torch.stack([low, high], -2)} if low.shape[-1:] == (3,) else {}
    return given | faces | {"low": low.maximum(lowest), "high": high.minimum(highest)}


def _check(deployment: Deployment) -> None:
    shape, tensors = tuple(deployment.sensors.shape), deployment.tensors
    if len(shape) < 2 or shape[-1] not in (2, 3) or shape[-2] == 0:
        raise ValueError(
            f"sensors must have shape (..., sensors, 2 or 3), got {shape}. "
            "Give one row of coordinates for each sensor; transpose if they are columns."
        )
    if "height" in tensors and shape[-1] == 2:
        raise ValueError("height needs sensors with three coordinates, got two. Add their z, or leave height out.")
    for name, size, label in (
        ("low", shape[-1], ""),
        ("high", shape[-1], ""),
        ("wind", 2, "wind"),
        ("earth", 2, "earth"),
    ):
        if name in tensors and tensors[name].shape[-1:] != (size,):
            got = tuple(tensors[name].shape)
            raise ValueError(f"{label or 'Each corner of bounds'} must have {size} coordinates, got the shape {got}.")
    for name, each in (("clock", deployment.clocks), ("path", deployment.paths)):
        if each is not None and len(each) != shape[-2]:
            raise ValueError(f"{name}s must hold one {name} for each of {shape[-2]} sensors, got {len(each)}.")
    for name in tensors.keys() & {"nodes", "recorders"}:
        if tensors[name].shape[-1:] != shape[-2:-1]:
            raise ValueError(f"{name} must hold a number for each of {shape[-2]} sensors, got {tensors[name].shape}.")
    if deployment.nodes is None and (lone := tensors.keys() & {"heading_std", "node_std"}):
        raise ValueError(f"{lone.pop()} is the error of a node. Give nodes too, a number for each sensor.")
    _ = deployment.batch  # which raises if the leading axes do not broadcast

    speed, height, low, high = deployment.speed, deployment.height, deployment.low, deployment.high
    require((speed > 0) & (speed < math.inf), speed, "speed", "a positive number of metres a second")
    for name, value in tensors.items():
        if name in _ERROR_UNITS:
            valid = value >= 0 if name in ("clock_std", "heading_std") else (value >= 0) & (value < math.inf)
            require(valid, value, name, f"zero or a positive number of {_ERROR_UNITS[name]}")
        elif name in ("offsets", "height", "nodes", "recorders"):
            require(value.isfinite(), value, name, "finite")
        elif name == "earth":
            require((value[..., :1].deg2rad().cos() > 0) & value.isfinite(), value, name, "a latitude and a height")
        elif name == "wind":
            require(value.abs() < speed[..., None] / 4, value, name, "metres a second, far below the speed")
    if low is not None and high is not None:
        valid = (low <= high) & (low < math.inf) & (high > -math.inf)
        require(valid, low, "The first corner of bounds", "below the second on every axis")
        if height is not None:
            require((low[..., 2] <= height) & (height <= high[..., 2]), height, "height", "in bounds")
