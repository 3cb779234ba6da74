"""Faults of real deployments, which must not pass for a right answer."""

import math

import pytest
import torch

from tdoanet import Reason, Status, locate

RATE, SPEED = 16_000, 343.0


def outside(fix, sources):
    """Each error as a multiple of the horizontal 95% ellipse."""
    errors = (fix.position - sources)[..., :2]
    return ((errors * torch.linalg.solve_ex(fix.covariance[..., :2, :2], errors).result).sum(-1) / 5.991).sqrt()


def ring(count, radius):
    angles = torch.arange(count, dtype=torch.float64) * (2 * math.pi / count)
    return radius * torch.stack([angles.cos(), angles.sin()], -1)


def claps(*shape, samples=4 * 4096):
    age = (torch.arange(samples) - 300 - 500 * torch.rand(*shape, 1)) / RATE
    return 10 * torch.randn(*shape, samples) * (age > 0) * (-age.abs() / 0.01).exp()


def test_faults_planted_at_random_seldom_give_a_wrong_ok(planted, record, assert_honest):
    count = 96
    sensors, sources = planted(count, 6, dims=2, size=30.0)
    fault, size = torch.arange(count) % 6, 10 ** (2 * torch.rand(count, 1) - 1)  # metres, from 0.1 to 10
    is_ = [(fault == kind)[:, None] for kind in range(6)]
    late = is_[0] * size * torch.randn(count, 6) + is_[1] * size * (torch.arange(6) == 0)  # all clocks, or one
    late += is_[2] * (sensors @ (2 * torch.randn(count, 2, 1)).double())[..., 0] / SPEED  # wind
    signals = record(sensors, sources, late=(late - late.amin(-1, True)) / SPEED)
    signals += is_[3][..., None] * size[..., None] / 3 * torch.randn(count, 1, 4096)  # noise by wire
    signals[fault == 4, 1] = signals[fault == 4, 0]  # a duplicated track
    surveyed = sensors + is_[5][..., None] * size[..., None] / 3 * torch.randn_like(sensors)
    fix = locate(signals, RATE, surveyed, speed=SPEED, method="phat")
    assert fix.ok.sum() > 0.6 * count
    assert_honest((fix.position - sources)[fix.ok], fix.covariance[fix.ok], widest=15)  # most scenes are exact
    assert (outside(fix, sources)[fix.ok] > 3).sum() <= 2


def test_noise_that_reaches_every_channel_by_wire_is_no_source_and_hides_none(record):
    torch.manual_seed(0)
    sensors, sources = ring(5, 20), torch.tensor([[9.0, -7], [0.3, 0.2]])
    wire = torch.randn(2, 1, 4096)
    assert not locate(wire + 0.1 * torch.randn(2, 5, 4096), RATE, sensors, speed=SPEED).ok.any()
    fix = locate(record(sensors, sources) + 0.3 * wire, RATE, sensors, speed=SPEED)
    assert fix.ok.all()
    assert (fix.position - sources).norm(dim=-1).max() < 0.02


def test_three_sensors_give_ok_for_one_clap_and_not_for_three(record):
    torch.manual_seed(0)
    sensors, sources = ring(3, 25), 8 * torch.rand(12, 2) + 1
    assert locate(record(sensors, sources, sound=claps(12, 1)), RATE, sensors, speed=SPEED).ok.all()
    fix = locate(record(sensors, sources, sound=claps(12, 3)), RATE, sensors, speed=SPEED)
    assert not fix.ok.any()
    assert (fix.reason == Reason.UNCHECKED).any()


def test_a_small_frame_that_was_surveyed_by_hand_gives_fixes_that_hold(planted, record, assert_honest):
    sensors, sources = planted(30, 7, size=2.0)
    fix = locate(record(sensors, sources, 1024), RATE, sensors + 0.05 * torch.randn_like(sensors), speed=SPEED)
    assert fix.ok.sum() >= 21
    assert_honest((fix.position - sources)[fix.ok], fix.covariance[fix.ok], widest=1.6)


def test_a_source_above_sensors_that_have_no_heights_is_placed_under_it(planted, record):
    sensors, sources = planted(8, 7, size=50.0)
    sensors[..., 2], sources[:, 2] = 0, 6
    fix = locate(record(sensors, sources), RATE, sensors[..., :2], speed=SPEED, method="phat")
    assert fix.ok.sum() >= 7
    assert (fix.position - sources[:, :2]).norm(dim=-1).max() < 0.02


def test_each_sensor_has_its_own_offset_and_error(planted, record):
    sensors, sources = planted(3, 7)
    offsets, errors = 0.03 * torch.rand(7, dtype=torch.float64), torch.tensor([0, 0, 0, 0, 0, 2e-3, math.inf])
    signals = record(sensors, sources, late=offsets + torch.tensor([0, 0, 0, 0, 0, 2e-3, 0.02]))
    fix = locate(signals, RATE, sensors, speed=SPEED, offsets=offsets, clock_std=errors, method="phat")
    assert (fix.position - sources).norm(dim=-1).max() < 0.005
    assert fix.inliers.tolist() == [[True] * 6 + [False]] * 3


def test_a_stated_wind_is_taken_off(planted, record):
    sensors, sources = planted(3, 6, dims=2, size=40.0)
    wind = torch.tensor([9.0, -6], dtype=torch.float64)
    signals = record(sensors, sources, late=0.01 - sensors @ wind / SPEED**2)
    blown, fix = (locate(signals, RATE, sensors, speed=SPEED, method="phat", wind=each) for each in (None, wind))
    assert (blown.position - sources).norm(dim=-1).min() > 0.2
    assert (fix.position - sources).norm(dim=-1).max() < 0.005


@pytest.mark.parametrize("dims", [2, 3])
def test_time_is_when_the_source_emitted(planted, record, dims):
    sensors, sources = planted(2, 6, dims, size=20.0)
    click = torch.zeros(4 * 4096).index_fill_(0, torch.tensor([2000]), 50)
    fix = locate(record(sensors, sources, sound=click), RATE, sensors, speed=SPEED, method="phat")
    nearest = (sensors - sources[:, None]).norm(dim=-1).amin(-1) / SPEED
    assert (fix.status == Status.OK).all()
    torch.testing.assert_close(fix.time, 2000 / RATE - nearest, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("count", "source", "noise"), [(4, [2, 1.0], 0), (5, [1, 1.5], 0), (5, [2, 1.5], 0.3)])
def test_a_source_equally_far_from_some_sensors_is_no_wire(record, count, source, noise):
    torch.manual_seed(0)
    sensors, source = torch.tensor([[0.0, 0], [4, 0], [4, 3], [0, 3], [2, -2]]).double()[:count], torch.tensor(source)
    fix = locate(record(sensors, source, noise=noise), RATE, sensors, speed=SPEED)
    assert fix.ok
    assert (fix.position - source).norm() < 0.01
