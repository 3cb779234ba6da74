"""Runs a traced network with each complex tensor as two real ones.

ONNX has no complex arithmetic, and torch's exporter translates so little of it that even GCC-PHAT fails.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map

# Operations that do to the real and to the imaginary part alike what they do to the whole.
LINEAR = {
    *("view", "_unsafe_view", "expand", "permute", "squeeze", "unsqueeze", "unfold", "repeat", "alias", "clone"),
    *("select", "slice", "split_with_sizes", "index", "index_select", "gather", "cat", "flip", "constant_pad_nd"),
    *("copy", "select_scatter", "slice_scatter", "index_put", "where", "neg", "sum", "mean", "cumsum"),
}
FILLED = {"scalar_tensor", "full", "full_like"}  # from their last argument
BILINEAR = {"mul", "mm", "bmm"}


@dataclass(frozen=True)
class Parts:
    real: Any
    imag: Any


class RealGraph(torch.nn.Module):
    """Stands in for an exported program of real inputs and outputs. Its FFTs exist only for ONNX, so it cannot run."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.traced = program.run_decompositions().module(check_guards=False)
        self.training = False  # the trace has fixed the mode, and refuses eval()

    def forward(self, *inputs: Tensor) -> Any:
        return _Interpreter(self.traced).run(*inputs)


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = target.__name__.split(".")[0]
        if name == "getitem" or not (name in MAKERS or any(map(_is_complex, tree_leaves((args, kwargs))))):
            return target(*args, **kwargs)
        if name.startswith("_assert"):
            return None
        if name in LINEAR:
            real, imag = (target(*tree_map(_part_of(part), args), **kwargs) for part in ("real", "imag"))
            return list(map(Parts, real, imag)) if isinstance(real, list | tuple) else Parts(real, imag)
        if name in FILLED:
            shape, fill = tree_map(_part_of("real"), args[:-1]), _parts(args[-1])
            kwargs = {**kwargs, "dtype": kwargs["dtype"].to_real()} if kwargs.get("dtype") else kwargs
            return Parts(target(*shape, fill.real, **kwargs), target(*shape, fill.imag, **kwargs))
        if name in BILINEAR:
            return _product(args[0], args[1], getattr(torch, name))
        if name not in RULES:
            raise ValueError(f"Export has no real form of the complex operation {name}. Write it with real and imag")
        return RULES[name](*args, **kwargs)


def _is_complex(value: Any) -> bool:
    dtype = getattr(value, "dtype", value)
    return isinstance(value, Parts | complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


def _parts(value: Any) -> Parts:
    if isinstance(value, Tensor):
        value = torch.view_as_real(value).unbind(-1) if value.is_complex() else (value, torch.zeros_like(value))
        return Parts(*value)
    return value if isinstance(value, Parts) else Parts(value.real, value.imag)


def _part_of(part: str) -> Callable[[Any], Any]:
    """Takes that part of values, and leaves indices, masks and sizes alone."""

    def take(value: Any) -> Any:
        is_value = _is_complex(value) or (isinstance(value, Tensor) and value.is_floating_point())
        return getattr(_parts(value), part) if is_value else value

    return take


def _product(first: Any, second: Any, times: Callable[[Any, Any], Any] = torch.mul) -> Parts:
    if not _is_complex(second):
        return Parts(times(_parts(first).real, second), times(_parts(first).imag, second))
    x, y = _parts(first), _parts(second)
    return Parts(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


def _sum(first: Any, second: Any, alpha: Any = 1) -> Parts:
    x, y = _parts(first), _parts(second)
    return Parts(*torch.broadcast_tensors(x.real + alpha * y.real, x.imag + alpha * y.imag))


def _reciprocal(value: Any) -> Any:
    if not _is_complex(value):
        return 1 / value
    z = _parts(value)
    power = z.real**2 + z.imag**2
    return Parts(z.real / power, -z.imag / power)


def _magnitude(z: Parts) -> Tensor:
    return (z.real**2 + z.imag**2).sqrt()


def _polar(magnitude: Tensor, angle: Tensor) -> Parts:
    return Parts(magnitude * angle.cos(), magnitude * angle.sin())


def _converted(value: Any, dtype: torch.dtype | None = None, **_: Any) -> Parts:
    z = _parts(value)
    return z if dtype is None else Parts(z.real.to(dtype.to_real()), z.imag.to(dtype.to_real()))


def _fft(value: Any, axes: list[int], normalization: int, forward: bool = True) -> Parts:
    """``normalization`` is ATen's: the power of the length's root that divides the result."""
    z = _parts(value)
    for axis in axes:
        length = z.real.shape[axis]
        # onnxruntime's transform of a length that is no power of two is too coarse in single precision.
        pairs = torch.stack([z.real, z.imag if forward else -z.imag], -1).movedim(axis % z.real.ndim, -2).double()
        rows = pairs.reshape(-1, length, 2)
        rows = torch.onnx.ops.symbolic("DFT", (rows,), dtype=rows.dtype, shape=rows.shape, version=20)
        pairs = (rows.reshape(pairs.shape) * length ** (-normalization / 2)).to(z.real.dtype)
        real, imag = pairs.movedim(-2, axis % z.real.ndim).unbind(-1)
        z = Parts(real, imag if forward else -imag)
    return z


def _real_fft(signals: Tensor, axes: list[int], normalization: int, onesided: bool) -> Parts:
    z, length = _fft(signals, axes, normalization), signals.shape[axes[-1]]
    return Parts(*(part.narrow(axes[-1], 0, length // 2 + 1 if onesided else length) for part in (z.real, z.imag)))


def _real_inverse_fft(value: Any, axes: list[int], normalization: int, length: int) -> Tensor:
    z, axis = _fft(value, axes[:-1], normalization, forward=False), axes[-1]
    real, imag = (part.narrow(axis, 1, (length - 1) // 2).flip(axis) for part in (z.real, z.imag))
    whole = Parts(torch.cat([z.real, real], axis), torch.cat([z.imag, -imag], axis))
    return _fft(whole, [axis], normalization, forward=False).real


# Operations that ONNX lacks although their inputs are real.
MAKERS: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: Parts(*torch.broadcast_tensors(real, imag)),
    "view_as_complex": lambda pairs: Parts(*pairs.unbind(-1)),
    "polar": _polar,
    "_neg_view": torch.neg,  # the imaginary part of a conjugate
    "_fft_r2c": _real_fft,
}
RULES: dict[str, Callable[..., Any]] = {
    **MAKERS,
    "_fft_c2c": _fft,
    "_fft_c2r": _real_inverse_fft,
    "view_as_real": lambda z: torch.stack([_parts(z).real, _parts(z).imag], -1),
    "_to_copy": _converted,
    "add": _sum,
    "sub": lambda first, second, alpha=1: _sum(first, second, -alpha),
    "div": lambda first, second: _product(first, _reciprocal(second)),
    "reciprocal": _reciprocal,
    "abs": _magnitude,
    "sgn": lambda z: _product(z, 1 / _magnitude(z).clamp(min=torch.finfo(z.real.dtype).tiny)),
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "pow": lambda z, power: _polar(_magnitude(_parts(z)) ** power, torch.atan2(_parts(z).imag, _parts(z).real) * power),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), lambda z: Parts(_parts(z).real, -_parts(z).imag)),
}
