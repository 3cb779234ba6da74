"""The arguments of `solve`, checked once and laid out with a flat batch on the last axis."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdoanet.geometry import all_pairs
from tdoanet.inputs import Array, as_pairs, as_tensor, positive
from tdoanet.solvers.noise import KNOWN, Noise

MOST_SENSORS = 10_000  # for one event's arrivals
MOST_LINKED = 1_000  # sensors joined by pairs, which cost their number cubed
MOST_CORRELATED = 2_000  # measurements that share a covariance


class Query(NamedTuple):
    """The last axis of each tensor is the batch, or has length 1. Units are the caller's."""

    sensors: Tensor  # (dims, sensors, batch)
    values: Tensor  # (measurements, batch)
    speed: Tensor
    std: Tensor | None  # (measurements or 1, batch)
    covariance: Tensor | None  # (measurements, measurements, batch)
    confidence: Tensor | None  # (measurements, batch)
    position_std: Tensor | None  # (sensors or 1, batch)
    clock_std: Tensor | None
    offsets: Tensor | None
    offset_std: Tensor | None  # (batch,)
    height: Tensor | None
    low: Tensor | None  # (dims, batch)
    high: Tensor | None
    start: Tensor | None

    def part(self, events: slice) -> "Query":
        fields: Any = (field if field is None or field.shape[-1] == 1 else field[..., events] for field in self)
        return Query(*fields)


class Layout(NamedTuple):
    """What all the events of a call share."""

    batch: tuple[int, ...]
    pairs: Tensor | None  # None for arrivals
    noise: Noise
    time_precision: float  # the relative spacing of the numbers given
    sensor_precision: float
    covariance_precision: float


def read_query(
    sensors: Array, arrivals: Array | None, delays: Any, pairs: Array | None, std_dof: float | None, **given: Any
) -> tuple[Query, Layout]:
    """``given`` holds the other arguments of `solve` that may differ between events."""
    if (arrivals is None) == (delays is None):
        raise ValueError(f"Give either arrivals or delays, got {'neither' if delays is None else 'both'}.")
    if arrivals is not None and pairs is not None:
        raise ValueError("pairs go with delays, and arrivals were given. Leave pairs out, or pass delays.")
    if given.get("std") is not None and given.get("covariance") is not None:
        raise ValueError("Give std or covariance, not both.")
    if given["speed"] is None:
        raise ValueError("speed must be a positive number of metres a second, got None. Sound in air is about 343.")
    given["low"], given["high"] = _corners(given.pop("bounds", None))
    if hasattr(delays, "valid"):  # a Delays, known by its fields because solvers do not import estimators
        if pairs is not None:
            raise ValueError("A Delays names its own pairs. Leave pairs out.")
        if given.get("std") is None and given.get("covariance") is None:
            given["std"], std_dof = delays.std.clamp(min=1e-30), std_dof or 0.0
        given["confidence"], pairs = delays.confidence.detach(), delays.pairs
        delays = torch.where(delays.valid, delays.delay, torch.nan)

    measured = "arrivals" if delays is None else "delays"
    given = {"sensors": sensors, measured: arrivals if delays is None else delays} | given
    given = {name: value for name, value in given.items() if value is not None}
    devices = [value.device for value in given.values() if isinstance(value, Tensor) and not value.is_cpu]
    device = devices[0] if devices else torch.device("cpu")
    tensors = {name: _real(value, name) for name, value in given.items()}

    count, dims = sensor_shape(tensors["sensors"])
    links = None if delays is None else _pairs(pairs, count, device)
    size = count if links is None else len(links)
    _check_sizes(tensors, measured, size, count, dims)
    tails = {"sensors": (count, dims), measured: (size,), "covariance": (size, size), "speed": ()}
    tails |= dict.fromkeys(["height", "offset_std"], ())
    tails |= dict.fromkeys(["std", "confidence"], (size,)) | dict.fromkeys(
        ["position_std", "clock_std", "offsets"], (count,)
    )
    tails |= dict.fromkeys(["low", "high", "start"], (dims,))
    batch = _batch(tensors, tails)
    flat = {name: _flatten(value, batch, len(tails[name]), device) for name, value in tensors.items()}
    flat["values"] = flat.pop(measured)
    query = Query(*(flat.get(name) for name in Query._fields))  # type: ignore[arg-type]
    _check_values(query)
    precisions = (_precision(tensors.get(name)) for name in (measured, "sensors", "covariance"))
    return query, Layout(batch, links, _noise(query, std_dof), *precisions)


def sensor_shape(sensors: Tensor) -> tuple[int, int]:
    if sensors.ndim < 2 or sensors.shape[-1] not in (2, 3) or sensors.shape[-2] == 0:
        raise ValueError(
            f"sensors must have shape (..., sensors, 2 or 3), got {tuple(sensors.shape)}. "
            "Give one row of coordinates for each sensor; transpose if they are columns."
        )
    if sensors.shape[-2] > MOST_SENSORS:
        raise ValueError(f"{sensors.shape[-2]:,} sensors are more than {MOST_SENSORS:,}. Pass each event's nearest.")
    return sensors.shape[-2], sensors.shape[-1]


def require(valid: Tensor, values: Tensor, name: str, rule: str) -> None:
    if not valid.all():
        raise ValueError(f"{name} must be {rule}, got {values.expand(valid.shape)[~valid][0].item()!r}.")


