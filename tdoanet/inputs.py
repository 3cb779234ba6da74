"""Conversions and checks that the public entry points share."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Module

Array = Tensor | ArrayLike
Band = tuple[float, float] | None  # the low and high frequencies
Choice = TypeVar("Choice")


def as_tensor(value: Array, name: str) -> Tensor:
    """Return ``value`` as a tensor, without a copy where its memory allows. Python floats become float64."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            return torch.stack(list(value))  # keeps the device and the gradients
        array = np.asarray(value)
        # torch cannot share read-only, reversed or byte-swapped memory.
        if not (array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers, got {value!r:.80}. "
            "Give every row the same length, and use NaN for a missing value."
        ) from error


def as_real(value: Array, name: str) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must hold real numbers, got {tensor.dtype}.")
    return tensor


def needs_graph(*values: object) -> bool:
    """Whether autograd must follow any of these tensors or modules. Inference mode spares all others its cost."""
    for value in values if torch.is_grad_enabled() else ():
        if isinstance(value, Tensor) and value.requires_grad:
            return True
        if isinstance(value, Module) and needs_graph(*value.parameters()):
            return True
    return False


def resolution(value: Tensor | None) -> float:
    """The relative spacing of the numbers that ``value`` can hold."""
    return torch.finfo(value.dtype if value is not None and value.is_floating_point() else torch.float64).eps


def require(valid: Tensor, values: Tensor, name: str, rule: str) -> None:
    if not valid.all():
        raise ValueError(f"{name} must be {rule}, got {values.expand(valid.shape)[~valid][0].item()!r}.")


def batch_shape(
    tensors: Mapping[str, Tensor], own_shapes: Mapping[str, tuple[int, ...]], batch: tuple[int, ...] = ()
) -> tuple[int, ...]:
    """The shape to which ``batch`` and the axes in front of each tensor's own broadcast."""
    for name, value in tensors.items():
        own, shape = own_shapes[name], tuple(value.shape)
        leading = shape[: max(len(shape) - len(own), 0)]
        if len(own) == 1 and shape[-1:] not in ((), (1,), own):
            raise ValueError(
                f"{name} must be one number or have shape (..., {own[0]}), got {shape}. "
                "For one value an event, add a last axis of length 1."
            )
        try:
            batch = np.broadcast_shapes(batch, leading) if leading else batch
        except ValueError:
            raise ValueError(
                f"{name} has shape {shape}, whose batch axes {leading} do not broadcast with the others' {batch}."
            ) from None
    return batch


def flatten_batch(value: Tensor, batch: tuple[int, ...], own_axes: int) -> Tensor:
    """``value`` with one axis in front of its own: as long as the ``batch``, or 1 if all its members share it."""
    own = value.shape[value.ndim - own_axes :] if value.ndim else (1,) * own_axes
    if value.numel() == math.prod(own) and 0 not in batch:
        return value.reshape(1, *own)
    return value.expand((*batch, *own)).reshape(math.prod(batch), *own)


def positive(value: Any, name: str, unit: str) -> float:
    """Return ``value`` as a float, if it is one finite number above zero."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a positive number of {unit}, got {value!r}.")
    return number


def choose(table: Mapping[str, Choice], key: Any, name: str) -> Choice:
    """Look ``key`` up in a table of named choices."""
    if not isinstance(key, str) or key not in table:
        raise ValueError(f"Unknown {name} {key!r}. Choose one of: {', '.join(table)}.")
    return table[key]


def as_pairs(pairs: Array, sensors: int, device: torch.device) -> Tensor:
    """Return ``pairs`` as ``(pairs, 2)`` indices, if each names two different sensors out of ``sensors``."""
    indices = as_tensor(pairs, "pairs")
    if indices.ndim != 2 or indices.shape[1] != 2 or indices.is_floating_point() or indices.is_complex():
        raise ValueError(f"pairs must be whole numbers of shape (pairs, 2), such as [(0, 1)], got {pairs!r:.80}.")
    indices = indices.to(device, torch.int64)
    wrong = ((indices < 0) | (indices >= sensors)).any(-1) | (indices[:, 0] == indices[:, 1])
    if wrong.any():
        raise ValueError(
            f"Pair {tuple(indices[wrong][0].tolist())} must name two different sensors from 0 to {sensors - 1}."
        )
    return indices
