from dataclasses import fields

import pytest
import torch

from tdoanet import locate

RATE, SPEED = 16_000, 343.0


@pytest.fixture
def scene(planted, record):
    sensors, sources = planted(4, 7)
    signals = record(sensors, sources, 2048, noise=0.5)
    return signals, sensors, locate(signals, RATE, sensors, speed=SPEED)


def test_moving_and_turning_the_array_moves_and_turns_the_answer(scene):
    signals, sensors, _ = scene
    fix = locate(signals, RATE, sensors, speed=SPEED, wind_std=0)  # wind is horizontal
    turn, shift = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q, torch.tensor([371_000.0, 5_934_000, 700])
    moved = locate(signals, RATE, sensors @ turn.T + shift, speed=SPEED, wind_std=0)
    torch.testing.assert_close(moved.position, fix.position @ turn.T + shift, rtol=0, atol=1e-4)
    torch.testing.assert_close(moved.covariance, turn @ fix.covariance @ turn.T, rtol=0.05, atol=1e-8)


@pytest.mark.parametrize("scale", [0.01, 1e4])
def test_scaling_lengths_and_speed_scales_the_answer(scene, scale):
    signals, sensors, fix = scene
    scaled = locate(signals, RATE, sensors * scale, speed=SPEED * scale)
    torch.testing.assert_close(scaled.position / scale, fix.position, rtol=0, atol=1e-4)


def test_the_order_of_sensors_and_their_gains_do_not_matter(scene):
    signals, sensors, fix = scene
    order, gains = torch.randperm(7), 10 ** torch.linspace(-8, 8, 7)[:, None]
    changed = locate(gains * signals[:, order], RATE, sensors[:, order], speed=SPEED)
    torch.testing.assert_close(changed.position, fix.position, rtol=0, atol=1e-4)
    torch.testing.assert_close(changed.residuals, fix.residuals[:, order], rtol=0, atol=1e-6)


def test_shifting_the_common_clock_does_not_matter(scene):
    signals, sensors, fix = scene
    later = locate(signals[..., 300:], RATE, sensors, speed=SPEED)
    torch.testing.assert_close(later.position, fix.position, rtol=0, atol=3e-3)


def test_a_batch_equals_its_members_and_leaves_its_input_alone(planted, record):
    sensors, sources = planted(4, 6)
    sizes = torch.tensor([1, 0.3, 3, 1])[:, None]
    sensors = sensors * sizes[..., None]
    signals = record(sensors, sources * sizes, 2048)
    signals[3] = torch.randn(6, 2048)
    before = signals.clone()
    fix = locate(signals.view(2, 2, 6, -1), RATE, sensors.view(2, 2, 6, 3), speed=SPEED, method="phat")
    assert torch.equal(signals, before)
    assert not fix.position.requires_grad
    for row in range(4):
        alone = locate(signals[row].numpy(), RATE, sensors[row].tolist(), speed=SPEED, method="phat")
        for field in fields(fix):
            together = getattr(fix, field.name).flatten(0, 1)[row]
            torch.testing.assert_close(getattr(alone, field.name), together, rtol=0.01, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("seed", range(24))
def test_no_finite_input_is_ok_with_a_nan_position(seed):
    torch.manual_seed(seed)
    count, samples = 2 + seed % 5, (8, 70, 1500)[seed % 3]
    sensors = torch.randn(6, count, 2 + seed % 2) * 10 ** torch.linspace(-3, 4, 6)[:, None, None]
    sensors[0], sensors[1, :, 1:] = 0, 0
    signals = [
        torch.randn(6, 1, samples).expand(-1, count, -1),
        1e30 * torch.randn(6, count, samples),
        (torch.rand(6, count, samples) < 0.01).to(torch.int16),
        torch.ones(6, count, samples),
    ][seed % 4]
    fix = locate(signals, RATE, sensors, speed=SPEED, sources=(None, None, 2)[seed // 8])
    assert fix.position[fix.ok].isfinite().all()
    assert fix.covariance[fix.ok].isfinite().all()
