"""Checks and conditioning of what users pass to ``estimate_delays``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_tensor, positive

MIN_SAMPLES = 8
MAX_SENSORS = 1024
MISTUNING = 10_000.0  # Hz by which a radio receiver may be off,
CRYSTAL_ERROR = 50e-6  # or this share of its centre frequency, if that is more
MAX_LAG = 2**24  # samples: six minutes at 48 kHz, whose response takes about 2 GB to search


def as_signals(signals: Array) -> Tensor:
    """Return ``signals`` as a ``(..., sensors, samples)`` tensor, without a copy."""
    tensor = as_tensor(signals, "signals")
    shape = tuple(tensor.shape)
    if len(shape) < 2 or shape[-2] < 2:
        raise ValueError(
            f"signals must have the shape (..., sensors, samples) with at least 2 sensors, got {shape}. "
            "Stack the channels."
        )
    sensors, samples = shape[-2:]
    if sensors > samples > 0 or sensors > MAX_SENSORS:
        raise ValueError(
            f"signals of shape {shape} would be {sensors:,} sensors of {samples:,} samples each; at most "
            f"{MAX_SENSORS:,} sensors are taken. The shape is (..., sensors, samples): "
            "transpose what an audio reader returns."
        )
    if samples < MIN_SAMPLES:
        raise ValueError(
            f"signals must hold at least {MIN_SAMPLES} samples, got the shape {shape}. Use a longer window."
        )
    return tensor


def lag_limits(max_delay: Array | None, sample_rate: float, signals: Tensor, pairs: int) -> tuple[Tensor, int]:
    """Each pair's largest lag in samples, ``(batch, pairs)``, and a whole number that none exceeds."""
    shape, longest = (*signals.shape[:-2], pairs), signals.shape[-1] - 1
    if max_delay is None or isinstance(max_delay, int | float):
        seconds, least = None, math.inf if max_delay is None else max_delay
        most = least
    else:
        seconds = as_tensor(max_delay, "max_delay").detach().double()
        least, most = (extreme.item() for extreme in seconds.aminmax()) if seconds.numel() else (0, 0)
    if not least >= 0:
        raise ValueError(f"max_delay must be zero or more seconds, got {least}. Use None to search every lag.")
    max_lag = math.ceil(min(most * sample_rate, longest))
    if max_lag > MAX_LAG:
        raise ValueError(
            f"A search over ±{max_lag:,} lags is past the limit of ±{MAX_LAG:,}. "
            "Give max_delay: the sensors' spacing over the speed."
        )
    if seconds is None:
        limit, rows = min(most * sample_rate, longest), math.prod(shape[:-1])
        return torch.full((), limit, dtype=torch.float64, device=signals.device).expand(rows, pairs), max_lag
    try:
        limits = (seconds * sample_rate).clamp(max=longest).to(signals.device).expand(shape)
    except RuntimeError:
        raise ValueError(
            f"max_delay must be a number or broadcast to (..., pairs) = {shape}, got the shape {tuple(seconds.shape)}."
        ) from None
    return limits.reshape(-1, pairs), max_lag


def relative_band(band: Sequence[float] | None, sample_rate: float, iq: bool) -> tuple[float, float] | None:
    """``band`` in cycles a sample, cut at Nyquist."""
    if band is None:
        return None
    try:
        low, high = (float(edge) for edge in band)
    except (TypeError, ValueError):
        raise ValueError(f"band must be (low, high) in hertz, got {band!r}.") from None
    nyquist = sample_rate / 2
    if not low < high or (low < 0 and not iq):
        raise ValueError(
            f"band must be (low, high) in hertz with low < high, negative only for IQ, got ({low:g}, {high:g})."
        )
    if low >= nyquist or high <= -nyquist:
        raise ValueError(
            f"band ({low:g}, {high:g}) lies beyond the Nyquist frequency of {nyquist:g} Hz. Check it and sample_rate."
        )
    return max(low / sample_rate, -0.5), min(high / sample_rate, 0.5)


def largest_offset(sample_rate: float, centre_frequency: float | None, max_offset: float | None) -> float:
    """The most by which one receiver may be mistuned, in cycles a sample."""
    if max_offset is not None:
        return 0.0 if max_offset == 0 else positive(max_offset, "max_offset", "hertz") / sample_rate
    centre = positive(centre_frequency, "centre_frequency", "hertz") if centre_frequency else 0.0
    return max(MISTUNING, CRYSTAL_ERROR * centre) / sample_rate


def condition(signals: Tensor) -> tuple[Tensor, Tensor | None]:
    """Remove each channel's offset and level. Also return which are alive, finite and not constant, unless all are.

    The result is in single precision, unless gradients of double precision are wanted. A dead channel becomes a lone
    impulse, so that nothing later divides by zero.
    """
    if signals.element_size() < 4 or not (signals.is_floating_point() or signals.is_complex()):
        signals = signals.float() if signals.element_size() < 4 else signals.double()
    mean = signals.mean(-1, keepdim=True)
    conditioned = signals - mean
    parts = torch.view_as_real(conditioned.detach()).flatten(-2) if signals.is_complex() else signals.detach()
    span = parts.amax(-1, keepdim=True) - parts.amin(-1, keepdim=True)
    if signals.is_complex():  # a constant leaves the rounding of its mean, which differs between I and Q
        span = span * (span > 16 * torch.finfo(span.dtype).eps * mean.detach().abs())
    scale = span.reciprocal_().nan_to_num_(0, 0)
    conditioned = conditioned.mul_(scale)
    if not signals.requires_grad:
        conditioned = conditioned.to(torch.complex64 if signals.is_complex() else torch.float32)
    if signals.is_cpu and scale.all():  # asking would make a GPU wait
        return conditioned, None
    alive, conditioned = scale.squeeze(-1).bool(), conditioned.nan_to_num_(0, 0, 0)
    conditioned[..., signals.shape[-1] // 2].add_(~alive)
    return conditioned, alive
