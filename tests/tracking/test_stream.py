"""Tracks from sound."""

import pickle

import numpy as np
import pytest
import torch

from tdoanet import Status, Tracker, Tracks, locate, track
from tdoanet.simulation.moving import simulate_moving

RATE, AIR = 16_000, 343.0
ROOM = np.array([[0, 0, 0.5], [3, 0, 2.4], [6, 0, 0.8], [6, 5, 2.3], [3, 5, 0.6], [0, 5, 2.2], [0, 2.5, 1.0]])
RING = 0.08 * np.column_stack([np.cos(np.arange(6) * np.pi / 3), np.sin(np.arange(6) * np.pi / 3), np.zeros(6)])


def record(sensors, seconds, *sources, seed=0):
    """Each source is a path, a function that is true while it sounds, and the seed of its noise."""
    now = np.arange(round(seconds * RATE)) / RATE
    signals = 0.02 * np.random.default_rng(seed).normal(size=(len(sensors), len(now)))
    for path, is_on, voice in sources:
        noise = np.random.default_rng(voice).normal(size=len(now) + RATE)
        fine, times = (
            np.fft.irfft(np.fft.rfft(noise)[: len(noise) * 2 // 5], 4 * len(noise)) * 4,
            np.arange(-4 * RATE, 4 * len(now)) / (4 * RATE),
        )
        for signal, sensor in zip(signals, sensors, strict=True):
            sent = np.interp(now, times[::40] + np.linalg.norm(path(times[::40]) - sensor, axis=1) / AIR, times[::40])
            signal += np.interp(sent, times, fine) * is_on(sent)
    return signals


def line(start, velocity):
    return lambda times: np.array(start) + np.outer(times, velocity)


def circle(first, rate, radius=3.0, height=1.0):
    return lambda t: np.column_stack(
        [radius * np.cos(first + rate * t), radius * np.sin(first + rate * t), height + 0 * t]
    )


def always(times):
    return np.ones_like(times)


def errors(tracks, path):
    return np.linalg.norm(tracks.position.numpy() - path(tracks.time.numpy()), axis=1)


def turns(tracks, path):
    true, found = path(tracks.time.numpy()), tracks.direction.numpy()
    return np.abs(np.angle((true[:, 0] + 1j * true[:, 1]) / (found[:, 0] + 1j * found[:, 1]), deg=True))


def each(tracks):
    return [tracks[tracks.track == number] for number in tracks.track.unique()]


def test_two_sources_and_their_ground_echoes_give_two_tracks():
    scene = simulate_moving(1, 5)
    tracks = each(track(scene.sensors, signals=scene.signals, sample_rate=scene.sample_rate, speed=scene.speed))
    assert len(tracks) == 2
    for found, first in zip(sorted(tracks, key=lambda one: one.position[:, 2].mean()), (0, 1), strict=True):
        true = np.column_stack([np.interp(found.time, scene.times[::2], axis) for axis in scene.positions[first::2].T])
        assert len(found) >= 48
        assert found.ok.all()
        assert np.median(np.linalg.norm(found.position.numpy() - true, axis=1)) < 0.01


def test_live_rows_come_in_time_whatever_the_blocks():
    path = line([1, 1, 1.5], [1.2, 0.6, 0])
    signals, whole, tracker, parts = (
        record(ROOM, 2, (path, always, 1)),
        Tracker(ROOM, RATE, speed=AIR),
        Tracker(ROOM, RATE, speed=AIR),
        [],
    )
    for first in range(0, 2 * RATE, 333):
        parts.append(tracker.push(signals[:, first : first + 333]))
        assert ((first + 333) / RATE - parts[-1].time < 0.15).all()
        tracker = pickle.loads(pickle.dumps(tracker)) if first == 333 * 50 else tracker
    tracks = Tracks.join([*parts, tracker.close()])

    assert tracks.time[0] < 0.4
    assert errors(tracks, path).max() < 0.02
    assert np.allclose(tracks.velocity[-1], [1.2, 0.6, 0], atol=0.05)
    assert torch.allclose(Tracks.join([whole.push(signals), whole.close()]).position, tracks.position, atol=1e-6)


def test_a_pause_widens_the_ellipse_and_a_long_one_ends_the_track():
    path = line([1, 2, 1.5], [0.4, 0.1, 0])
    signals = record(ROOM, 11, (path, lambda t: (t < 1) | ((t > 3) & (t < 4)), 1))
    tracker = Tracker(ROOM, RATE, speed=AIR)
    live, smoothed = tracker.push(signals), track(ROOM, signals=signals[:, : 6 * RATE], sample_rate=RATE, speed=AIR)
    paused = live[(live.time > 1.2) & (live.time < 2.9)]

    assert live.track.unique().tolist() == smoothed.track.unique().tolist() == [1]
    assert live[live.spare > 0].ok.all()
    assert (live[(live.time > 1.7) & (live.time < 2.9)].status == Status.COASTING).all()
    assert (smoothed[(smoothed.time - 2).abs() < 0.3].status == Status.COASTING).all()
    assert (paused.spare == 0).all()
    assert (paused.covariance[:, 0, 0].diff() > 0).all()
    assert 9.5 < live.time[-1] < 10.2
    assert smoothed.time[-1] < 4.6
    assert errors(smoothed, path).max() < 0.05


def test_a_lone_sound_starts_no_track_and_repeated_short_ones_do():
    path = line([2, 2, 1.5], [0.2, 0, 0])
    call = {"sample_rate": RATE, "speed": AIR}
    assert not len(track(ROOM, signals=record(ROOM, 2, (path, lambda t: abs(t - 1.05) < 0.03, 1)), **call))
    tracks = track(ROOM, signals=record(ROOM, 5, (path, lambda t: t % 1 < 0.12, 1)), **call)
    assert tracks.track.unique().tolist() == [1]
    assert errors(tracks, path).max() < 0.05


@pytest.mark.parametrize("sensors", [ROOM * 8, RING])
def test_each_click_has_one_row_and_its_echo_none(sensors):
    path, echo = line([20, 15, 12], [2, 1, 0]), line([20, 15, -12], [2, 1, 0])
    sent = np.cumsum(np.random.default_rng(0).uniform(0.25, 0.35, 10))

    def clicks(times):
        return 20.0 * (np.abs(times[:, None] - sent).min(1) < 4e-4)

    echoes = [(echo, lambda t: -0.5 * clicks(t), 1)] * (sensors is not RING)
    tracks = track(sensors, signals=record(sensors, 3.6, (path, clicks, 1), *echoes), sample_rate=RATE, speed=AIR)
    assert tracks.track.tolist() == [1] * 10
    if sensors is RING:
        assert turns(tracks, path).max() < 2
    else:
        assert np.abs(tracks.time.numpy() - sent).max() < 0.001
        assert errors(tracks, path).max() < 0.1


@pytest.mark.parametrize("dims", [2, 3])
def test_a_compact_array_keeps_two_directions_apart_through_their_crossing(dims):
    paths = circle(0, 0.4), circle(2, -0.4)
    sources = (paths[0], lambda t: t % 0.4 < 0.25, 1), (paths[1], lambda t: (t + 0.1) % 0.3 < 0.2, 2)
    tracks = track(RING[:, :dims], signals=record(RING, 5, *sources), sample_rate=RATE, speed=AIR)
    assert (tracks.status == Status.DIRECTION_ONLY).all()
    assert tracks.position.shape[1] == dims
    for found, path in zip(sorted(each(tracks), key=lambda one: -one.direction[0, 0]), paths, strict=True):
        assert len(found) > 45
        assert turns(found, path).max() < 4
        assert dims == 2 or abs(found.direction[:, 2].median() - 0.316) < 0.05


def test_sources_limits_the_tracks():
    sources = (line([1, 1, 1.5], [0.5, 0, 0]), always, 1), (line([5, 4, 1.2], [-0.5, 0, 0]), always, 2)
    call = {"signals": record(ROOM, 1.5, *sources), "sample_rate": RATE, "speed": AIR}
    assert [len(each(track(ROOM, **call, sources=most))) for most in (1, 5)] == [1, 2]


def test_a_poor_survey_a_dead_channel_and_known_offsets_are_borne():
    path, late = line([1, 1, 1.5], [1.2, 0.6, 0]), np.array([0, 40, 0, -90, 0, 0, 15])
    signals = np.stack([np.roll(one, by) for one, by in zip(record(ROOM, 2, (path, always, 1)), late, strict=True)])
    signals[2], surveyed = np.nan, ROOM + np.random.default_rng(0).normal(0, 0.04, ROOM.shape)
    tracks = track(surveyed, signals=signals, sample_rate=RATE, speed=AIR, offsets=late / RATE)
    apart = (tracks.position - torch.from_numpy(path(tracks.time.numpy())))[:, :2]
    assert len(tracks) >= 19
    assert tracks.track.unique().tolist() == [1]
    assert apart.norm(dim=1).max() < 0.15
    assert ((apart * torch.linalg.solve(tracks.covariance[:, :2, :2], apart)).sum(1) < 6).double().mean() > 0.7


def test_an_inverted_peak_is_left_out():
    path = line([1, 1, 1.5], [1.2, 0.6, 0])
    signals = record(ROOM, 1, (path, always, 1)) * np.array([1, 1, 1, -1, 1, 1, 1])[:, None]
    tracks = track(ROOM, signals=signals, sample_rate=RATE, speed=AIR)
    assert tracks.inliers.any(0).tolist() == [True, True, True, False, True, True, True]
    assert errors(tracks, path).max() < 0.01


def test_a_source_that_comes_from_afar_gains_a_position():
    path = line([-150, 8, 10], [20, 0, 0])
    tracks = track(ROOM / 2, signals=record(ROOM / 2, 7.5, (path, always, 1)), sample_rate=RATE, speed=AIR)
    assert tracks.track.unique().tolist() == [1]
    assert tracks.status[0] == Status.DIRECTION_ONLY
    assert tracks.ok[-3:].all()
    assert errors(tracks[-3:], path).max() < 1


@pytest.mark.parametrize("sensors", [ROOM, RING, ROOM[:2, :2]])
def test_noise_and_silence_give_no_track(sensors):
    for signals in (record(sensors, 2), np.zeros((len(sensors), RATE), np.int16), np.zeros((len(sensors), 0))):
        assert not len(track(sensors, signals=signals, sample_rate=RATE, speed=AIR))


@pytest.mark.parametrize(
    ("sensors", "status"),
    [(ROOM[:2, :2], Status.DIRECTION_ONLY), (np.outer(range(4), [0.05, 0, 0]), Status.DIRECTION_ONLY)],
)
def test_too_few_sensors_or_a_line_claim_no_more_than_they_see(sensors, status):
    signals = record(
        np.pad(sensors, ((0, 0), (0, 3 - sensors.shape[1]))), 1, (line([1, 1.5, 1.5], [1, 0.5, 0]), always, 1)
    )
    assert track(sensors, signals=signals, sample_rate=RATE, speed=AIR).status.unique().tolist() == [status]


def test_works_with_double_as_the_default_type():
    path = line([1, 1, 1.5], [1.2, 0.6, 0])
    torch.set_default_dtype(torch.float64)
    try:
        tracks = track(ROOM, signals=record(ROOM, 1, (path, always, 1)), sample_rate=RATE, speed=AIR, height=1.5)
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(tracks) == 10
    assert errors(tracks, path).max() < 0.02


@pytest.mark.parametrize("kind", ["hum", "hiss", "ticks"])
def test_what_reaches_every_channel_by_wire_starts_no_track_and_hides_none(kind):
    time, random = np.arange(3 * RATE) / RATE, np.random.default_rng(1)
    wired = {
        "hum": sum(np.sin(120 * np.pi * order * time + order**2) / order for order in range(1, 60)) / 25,
        "hiss": random.normal(0, 0.02, len(time)),
        "ticks": np.arange(len(time)) % 5003 == 900,
    }[kind]
    assert not track(ROOM, signals=record(ROOM, 3) + wired, sample_rate=RATE, speed=AIR).ok.any()
    path = line([1, 1, 1.5], [0.6, 0.4, 0])
    heard = record(ROOM, 3, (path, lambda times: 0.05 + 0 * times, 3)) + wired
    tracks = track(ROOM, signals=heard, sample_rate=RATE, speed=AIR)
    assert tracks.track.unique().tolist() == [1]
    assert np.linalg.norm(tracks.position.numpy() - path(tracks.time.numpy()), axis=1).max() < 0.2


@pytest.mark.parametrize("dims", [2, 3])
def test_a_line_gives_both_level_directions(dims):
    sensors = np.outer([0, 2, 1, 3], [0, 0.03, 0])
    signals = record(sensors, 1, (line([-8, 6, 0], [0, 0, 0]), always, 1))
    tracks = track(sensors[:, :dims], signals=signals, sample_rate=RATE, speed=AIR)
    for fix in (tracks, locate(signals, RATE, sensors[:, :dims], speed=AIR, method="scot")):
        first = torch.atan2(fix.direction[..., 1], fix.direction[..., 0]).rad2deg()
        both = torch.stack([first, fix.alternative_azimuth], -1).sort().values
        assert (both - torch.tensor([36.9, 143.1])).abs().max() < 1.5


def test_talkers_who_take_long_turns_keep_their_tracks():
    seats = circle(0.3, 0), circle(2.0, 0)
    signals = record(RING, 10, (seats[0], lambda t: (t < 1) | (t > 9), 1), (seats[1], lambda t: abs(t - 5) < 1, 2))
    for tracks in (
        track(RING, signals=signals, sample_rate=RATE, speed=AIR),
        Tracker(RING, RATE, speed=AIR).push(signals),
    ):
        for own, seat in zip(each(tracks[tracks.spare > 0]), seats, strict=True):
            assert turns(own, seat).max() < 3
        assert each(tracks)[0].time.max() > 9.5


def test_one_clap_at_a_compact_array_is_a_track_and_noise_on_its_wires_is_none():
    path, wired = circle(1.0, 0), np.random.default_rng(3).normal(0, 0.05, RATE) * (np.arange(RATE) % 640 < 80)
    signals = record(RING[::2] / 2, 1, (path, lambda t: abs(t - 0.5) < 0.005, 1)) + wired
    tracks = track(RING[::2, :2] / 2, signals=signals, sample_rate=RATE, speed=AIR)
    assert tracks.track.unique().tolist() == [1]
    assert turns(tracks, path).max() < 5


def test_noise_from_all_sides_starts_no_track_at_two_rings():
    sensors, hertz = np.r_[RING, np.add(RING, [0, 0.8, 0])], np.fft.rfftfreq(2 * RATE, 1 / RATE)
    coherence = np.sinc(2 * hertz[:, None, None] / AIR * np.linalg.norm(sensors[:, None] - sensors, axis=2))
    noise = np.fft.rfft(np.random.default_rng(0).normal(size=(len(sensors), 2 * RATE))).T[..., None]
    signals = np.fft.irfft((np.linalg.cholesky(coherence + 0.01 * np.eye(len(sensors))) @ noise)[..., 0].T)
    assert not len(track(sensors, signals=signals, sample_rate=RATE, speed=AIR))


def test_infrasound_is_followed_in_windows_that_suit_its_band():
    signals = record(RING * 2, 0.6, (circle(1.0, 0, 30, 0), always, 1))
    tracks = track(RING[:, :2] * 1600, signals=signals, sample_rate=RATE / 800, speed=AIR, band=(0.5, 2))
    assert (tracks.track == 1).sum() > 10
    assert turns(tracks[tracks.track == 1], circle(1.0, 0)).max() < 3


def test_a_large_array_is_followed_on_some_of_its_pairs_and_no_sensor_is_blamed():
    sensors, path = np.random.default_rng(0).uniform(0, [12, 10, 3], (40, 3)), line([2, 2, 1.5], [1, 0.5, 0])
    tracker = Tracker(sensors, RATE, speed=AIR)
    (found,) = each(Tracks.join(list(tracker.smooth([record(sensors, 1.2, (path, always, 1))]))))
    assert found.ok.sum() >= 10
    assert np.median(errors(found, path)) < 0.01
    assert not tracker.diagnosis.findings
