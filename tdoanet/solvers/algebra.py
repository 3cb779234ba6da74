"""Small linear algebra and bookkeeping for tensors whose last axis is the batch.

With the batch last, every operation runs along contiguous memory, and a 3×3 system costs a quarter of LAPACK's call.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdoanet.geometry import dot

Record = TypeVar("Record", bound=tuple)
Function = TypeVar("Function", bound=Callable)

RIDGE = 1e-14  # share of a matrix's trace added to its diagonal, so that a singular one has a huge, finite inverse


@cache
@torch.inference_mode(False)  # cached tensors must also serve later calls that need gradients
def _identity(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(size, dtype=dtype, device=device).unsqueeze_(-1)


def identity(size: int, like: Tensor) -> Tensor:
    """``(size, size, 1)``, not to be changed in place."""
    return (_identity if size <= 4 and not torch.compiler.is_compiling() else _identity.__wrapped__)(
        size, like.dtype, like.device
    )


def uncompiled(function: Function) -> Function:
    """Under `torch.compile`, ``function`` runs as it is. The work for doubtful events would take minutes to compile."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def trace(matrix: Tensor) -> Tensor:
    return matrix.diagonal().sum(-1)


def outer(vector: Tensor) -> Tensor:
    return vector.unsqueeze(1) * vector


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """``(rows, columns, batch)`` times ``(columns, batch)``."""
    return dot(matrix, vector, 1)


def product(first: Tensor, second: Tensor) -> Tensor:
    """``(rows, inner, batch)`` times ``(inner, columns, batch)``."""
    return dot(first.unsqueeze(2), second, 1)


def gram(first: Tensor, second: Tensor) -> Tensor:
    """``(rows, inner, batch)`` times the transpose of ``(columns, inner, batch)``."""
    return dot(first.unsqueeze(1), second, 2)


def unit(vector: Tensor) -> Tensor:
    return vector * dot(vector, vector).rsqrt()


def eliminate(system: Tensor, unknowns: int, ridge: float = RIDGE) -> Tensor:
    """Gauss-Jordan elimination: ``[[A, B], [C, D]]`` gives ``[A⁻¹B; D − CA⁻¹B]``, for a positive definite ``A``.

    The ridge is added to ``system`` in place.
    """
    diagonal = system.diagonal()[:, :unknowns]
    diagonal.add_(diagonal.sum(1, keepdim=True), alpha=ridge)
    for index in range(unknowns):
        column, rest = system.split_with_sizes([1, system.shape[1] - 1], 1)
        row = rest[index] / column[index]
        system = torch.addcmul(rest, column, row, value=-1)
        system[index] = row
    return system


def inverse(matrix: Tensor, ridge: float = RIDGE) -> Tensor:
    """The inverse of positive definite ``(size, size, batch)`` matrices."""
    size = matrix.shape[0]
    return eliminate(torch.cat([matrix, identity(size, matrix).expand_as(matrix)], 1), size, ridge)


def is_positive_definite(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(matrix.permute(2, 0, 1)).info == 0


def longest_axis(matrix: Tensor) -> Tensor:
    """Nearly the leading unit eigenvector of a covariance: its longest column, after a step of power iteration."""
    index = matrix.diagonal().max(1).indices
    return unit(times(matrix, matrix.gather(1, index.expand(matrix.shape[0], 1, -1)).squeeze(1)))


def where_true(mask: Tensor) -> Tensor:
    """The indices of a one-dimensional mask. On CUDA this waits for the device, so loops call it once a turn."""
    return mask.nonzero().squeeze(1)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """``values[..., index]``, several times faster."""
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


def take(record: Record, index: Tensor | slice) -> Record:
    """The given members of a named tuple of batches."""
    if isinstance(index, slice):
        return type(record)(*(field[..., index] if isinstance(field, Tensor) else field for field in record))
    if index.shape[0] == 1 == record[0].shape[-1]:
        return record
    return type(record)(*(pick(field, index) if isinstance(field, Tensor) else field for field in record))


def put(record: Record, index: Tensor, members: Record) -> Record:
    """A named tuple of batches, with the given members replaced."""
    if index.shape[0] == 1 == record[0].shape[-1]:
        return members
    fields = zip(record, members, strict=True)
    return type(record)(*(whole.scatter(-1, index.expand(part.shape), part) for whole, part in fields))


def join(records: Sequence[Record]) -> Record:
    """Named tuples of batches, end to end."""
    if len(records) == 1:
        return records[0]
    fields: Any = (torch.cat(parts, -1) for parts in zip(*records, strict=True))
    return type(records[0])(*fields)


def lowest(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The least value in each of ``count`` groups, and the index of its first holder. An empty group gives infinity."""
    least = values.new_full((count,), torch.inf).scatter_reduce_(0, groups, values, "amin")
    last = values.shape[0] - 1
    holders = torch.arange(last + 1, device=values.device).masked_fill_(values > least[groups], last)
    return least, groups.new_full((count,), last).scatter_reduce_(0, groups, holders, "amin")
