"""The measurements that `solve` is given, checked once and laid out with a flat batch on the last axis."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import all_pairs
from tdoanet.inputs import Array, as_pairs, as_real, batch_shape, flatten_batch, positive, require, resolution
from tdoanet.model import Deployment
from tdoanet.solvers.candidates import chunk_size
from tdoanet.solvers.noise import KNOWN, Noise

MOST_SENSORS = 10_000  # One event may have arrivals at so many.
MOST_LINKED = 1_000  # sensors joined by pairs, which cost their number cubed
MOST_CORRELATED = 2_000  # measurements that share a covariance


class Measurements(NamedTuple):
    """The last axis of each tensor but ``pairs`` is the batch, or has length 1. Units are the caller's."""

    values: Tensor  # (measurements, batch)
    std: Tensor | None  # (measurements or 1, batch)
    covariance: Tensor | None  # (measurements, measurements, batch)
    confidence: Tensor | None  # (measurements, batch)
    start: Tensor | None  # (dims, batch)
    pairs: Tensor | None  # None for arrivals
    events: int
    noise: Noise
    resolution: float  # the relative spacing of the numbers given
    covariance_resolution: float
    of_ranges: bool = False  # whether the values are one-way travel times: half of each round trip


_BATCHED = Measurements._fields[:5]


def check_measurements(
    deployment: Deployment,
    arrivals: Array | None,
    delays: Any,
    pairs: Array | None,
    std_dof: float | None = None,
    **given: Any,
) -> tuple[Deployment, Measurements, tuple[int, ...]]:
    """The deployment and the measurements with one batch axis, and the batch's shape.

    ``given`` holds ``std``, ``covariance``, ``start`` and ``round_trips``.
    """
    if (trips := given.pop("round_trips", None)) is not None:
        if arrivals is not None or delays is not None or pairs is not None:
            raise ValueError("Give round_trips without arrivals, delays or pairs.")
        return _check_round_trips(deployment, trips, std_dof, **given)
    if (arrivals is None) == (delays is None):
        raise ValueError(f"Give either arrivals or delays, got {'neither' if delays is None else 'both'}.")
    if arrivals is not None and pairs is not None:
        raise ValueError("pairs go with delays, and arrivals were given. Leave pairs out, or pass delays.")
    if given.get("std") is not None and given.get("covariance") is not None:
        raise ValueError("Give std or covariance, not both.")
    if hasattr(delays, "valid"):  # a Delays, known by its fields because solvers do not import estimators
        if pairs is not None:
            raise ValueError("A Delays names its own pairs. Leave pairs out.")
        if given.get("std") is None and given.get("covariance") is None:
            given["std"], std_dof = delays.std.clamp(min=1e-30), std_dof or 0.0
        given["confidence"], pairs = delays.confidence.detach(), delays.pairs
        delays = torch.where(delays.valid, delays.delay, torch.nan)

    kind = "arrivals" if delays is None else "delays"
    given = {kind: arrivals if delays is None else delays} | given
    tensors = {name: as_real(value, name) for name, value in given.items() if value is not None}
    device = next((value.device for value in tensors.values() if not value.is_cpu), deployment.sensors.device)
    count, dims = deployment.count, deployment.dims
    if count > MOST_SENSORS:
        raise ValueError(f"{count:,} sensors are more than {MOST_SENSORS:,}. Pass each event's nearest.")
    links = None if delays is None else _pairs(pairs, count, device)
    size = count if links is None else len(links)
    _check_sizes(tensors, kind, size, count, dims)
    if count > MOST_LINKED and deployment.clock_ids is not None:
        raise ValueError(f"Nodes can hold at most {MOST_LINKED:,} sensors, got {count:,}. Pass each event's nearest.")
    deployment = deployment.at(tensors["arrivals"]) if delays is None else deployment.frozen()

    shapes = {kind: (size,), "std": (size,), "confidence": (size,), "covariance": (size, size), "start": (dims,)}
    batch = batch_shape(tensors, shapes, deployment.batch)
    flat = {}
    for name, value in tensors.items():
        value = flatten_batch(value.to(device, torch.float64), batch, len(shapes[name]))
        flat["values" if name == kind else name] = value.movedim(0, -1)
    if "std" in flat:  # one of several measurements may have no usable std, and is then left out
        std = flat["std"]
        require(
            ~(std <= 0) if std.numel() > 1 else (std > 0) & (std < math.inf), std, "std", "a positive number of seconds"
        )
    if "start" in flat:
        require(flat["start"].isfinite(), flat["start"], "start", "finite")
    noise = _noise("std" in flat or "covariance" in flat, std_dof)
    rest = links, math.prod(batch), noise, resolution(tensors[kind]), resolution(tensors.get("covariance"))
    fields: Any = (*map(flat.get, _BATCHED), *rest)
    return deployment.flatten(batch, device), Measurements(*fields), batch


