"""Conversions and checks that the public entry points share."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = Tensor | ArrayLike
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
