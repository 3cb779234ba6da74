import pytest
import torch

from tdoanet.simulation.scene import simulate_scene


def test_the_first_clap_reaches_each_sensor_when_the_truth_says():
    scene = simulate_scene()
    loud = scene.signals[:, : 2 * scene.sample_rate].abs()
    heard = (loud > 0.4 * loud.amax(-1, keepdim=True)).int().argmax(-1) / scene.sample_rate
    due = scene.times[0] + (scene.sensors - scene.positions[0]).norm(dim=-1) / scene.speed
    assert heard.tolist() == pytest.approx(due.tolist(), abs=0.002)
    assert scene.signals.abs().max() < 1


def test_a_seed_fixes_the_scene():
    assert torch.equal(simulate_scene(1).signals, simulate_scene(1).signals)
    assert not torch.equal(simulate_scene(1).positions, simulate_scene(2).positions)