def _check_round_trips(
    deployment: Deployment, trips: Array, std_dof: float | None, **given: Any
) -> tuple[Deployment, Measurements, tuple[int, ...]]:
    """One clock times both ends of a round trip, and the wind adds on one leg what it takes off the other."""
    seconds = as_real(trips, "round_trips")
    _check_sizes({"round_trips": seconds}, "round_trips", deployment.count, deployment.count, deployment.dims)
    require(~(seconds < 0), seconds, "round_trips", "seconds, none of them negative")
    if deployment.count > MOST_LINKED:
        raise ValueError(f"{deployment.count:,} round trips are more than {MOST_LINKED:,}. Pass them to solve_series.")
    unused: Any = dict.fromkeys(("clock_std", "offsets", "wind", "nodes", "recorders", "heading_std", "node_std"))
    still = replace(replace(deployment, clocks=None).frozen(), **unused)
    for name, share in (("std", 2), ("covariance", 4)):
        given[name] = None if given.get(name) is None else as_real(given[name], name) / share
    still, measured, batch = check_measurements(still, seconds / 2, None, None, std_dof, **given)
    return still, measured._replace(of_ranges=True), batch


def in_chunks(deployment: Deployment, measured: Measurements) -> Iterator[tuple[Deployment, Measurements]]:
    """The batch in parts of bounded size, so that memory does not grow with it."""
    size, sensors = measured.values.shape[0], deployment.count
    is_dense = measured.pairs is not None or measured.of_ranges or deployment.clock_ids is not None
    is_dense |= measured.noise.dof == KNOWN and not (deployment.speed_std is None and deployment.wind_std is None)
    matrix = max(0 if measured.covariance is None else size, sensors if is_dense else 0) ** 2
    step = chunk_size(max(sensors // 4, size // 8, matrix // 16, 1), measured.values.device)
    if step >= measured.events:
        yield deployment, measured
        return
    for first in range(0, measured.events, step):
        rows = slice(first, first + step)
        fields: Any = {
            name: field[..., rows]
            for name, field in zip(_BATCHED, measured, strict=False)
            if isinstance(field, Tensor) and field.shape[-1] != 1
        }
        yield deployment[rows], measured._replace(**fields, events=min(step, measured.events - first))


def _pairs(pairs: Array | None, count: int, device: torch.device) -> Tensor:
    if count > MOST_LINKED:
        raise ValueError(f"Delays can join at most {MOST_LINKED:,} sensors, got {count:,}. Pass arrivals instead.")
    return all_pairs(count, device) if pairs is None else as_pairs(pairs, count, device)


def _check_sizes(tensors: dict[str, Tensor], kind: str, size: int, count: int, dims: int) -> None:
    shapes = {name: tuple(value.shape) for name, value in tensors.items()}
    if shapes[kind][-1:] != (size,):
        each = "sensor, with NaN where it heard nothing" if kind != "delays" else "pair; pairs says which"
        raise ValueError(
            f"{kind} must have shape (..., {size}) for {count} sensors, got {shapes[kind]}. Give one for each {each}."
        )
    if "covariance" in shapes and size > MOST_CORRELATED:
        raise ValueError(f"A covariance can join at most {MOST_CORRELATED:,} {kind}, got {size:,}. Pass std.")
    if shapes.get("covariance", (size, size))[-2:] != (size, size):
        raise ValueError(
            f"covariance must have shape (..., {size}, {size}) to match the {kind}, got {shapes['covariance']}."
        )
    if shapes.get("start", (dims,))[-1:] != (dims,):
        raise ValueError(f"start must have {dims} coordinates, like the sensors, got {shapes['start']}.")


def _noise(stated: bool, std_dof: float | None) -> Noise:
    if not stated:
        if std_dof is not None:
            raise ValueError(f"std_dof={std_dof!r} says how sure std is, and no std was given.")
        return Noise(0.0, stated=False)
    if std_dof is None or std_dof == math.inf:
        return Noise(KNOWN, stated=True)
    return Noise(0.0 if std_dof == 0 else min(positive(std_dof, "std_dof", "degrees of freedom"), KNOWN), stated=True)
