import math
import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from tdoanet import Deployment, Status, solve
from tdoanet.model import Clocks

FIELD = [[0, 0, 1], [200, 10, 3], [190, 210, 0], [-10, 190, 2], [90, -60, 1], [100, 110, 4]]


def test_travel_times_in_a_wind_match_those_of_a_wavefront_that_drifts_with_it():
    wind, source = np.array([6.0, -8, 0]), np.array([30.0, 140, 9])
    times = Deployment.of(FIELD, speed=340, wind=wind[:2]).travel_times(torch.from_numpy(source))
    exact = [brentq(lambda t, s=s: np.linalg.norm(s - source - wind * t) - 340 * t, 0, 9) for s in np.array(FIELD)]
    np.testing.assert_allclose(times, exact, rtol=1e-3)
    assert np.abs(np.linalg.norm(FIELD - source, axis=1) / 340 / exact - 1).max() > 0.02


def test_a_deployment_is_frozen_pickles_and_stands_in_for_its_arguments():
    known = {"speed": 343, "wind": [2, 1], "position_std": [0.1] * 6, "offsets": torch.arange(6) * 0.01, "height": 2}
    deployment, source = Deployment.of(FIELD, **known), torch.tensor([50.0, 60, 2])
    with pytest.raises(FrozenInstanceError):
        deployment.speed = 1
    arrivals = 7 + deployment.travel_times(source) + known["offsets"]
    fix = pickle.loads(pickle.dumps(solve(pickle.loads(pickle.dumps(deployment)), arrivals=arrivals, std=1e-4)))
    torch.testing.assert_close(vars(fix), vars(solve(FIELD, arrivals=arrivals, std=1e-4, **known)), equal_nan=True)
    torch.testing.assert_close(fix.position, source.double())
    assert float(fix.time) == pytest.approx(7, abs=1e-7)


def test_drifting_clocks_are_taken_off_and_an_untied_one_is_left_out():
    clocks = Clocks.of(sensor=[1, 1, 2], time=[0, 1000, 0], offset=[2, 2.05, 0], std=[0, 0, math.inf], count=6)
    deployment, source = Deployment.of(FIELD, speed=343, clocks=clocks, height=2), torch.tensor([50.0, 60, 2])
    arrivals = torch.tensor([[100.0], [900]]) + deployment.travel_times(source)
    arrivals[:, 1] += 2 + 5e-5 * arrivals[:, 1]
    arrivals[:, 2] += 0.003
    fix = solve(deployment, arrivals=arrivals, std=1e-5)
    torch.testing.assert_close(fix.position, source.double().expand(2, -1), atol=1e-4, rtol=0)
    assert fix.spare.tolist() == [2, 2]
    with pytest.raises(ValueError, match="need a time"):
        solve(deployment, delays=torch.zeros(15))


def test_the_ground_rules_out_the_mirror_image_of_a_source_in_the_air_but_not_under_water():
    flat = torch.tensor(FIELD) * torch.tensor([1.0, 1, 0])
    lengths = (flat - torch.tensor([50.0, 60, 150])).double().norm(dim=1)
    for speed, on_ground, status in ((343, True, Status.OK), (343, False, Status.AMBIGUOUS), (1500, True, 1)):
        assert solve(flat, speed=speed, arrivals=lengths / speed, std=1e-6, on_ground=on_ground).status == status


def test_no_source_within_the_bounds_gives_a_longer_delay_than_the_largest():
    torch.manual_seed(0)
    deployment, pairs = (
        Deployment.of(FIELD, speed=343, bounds=([40, 50, 0], [60, 80, 9])),
        torch.triu_indices(6, 6, 1).T,
    )
    times = deployment.travel_times(deployment.low + (deployment.high - deployment.low) * torch.rand(999, 3))
    longest = (times[:, pairs[:, 0]] - times[:, pairs[:, 1]]).abs().amax(0)
    assert (longest <= deployment.max_delays(pairs)).all()
    assert deployment.max_delays(pairs).sum() < 0.7 * Deployment.of(FIELD, speed=343).max_delays(pairs).sum()


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"wind": [1, 2, 3]}, "wind must have 2 coordinates"),
        ({"wind": [200, 0]}, "wind must be .* far below the speed"),
        ({"speed_std": -1}, "speed_std must be zero or a positive"),
        ({"offsets": [0, 1]}, r"offsets must be one number or have shape \(\.\.\., 6\)"),
        ({"clocks": Clocks.of(sensor=0, offset=1)}, "one clock for each of 6"),
    ],
)
def test_a_mistake_is_named(known, message):
    with pytest.raises(ValueError, match=message):
        Deployment.of(FIELD, speed=343, **known)