def _real(value: Array, name: str) -> Tensor:
    tensor = as_tensor(value, "bounds" if name in ("low", "high") else name)
    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must hold real numbers, got {tensor.dtype}.")
    return tensor


def _corners(bounds: Any) -> tuple[Any, Any]:
    try:
        low, high = (None, None) if bounds is None else bounds
    except (TypeError, ValueError):
        low = high = None
    if bounds is not None and (low is None or high is None):
        raise ValueError(f"bounds must be (low_corner, high_corner), with inf for an open side, got {bounds!r:.80}.")
    return low, high


def _pairs(pairs: Array | None, count: int, device: torch.device) -> Tensor:
    if count > MOST_LINKED:
        raise ValueError(f"Delays can join at most {MOST_LINKED:,} sensors, got {count:,}. Pass arrivals instead.")
    return all_pairs(count, device) if pairs is None else as_pairs(pairs, count, device)


def _check_sizes(tensors: dict[str, Tensor], measured: str, size: int, count: int, dims: int) -> None:
    if tensors[measured].shape[-1:] != (size,):
        each = "sensor, with NaN where it heard nothing" if measured == "arrivals" else "pair; pairs says which"
        raise ValueError(
            f"{measured} must have shape (..., {size}) for {count} sensors, got {tuple(tensors[measured].shape)}. "
            f"Give one for each {each}."
        )
    if "height" in tensors and dims == 2:
        raise ValueError("height needs sensors with three coordinates, got two. Add their z, or leave height out.")
    if "covariance" in tensors:
        if size > MOST_CORRELATED:
            raise ValueError(f"A covariance can join at most {MOST_CORRELATED:,} {measured}, got {size:,}. Pass std.")
        if tensors["covariance"].shape[-2:] != (size, size):
            shape = tuple(tensors["covariance"].shape)
            raise ValueError(f"covariance must have shape (..., {size}, {size}) to match the {measured}, got {shape}.")
    for name, label in (("low", "Each corner of bounds"), ("high", "Each corner of bounds"), ("start", "start")):
        if name in tensors and tensors[name].shape[-1:] != (dims,):
            raise ValueError(
                f"{label} must have {dims} coordinates, like the sensors, got {tuple(tensors[name].shape)}."
            )


def _batch(tensors: dict[str, Tensor], tails: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    batch: tuple[int, ...] = ()
    for name, value in tensors.items():
        tail, shape = tails[name], tuple(value.shape)
        leading = shape[: max(len(shape) - len(tail), 0)]
        if len(tail) == 1 and shape[-1:] not in ((), (1,), tail):
            raise ValueError(
                f"{name} must be one number or have shape (..., {tail[0]}), got {shape}. "
                "For one value an event, add a last axis of length 1."
            )
        try:
            batch = np.broadcast_shapes(batch, leading) if leading else batch
        except ValueError:
            raise ValueError(
                f"{name} has shape {shape}, whose batch axes {leading} do not broadcast with the others' {batch}."
            ) from None
    return batch


def _flatten(value: Tensor, batch: tuple[int, ...], axes: int, device: torch.device) -> Tensor:
    tail = value.shape[value.ndim - axes :] if value.ndim else (1,) * axes
    value = value.to(device, torch.float64)
    if value.numel() == math.prod(tail) and 0 not in batch:
        value = value.reshape(1, *tail)
    else:
        value = value.expand((*batch, *tail)).reshape(math.prod(batch), *tail)
    return value.permute(*range(axes, -1, -1)) if axes else value


def _check_values(query: Query) -> None:
    require((query.speed > 0) & (query.speed < math.inf), query.speed, "speed", "a positive number of metres a second")
    if query.std is not None:
        # One measurement may have no usable std, and is then left out.
        valid = ~(query.std <= 0) if query.std.numel() > 1 else (query.std > 0) & (query.std < math.inf)
        require(valid, query.std, "std", "a positive number of seconds")
    for name, unit, value in (
        ("position_std", "metres", query.position_std),
        ("clock_std", "seconds", query.clock_std),
        ("offset_std", "seconds", query.offset_std),
    ):
        if value is not None:
            require((value >= 0) & (value < math.inf), value, name, f"zero or a positive number of {unit}")
    for name, value in (("offsets", query.offsets), ("height", query.height), ("start", query.start)):
        if value is not None:
            require(value.isfinite(), value, name, "finite")
    if query.low is not None and query.high is not None:
        valid = (query.low <= query.high) & (query.low < math.inf) & (query.high > -math.inf)
        require(valid, query.low, "The first corner of bounds", "below the second on every axis")
        if query.height is not None:
            require(
                (query.low[2] <= query.height) & (query.height <= query.high[2]), query.height, "height", "in bounds"
            )


def _precision(value: Tensor | None) -> float:
    return torch.finfo(value.dtype if value is not None and value.is_floating_point() else torch.float64).eps


def _noise(query: Query, std_dof: float | None) -> Noise:
    if query.std is None and query.covariance is None:
        if std_dof is not None:
            raise ValueError(f"std_dof={std_dof!r} says how sure std is, and no std was given.")
        return Noise(0.0, stated=False)
    if std_dof is None or std_dof == math.inf:
        return Noise(KNOWN, stated=True)
    return Noise(0.0 if std_dof == 0 else min(positive(std_dof, "std_dof", "degrees of freedom"), KNOWN), stated=True)
