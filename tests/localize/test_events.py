import math
import pickle

import pytest
import torch

from tdoanet import locate
from tdoanet.localize import detect_events, events, scan_events
from tdoanet.simulation.scene import simulate_scene

SPEED = 343.0
HERE, THERE = torch.tensor([[100.0, 80, 2], [330, 300, 2]], dtype=torch.float64)


GRID = 35 * torch.cartesian_prod(torch.arange(3.0), torch.arange(3.0)).double()
RATE = 16_000


def glides(notes, length, pause, first, last):
    """A song of notes that each glide between two frequencies, no two quite alike."""
    hertz = torch.linspace(first, last, round(length * RATE)) * (1 + 0.05 * torch.randn(notes, 1))
    song = (2 * math.pi * hertz.double().cumsum(1) / RATE).sin() * torch.hann_window(hertz.shape[1]).sqrt()
    return torch.nn.functional.pad(song, (0, round(pause * RATE))).flatten()


def heard(sensors, sounds, seconds=4, speed=SPEED, noise=0.002):
    """Each sound is a (time, position, waveform), and spreads as a sphere."""
    signals = noise * torch.randn(len(sensors), seconds * RATE)
    for time, position, sound in sounds:
        for channel, distance in zip(signals, (sensors - torch.tensor(position)).norm(dim=-1).tolist(), strict=True):
            part = channel[round((time + distance / speed) * RATE) :][: len(sound)]
            part += sound[: len(part)] / distance
    return signals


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


@pytest.mark.parametrize("seed", range(3))
def test_songs_that_overlap_in_time_and_band_are_each_one_event_with_their_own_times(seed):
    torch.manual_seed(seed)
    sounds = [
        (0.6, [12.0, 20], glides(5, 0.1, 0.25, 5500, 3500)),
        (0.9, [58.0, 46], glides(16, 0.05, 0.03, 4000, 6000)),
    ]
    signals = heard(GRID, sounds)
    found = detect_events(signals, RATE, GRID, speed=SPEED)
    assert [event.duration for event in found] == pytest.approx([1.5, 1.25], abs=0.1)
    for event, (time, position, _) in zip(found, sounds, strict=True):
        travel = (GRID[list(event.sensors)] - torch.tensor(position)).norm(dim=-1) / SPEED
        assert event.onsets == pytest.approx((time + travel).numpy(), abs=0.02)
        assert 2500 < event.band[0] < 4100 < 5400 < event.band[1] < 7200
        assert located(event, signals, RATE, GRID).position.tolist() == pytest.approx(position, abs=0.2)


def test_a_long_low_note_that_swells_slowly_is_found_under_a_louder_song():
    torch.manual_seed(0)
    sounds = [(0.8, [50.0, 15], 0.2 * glides(1, 0.8, 0, 900, 750)), (1, [20.0, 50], glides(8, 0.08, 0.05, 3000, 4500))]
    signals = heard(GRID, sounds)
    hoot, _ = detect_events(signals, RATE, GRID, speed=SPEED)
    assert hoot.band[1] < 1500
    assert located(hoot, signals, RATE, GRID).position.tolist() == pytest.approx([50, 15], abs=2)


def test_each_click_of_a_train_faster_than_the_travel_time_is_found_without_its_echo_from_the_surface():
    torch.manual_seed(0)
    sensors = torch.tensor([[0, 0, -50], [450, 30, -170], [480, 520, -60], [-20, 470, -190], [230, 240, -110.0]])
    click, times = 30 * torch.randn(24) * torch.hann_window(24), 0.5 + (0.125 + 0.004 * torch.randn(30)).cumsum(0)
    images = ((-280, click), (280, -0.6 * click))
    sounds = [(time, [150.0, 300, z], sound) for time in times.tolist() for z, sound in images]
    signals = heard(sensors, sounds, 6, 1500, 0.001)
    found = detect_events(signals, RATE, sensors, speed=1500)
    travel = float((sensors - torch.tensor([150, 300, -280])).norm(dim=-1).min()) / 1500
    assert [event.onset - travel for event in found] == pytest.approx(times.tolist(), abs=0.01)
    assert located(found[15], signals, RATE, sensors, 1500).position.tolist() == pytest.approx([150, 300, -280], abs=2)


