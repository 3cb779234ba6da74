"""Seeded random draws that leave torch's global generator alone."""

import math

import torch
from torch import Tensor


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
