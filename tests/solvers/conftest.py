from typing import NamedTuple

import pytest
import torch

from tdoanet.geometry import all_pairs


class Scene(NamedTuple):
    sensors: torch.Tensor
    sources: torch.Tensor
    arrivals: torch.Tensor

    def delays(self, pairs=None):
        pairs = all_pairs(self.sensors.shape[-2]) if pairs is None else torch.as_tensor(pairs)
        return self.arrivals[..., pairs[:, 0]] - self.arrivals[..., pairs[:, 1]]

    def errors(self, fix):
        return (fix.position.cpu() - self.sources).norm(dim=-1)

    def misses(self, fix, rows=slice(None)):
        """The errors as vectors, and their covariances."""
        return (fix.position - self.sources)[rows], fix.covariance[rows]

    def covered(self, fix):
        """Whether each horizontal 95% ellipse holds the truth."""
        error = (fix.position - self.sources)[..., :2]
        return (error * torch.linalg.solve_ex(fix.covariance[..., :2, :2], error).result).sum(-1) < 5.991


@pytest.fixture
def heard():
    """Plant sources, with noise in metres. Seeds torch for the rest of the test."""
    torch.manual_seed(0)

    def plant(sensors, sources, noise=0.0, speed=343.0):
        sensors, sources = (torch.as_tensor(points, dtype=torch.float64) for points in (sensors, sources))
        ranges = (sensors - sources.unsqueeze(-2)).norm(dim=-1)
        return Scene(sensors, sources, (ranges + noise * torch.randn_like(ranges)) / speed)

    return plant


@pytest.fixture
def random_scene(heard):
    """Events that each have their own sensors in a box round the origin, and a source in another."""

    def plant(events, sensors=8, noise=0.0, array=(100, 100, 100), region=100):
        array, region = torch.tensor(array), torch.tensor(region)
        places = (torch.rand(events, sensors, len(array), dtype=torch.float64) - 0.5) * array
        return heard(places, (torch.rand(events, len(array), dtype=torch.float64) - 0.5) * region, noise)

    return plant