def test_a_sound_that_a_large_network_hears_everywhere_is_one_event_at_the_sensors_near_it():
    torch.manual_seed(0)
    sensors = 30 * torch.cartesian_prod(torch.arange(9.0), torch.arange(8.0)).double()
    signals = heard(sensors, [(0.4, [100.0, 110], 3 * glides(3, 0.1, 0.1, 2000, 5000))], 2)
    (event,) = detect_events(signals, RATE, sensors, speed=SPEED)
    assert (sensors[list(event.sensors)] - torch.tensor([100, 110])).norm(dim=-1).max() < 90
    near, stretch = sorted(event.sensors[:6]), slice(round(event.start * RATE), round(event.end * RATE))
    assert not event.isolate(signals[:, stretch], RATE)[-1].any()
    assert locate(signals[near, stretch], RATE, sensors[near], speed=SPEED).position.tolist() == pytest.approx(
        [100, 110], abs=0.2
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda signals: signals * 1e-9,
        lambda signals: (signals * 2e4).to(torch.int16),
        lambda signals: signals.double() + 0.5,
        lambda signals: signals.index_fill(0, torch.tensor([8]), math.nan),
        lambda signals: torch.complex(signals, 0.002 * torch.randn(signals.shape)),
        lambda signals: signals.requires_grad_(),
    ],
    ids=["faint", "integers", "offset", "broken channel", "IQ", "gradients"],
)
def test_the_form_of_the_samples_does_not_change_the_event_and_it_pickles(change):
    torch.manual_seed(0)
    signals = change(heard(GRID, [(0.5, [20.0, 25], glides(3, 0.1, 0.1, 2000, 3000))], 2))
    (event,) = pickle.loads(pickle.dumps(detect_events(signals, RATE, GRID, speed=SPEED)))
    assert (event.onset, event.duration) == pytest.approx((0.5 + math.hypot(15, 10) / SPEED, 0.5), abs=0.03)
    assert located(event, signals, RATE, GRID).position.tolist() == pytest.approx([20, 25], abs=0.2)


@pytest.mark.parametrize("samples", [40, 1000, 30 * RATE])
def test_steady_noise_of_any_length_holds_no_event(samples):
    torch.manual_seed(0)
    assert detect_events(torch.randn(len(GRID), samples), RATE, GRID, speed=SPEED) == []


def test_sensors_that_did_not_hear_a_sound_get_no_hint_of_when_they_should_have():
    torch.manual_seed(0)
    signals = heard(GRID, [(0.5, [20.0, 25], glides(3, 0.1, 0.1, 2000, 3000))], 2)
    signals[[2, 5, 6, 7, 8]] = 0.002 * torch.randn(5, 2 * RATE)
    (event,) = detect_events(signals, RATE, GRID, speed=SPEED)
    stretch = signals[:, round(event.start * RATE) : round(event.end * RATE)]
    deaf, inside = list(event.sensors[event.heard :]), slice(RATE // 100, -RATE // 100)
    assert (event.heard, len(deaf)) == (4, 2)
    torch.testing.assert_close(event.isolate(stretch, RATE)[deaf, inside], stretch[deaf, inside], rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_bursts_of_weather_at_every_sensor_are_no_sounds_and_hide_no_song(seed):
    torch.manual_seed(seed)
    song = 3 * glides(4, 0.15, 0.05, 2000, 3200)
    signals = heard(GRID, [(7.0, [20.0, 50], song)], seconds=20)
    for channel in signals:
        for first in torch.randint(19 * RATE, (40,)):
            channel[first : first + 1200] += 0.02 * torch.rand(()) * torch.randn(1200) * torch.linspace(1, 0, 1200)
    (event,) = detect_events(signals, RATE, GRID, speed=SPEED)
    assert event.onset == pytest.approx(7.06, abs=0.05)


def test_barks_that_follow_closely_are_one_sound_and_shots_are_not():
    torch.manual_seed(0)
    for fade, count in (0.008, 3), (0.2, 1):
        bursts = [torch.randn(2000) * (-torch.arange(2000) / RATE / fade).exp() for _ in range(3)]
        sounds = [(1 + 0.25 * number, [20.0, 50], burst) for number, burst in enumerate(bursts)]
        assert len(detect_events(heard(GRID, sounds), RATE, GRID, speed=SPEED)) == count


@pytest.mark.parametrize("slower", [1 / 16, 8, 800])
def test_the_same_songs_are_found_in_ultrasound_and_infrasound(slower):
    torch.manual_seed(0)
    sounds = [(time, [20.0, 50], glides(3, 0.15, 0.05, 2000, 3200)) for time in (0.5, 2.3)]
    found = detect_events(heard(GRID, sounds), RATE / slower, GRID * slower, speed=SPEED)
    assert [event.onset / slower for event in found] == pytest.approx([0.56, 2.36], abs=0.05)


def test_clocks_that_are_a_minute_off_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="tdoanet calibrate"):
        detect_events(torch.randn(9, RATE), RATE, GRID, speed=SPEED, clock_std=60)
