"""Travel times on the curved Earth, against PROJ's geodesics and its Earth-centred frame."""

import numpy as np
import pyproj
import pytest
import torch

from tdoanet import Deployment, EventTable, solve, track
from tdoanet.geometry import SPEED_OF_LIGHT
from tdoanet.solvers import pool_noise

ORIGIN, LIGHT = (47.0, 8.0), {"speed": SPEED_OF_LIGHT, "earth": (47.0, 0)}
LOCAL = pyproj.Transformer.from_pipeline(
    f"+proj=pipeline +step +proj=cart +ellps=WGS84 +step +proj=topocentric +lat_0={ORIGIN[0]} +lon_0={ORIGIN[1]}"
    " +ellps=WGS84"
)
STATIONS = ORIGIN + np.array([[0, 0], [3.1, 1], [-2.7, 2], [1, -4.4], [-1.5, -3.6], [2, 4.2], [-3.3, -0.4]])


def local(places, height=0.0):
    return torch.tensor(np.column_stack(LOCAL.transform(places[:, 1], places[:, 0], np.full(len(places), height))))


def over_the_ground(places):
    ends = np.broadcast_arrays(*places.T[::-1, :, None], *STATIONS.T[::-1])
    return torch.tensor(pyproj.Geod(ellps="WGS84").inv(*ends)[2] / SPEED_OF_LIGHT)


@pytest.fixture
def sources():
    return ORIGIN + np.random.default_rng(0).uniform(-2.5, 2.5, (60, 2))


def test_paths_between_sensors_without_heights_are_geodesics(sources):
    times = Deployment.of(local(STATIONS)[:, :2], **LIGHT).travel_times(local(sources)[:, :2])
    assert (times / over_the_ground(sources) - 1).abs().max() < 5e-6


def test_a_known_height_follows_the_curve(sources):
    high = local(sources, 9000.0)
    arrivals = torch.cdist(high, local(STATIONS)) / SPEED_OF_LIGHT
    fix = solve(local(STATIONS), arrivals=arrivals, std=1e-9, height=9000, **LIGHT)
    assert fix.ok.all()
    assert (fix.position - high).norm(dim=1).max() < 0.2


@pytest.mark.parametrize(
    ("dims", "known"), [(2, LIGHT), (3, LIGHT | {"height": 9000}), (3, {"speed": 343, "wind": (6, -3)})]
)
def test_the_gradient_is_that_of_the_travel_times(sources, dims, known):
    deployment, points = Deployment.of(local(STATIONS)[:, :dims], **known), local(sources, 9000.0)[:, :dims]
    steps = torch.eye(dims, dtype=torch.float64)[:, None]
    slopes = (deployment.travel_times(points + steps) - deployment.travel_times(points - steps)).permute(1, 2, 0) / 2
    assert ((deployment.travel(points)[1] - slopes) * deployment.speed).abs().max() < 1e-6


def test_pooling_does_not_take_the_curve_for_a_speed_or_for_offsets(sources):
    arrivals = over_the_ground(sources) + torch.tensor(np.random.default_rng(1).normal(0, 3e-9, (60, 7)))
    given = {"arrivals": arrivals, **LIGHT}
    pooled = pool_noise(local(STATIONS)[:, :2], **given)
    fix = solve(local(STATIONS)[:, :2], **given, **pooled.arguments())
    assert pooled.speed_factor == pytest.approx(1, abs=3e-6)
    assert (fix.position - local(sources)[:, :2]).norm(dim=1).max() < 4


def test_a_track_takes_the_curve_off_once():
    times = torch.arange(40.0, dtype=torch.float64)
    path = ORIGIN + np.array([1.5, -2.0]) + np.outer(times, [1e-3, 2e-3])
    table = EventTable.of(local(STATIONS)[:, :2], arrivals=over_the_ground(path), times=times, std=3e-9, **LIGHT)
    tracks = track(table)
    assert tracks.ok.all()
    assert (tracks.position - local(path)[:, :2]).norm(dim=1).max() < 2
