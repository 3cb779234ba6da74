import pytest
import torch

from tdoanet import locate
from tdoanet.localize import detect_events, events, scan_events
from tdoanet.simulation.scene import simulate_scene

SPEED = 343.0
HERE, THERE = torch.tensor([[100.0, 80, 2], [330, 300, 2]], dtype=torch.float64)


def located(event, signals, rate, sensors, speed=SPEED):
    stretch = signals[:, round(event.start * rate) : round(event.end * rate)]
    return locate(event.isolate(stretch, rate), rate, sensors, speed=speed)


def test_every_sound_of_the_scene_is_found_once_and_located():
    scene = simulate_scene(3)
    found = detect_events(scene.signals, scene.sample_rate, scene.sensors, speed=scene.speed)
    assert len(found) == len(scene.positions)
    for event, position, time in zip(found, scene.positions, scene.times, strict=True):
        arrivals = time + (scene.sensors - position).norm(dim=-1) / scene.speed
        assert ((event.spans[:, 0] < arrivals) & (arrivals < event.spans[:, 1])).all()
        fix = located(event, scene.signals, scene.sample_rate, scene.sensors, scene.speed)
        assert fix.ok
        assert (fix.position - position).norm() < 0.1


def test_rounds_are_counted_without_their_echoes(city, bangs, device):
    signals = bangs(city, [(0.5, HERE), (0.9, HERE), (1.3, HERE)])
    starts = [event.start for event in detect_events(signals.to(device), 8000, city, speed=SPEED)]
    assert torch.tensor(starts).diff().tolist() == pytest.approx([0.4, 0.4], abs=0.03)


def test_sounds_that_cross_on_their_way_are_kept_apart(city, bangs):
    signals = bangs(city, [(0.5, HERE), (0.9, THERE)])
    found = detect_events(signals, 8000, city[:, :2], speed=SPEED)
    positions = torch.stack([located(event, signals, 8000, city[:, :2]).position for event in found])
    torch.testing.assert_close(positions, torch.stack([HERE, THERE])[:, :2], rtol=0, atol=5)


def test_noise_and_a_knock_on_one_sensor_are_no_events(city, bangs):
    signals = bangs(city, [])
    signals[0], signals[1], signals[2, :9000] = bangs(city, [(1.0, HERE)])[0], 0, 0
    assert detect_events(signals, 8000, city, speed=SPEED) == []


def test_a_compact_array_finds_its_sounds(city, bangs):
    sensors = city / 5000
    found = detect_events(bangs(sensors, [(0.5, HERE / 50), (2.5, THERE / 50)]), 8000, sensors, speed=SPEED)
    assert [event.start for event in found] == pytest.approx([0.35, 2.38], abs=0.05)


def test_a_long_recording_is_read_in_pieces_and_loses_nothing_at_their_joins(city, bangs, monkeypatch):
    monkeypatch.setattr(events, "PIECE", 4.0)
    sensors, source = city / 10, HERE / 10
    first = float((sensors - source).norm(dim=-1).min()) / SPEED
    times = [4 - first, 8.01 - first, 11.98 - first, 15.0, 19.9]
    signals = bangs(sensors, [(time, source) for time in times], seconds=24)
    lengths = []

    def read(start, stop):
        lengths.append(stop - start)
        return signals[:, start:stop]

    found = list(scan_events(read, signals.shape[-1], 8000, sensors, speed=SPEED))
    assert [event.start + 0.15 - first for event in found] == pytest.approx(times, abs=0.05)
    assert max(lengths) < 0.6 * signals.shape[-1]


def test_a_batch_is_refused(city):
    with pytest.raises(ValueError, match="one recording at a time"):
        detect_events(torch.zeros(2, 6, 4000), 8000, city, speed=SPEED)
