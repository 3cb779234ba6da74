"""Sensors that move: towed pairs, a ship's round trips, and events among them."""

import numpy as np
import pytest
import torch

from tdoanet import Paths, Status, Weather, calibrate, solve, solve_series, track

BELOW = [-1e4] * 3, [1e4, 1e4, 0]


def survey(seconds):
    """A ship at about 3 m/s on a rosette, whose lines pass over the middle both ways."""
    reach, angle = 1200 * np.sin(seconds / 400), seconds / 2900
    return np.stack([reach * np.cos(angle), reach * np.sin(angle), 0 * seconds], -1)


@pytest.mark.parametrize("turnaround", [0.0, 1.0])
def test_round_trips_give_the_place_despite_the_speed_wild_pings_and_a_slow_reply(turnaround, assert_honest):
    random, sent, log = np.random.default_rng(0), np.arange(0.0, 9000, 15), np.arange(-5.0, 9020)
    places = random.uniform([-300, -300, -1800], [300, 300, -900], (30, 1, 3))
    out = np.linalg.norm(survey(sent) - places, axis=2) / 1483
    trips = out + np.linalg.norm(survey(sent + 2 * out + turnaround) - places, axis=2) / 1483
    trips += random.normal(0, 3e-4, trips.shape) + (random.random(trips.shape) < 0.1) * random.uniform(
        0, 2, trips.shape
    )
    fix = solve_series(
        survey(log[:1]),
        paths=Paths.of(sensor=0, time=log, position=survey(log), count=1),
        times=np.tile(sent, 30),
        round_trips=trips.ravel(),
        events=np.arange(30).repeat(len(sent)),
        speed=1500,
        bounds=BELOW,
    )
    errors = fix.position - torch.from_numpy(places[:, 0])
    assert fix.ok.all()
    assert errors.norm(dim=1).median() < 0.15
    assert_honest(errors, fix.covariance, least=0.85, widest=2.5)


@pytest.mark.parametrize(("bend", "status"), [(0.0, Status.AMBIGUOUS), (2e-4, Status.OK)])
def test_a_towed_pair_has_two_sides_until_the_ship_turns(bend, status):
    seconds, whale = np.arange(0.0, 1200), np.array([2000.0, 900])
    ends = [np.stack([along, bend * along**2], 1) for along in (4 * seconds, 4 * seconds - 30)]
    delays = np.subtract(*(np.linalg.norm(end - whale, axis=1) for end in ends)) / 1500
    delays += np.random.default_rng(0).normal(0, 1e-4, len(delays))
    paths = Paths.of(sensor=np.repeat([0, 1], 1200), time=np.tile(seconds, 2), position=np.concatenate(ends), count=2)
    fix = solve_series(np.zeros((2, 2)), paths=paths, times=seconds, delays=delays, pairs=[[0, 1]], speed=1500)
    assert fix.status == status
    found = torch.stack([fix.position, fix.alternative])[: 1 + (bend == 0)]
    assert (found.abs() - torch.from_numpy(whale)).norm(dim=1).max() < 15
    assert bend or found[:, 1].sum().abs() < 1


def drifting(count=120, speed=1500.0):
    """Six buoys that drift apart, the path of a source among them, and its arrivals."""
    random, sent = np.random.default_rng(1), 10.0 * np.arange(count)
    start, velocity = random.uniform(0, 600, (6, 2)), random.normal(0, 0.1, (6, 2))
    sources = 300 + 200 * np.stack([np.cos(sent / 70), np.sin(sent / 110)], 1)
    arrivals = np.tile(sent[:, None], 6)
    for _ in range(3):
        then = start + velocity * arrivals[..., None]
        arrivals = sent[:, None] + np.linalg.norm(then - sources[:, None], axis=2) / np.reshape(speed, (-1, 1))
    ends = np.concatenate([start - 10 * velocity, start + 1300 * velocity])
    paths = Paths.of(sensor=np.tile(range(6), 2), time=np.repeat([-10, 1300], 6), position=ends, count=6)
    return start, paths, torch.from_numpy(sources), arrivals + random.normal(0, 2e-5, arrivals.shape)


def test_solve_track_and_calibrate_follow_the_sensors_and_the_weather():
    start, paths, sources, arrivals = drifting(speed=np.linspace(1480, 1520, 120))
    known = {"paths": paths, "weather": Weather.of(time=[0, 1190, 1300], speed=[1480, 1520, 1520])}
    assert (solve(start, arrivals=arrivals, **known).position - sources).norm(dim=1).median() < 0.1
    assert (track(start, arrivals=arrivals, **known).position - sources).norm(dim=1).median() < 0.1
    late = np.array([0, 0.2, -0.1, 0.05, 0.3, -0.25])
    found = calibrate(start, arrivals=arrivals + late, reference=0, **known)
    assert found.clocks.offset(range(6), 600) == pytest.approx(late, abs=2e-4)
    assert (solve(found.deployment, arrivals=arrivals + late).position - sources).norm(dim=1).median() < 0.3


def test_an_event_outside_the_log_keeps_its_row_unanswered():
    start, paths, _, arrivals = drifting()
    fix = solve(start, arrivals=arrivals, paths=paths, weather=Weather.of(time=[0, 595], speed=1500))
    assert fix.ok.tolist() == [True] * 60 + [False] * 60
    assert (fix.status[60:] == Status.UNDERDETERMINED).all()
