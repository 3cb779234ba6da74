"""Seeded random draws that leave torch's global generator alone: in turn, or by index.

Drawn by index, sample ``k`` is the same in any batch, process or run.

The generator is SplitMix64 (Steele, Lea and Flood), whose ``n``-th word is a hash of ``key + n · γ``. It runs as
int64 tensor arithmetic, which wraps round alike on every device.
"""

import math
from functools import cache
from hashlib import blake2b

import torch
from torch import Tensor

GAMMA = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
FEISTEL_ROUNDS = 4  # enough for a pseudorandom permutation (Luby and Rackoff)


class Draws:
    """A private stream of random tensors."""

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.generator)

    def chance(self, probability: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def integers(self, count: int, *shape: int) -> Tensor:
        """Whole numbers from 0 to ``count - 1``."""
        return torch.randint(count, shape, device=self.device, generator=self.generator)

    def pick(self, weights: Tensor, count: int = 1) -> Tensor:
        """``count`` indices into the last axis of ``weights``, each drawn in proportion to them."""
        return torch.multinomial(weights.to(self.device), count, replacement=True, generator=self.generator)

    def curve(self, knots: int, length: int, *shape: int) -> Tensor:
        """``(*shape, length)``: straight lines between ``knots`` standard normal values."""
        values = self.normal(1, math.prod(shape), knots)
        return torch.nn.functional.interpolate(values, length, mode="linear", align_corners=True).view(*shape, length)


def stream_key(*labels: int | str) -> int:
    """A 63-bit key or seed for the stream that ``labels`` name, unrelated to that of any other labels."""
    return int.from_bytes(blake2b(repr(labels).encode(), digest_size=8).digest()) >> 1


def words(key: int, indices: Tensor, count: int) -> Tensor:
    """``count`` random int64 words for each of ``indices``: ``(indices, count)``."""
    steps = torch.arange(1, count + 1, device=indices.device) * GAMMA
    state = (indices * count * GAMMA + key)[:, None] + steps
    _fold(state, 30).mul_(MULTIPLIERS[0])
    _fold(state, 27).mul_(MULTIPLIERS[1])
    return _fold(state, 31)


def uniform(key: int, indices: Tensor, count: int) -> Tensor:
    """float64 values from 0 up to 1: ``(indices, count)``."""
    return (words(key, indices, count) & (2**53 - 1)).double() * 2.0**-53


def normal(key: int, indices: Tensor, count: int) -> Tensor:
    """float32 standard normal values, each one of 65,536 equally likely quantiles: ``(indices, count)``."""
    levels = words(key, indices, -(-count // 4)).view(torch.uint16).int()
    return _quantiles(indices.device).index_select(0, levels.flatten()).view_as(levels)[:, :count]


def permute(key: int, positions: Tensor, size: int) -> Tensor:
    """What stands at ``positions`` in a shuffle of ``range(size)``, without holding the shuffle in memory.

    A Feistel network permutes the next power of four; what lands past ``size`` goes through it again.
    """
    bits = -(-(size - 1).bit_length() // 2)
    mask = (1 << bits) - 1
    indices, pending = positions.clone(), torch.ones_like(positions, dtype=torch.bool)
    while pending.any():
        left, right = indices[pending] >> bits, indices[pending] & mask
        for turn in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (words(key, right * FEISTEL_ROUNDS + turn, 1)[:, 0] & mask)
        indices[pending] = left << bits | right
        pending = indices >= size
    return indices


def _fold(state: Tensor, shift: int) -> Tensor:
    """``state ^= state >> shift``, as if it were unsigned."""
    return state.bitwise_xor_((state >> shift).bitwise_and_((1 << 64 - shift) - 1))


@cache
def _quantiles(device: torch.device) -> Tensor:
    return torch.special.ndtri((torch.arange(2**16, dtype=torch.float64) + 0.5) / 2**16).float().to(device)
