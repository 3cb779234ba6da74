from dataclasses import fields

import pytest
import torch

from tdoanet import Reason, Status, locate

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
            within = 0.1 if field.name.endswith("_std") else 0.01  # the widest array of a batch sets the FFT's length
            torch.testing.assert_close(getattr(alone, field.name), together, rtol=within, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_shares_a_batch_with_a_source_every_row_is_whole_and_the_source_is_found(planted, record, seed):
    sensors, sources = planted(7, 4 + seed % 3, dims=2)
    torch.manual_seed(seed)
    signals = record(sensors, sources, 1500)
    sensors[1:] *= 10 ** torch.linspace(-3, 4, 6)[:, None, None]
    sensors[1], sensors[2, :, 1] = 0, 0
    shape = signals[1:].shape
    signals[1:] = [
        torch.randn(6, 1, 1500).expand(shape),
        1e30 * torch.randn(shape),
        (torch.rand(shape) < 0.01).float(),
        torch.ones(shape),
    ][seed % 4]
    fix = locate(signals, RATE, sensors, speed=SPEED, sources=1 + seed // 8)
    assert fix.ok[0, 0]
    assert (fix.position[0, 0] - sources[0]).norm() < 0.01
    assert not fix.ok[1:].any()
    placed = (fix.status != Status.UNDERDETERMINED) & (fix.status != Status.DIRECTION_ONLY)
    assert torch.equal(fix.position.isfinite().all(-1), placed)
    assert torch.equal(fix.reason == Reason.NONE, fix.ok)
    assert fix.covariance[fix.ok].isfinite().all()
