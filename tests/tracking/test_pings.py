"""Tracks from arrivals and delays."""

import pickle

import numpy as np
import pytest
import torch

from tdoanet import Reason, Status, solve, track
from tdoanet.geometry import all_pairs
from tdoanet.simulation.moving import simulate_flight
from tdoanet.tracking import smoother

SENSORS = np.array([[0, 0], [200, 0], [0, 200], [200, 200], [100, -40], [-30, 90], [110, 230.0]])
SPEED = 1500.0


def loop(times, phase=0.0):
    return 100 + 60 * np.column_stack([np.cos(times / 50 + phase), np.sin(times / 70 + phase)])


def pings(times, places, noise=2e-4, sensors=SENSORS, seed=0):
    travel = np.linalg.norm(places[:, None] - sensors, axis=2) / SPEED
    return times[:, None] + travel + np.random.default_rng(seed).normal(0, noise, travel.shape)


def errors(tracks, places):
    return (tracks.position - torch.from_numpy(places)[tracks.event]).norm(dim=1)


@pytest.mark.parametrize("density", [1e-6, 1e-4, 1e-2])
def test_ellipses_hold_however_freely_the_source_moves(density, assert_honest):
    random, times = np.random.default_rng(1), np.arange(400.0)
    fine = random.normal(0, np.sqrt(density / 10), (4000, 2)).cumsum(0).cumsum(0)[::10] / 10
    places = 100 + fine - np.polynomial.polynomial.polyval(times, np.polynomial.polynomial.polyfit(times, fine, 3)).T
    arrivals = pings(times, places)
    tracks = track(SENSORS, arrivals=arrivals, speed=SPEED, speed_std=0, wind_std=0, path_std=0, pool=False)
    alone = (solve(SENSORS, arrivals=arrivals, speed=SPEED).position - torch.from_numpy(places)).norm(dim=1)

    assert tracks.track.unique().tolist() == [1]
    assert_honest(tracks.position - torch.from_numpy(places), tracks.covariance)
    assert errors(tracks, places).mean() < 0.7 * alone.mean()
    assert np.abs(tracks.time.numpy() - times).max() < 1e-3


def test_pings_that_each_reach_two_sensors_still_give_a_path():
    times = np.arange(0, 300, 0.25)
    places, random = loop(times), np.random.default_rng(0)
    arrivals = np.where(random.random((len(times), 7)).argsort(1) < 2, pings(times, places), np.nan)
    tracks = track(SENSORS, arrivals=arrivals, speed=SPEED)
    assert tracks.ok.all()
    assert errors(tracks, places).median() < 0.2
    assert tracks.spare.max() == 1


def test_offsets_speed_and_echoes_are_taken_off():
    times, random = np.arange(0, 600, 2.0), np.random.default_rng(0)
    places, echoes = 2 * loop(times) - 100, random.random((300, 7)) < 0.08
    arrivals = pings(times, places) + random.normal(0, 2e-3, 7) + echoes * random.uniform(0.005, 0.05, echoes.shape)
    tracks = track(SENSORS, arrivals=arrivals, speed=1400)
    placed = tracks[tracks.ok]
    assert len(placed) > 295
    assert errors(placed, places).median() < 0.4
    assert (placed.rejected.numpy() == echoes[placed.event]).mean() > 0.99


def test_two_sources_keep_their_tracks_through_a_crossing_and_a_lone_fix_starts_none():
    times = np.sort(np.concatenate([np.arange(0, 100, 1.0), np.arange(0.4, 100, 1.3)]))
    second = ~np.isin(times, np.arange(100.0))
    places = 100 + (times[:, None] - 50) * np.where(second[:, None], [1.0, -0.8], [1.0, 0.8])
    places[60] = 10, 190
    tracks = track(SENSORS, arrivals=pings(times, places), speed=SPEED)
    expected = np.where(np.arange(len(times)) == 60, -1, 1 + second)[tracks.event]

    assert ((tracks.track.numpy() == expected) | ((tracks.time - 50).abs() < 0.5).numpy()).all()
    assert tracks.reason[tracks.event == 60].item() == Reason.NO_TRACK
    assert np.allclose(tracks.velocity[tracks.track == 2].median(0).values, [1, -0.8], atol=0.05)
    assert len(track(SENSORS, arrivals=pings(times, places), speed=SPEED, sources=1).track.clamp(min=1).unique()) == 1


def test_a_track_ends_in_a_long_silence_but_a_tag_keeps_its_name():
    times = np.concatenate([np.arange(30.0), 5000 + np.arange(30.0)])
    arrivals = pings(times, loop(times))
    assert track(SENSORS, arrivals=arrivals, speed=SPEED).track.tolist() == [1] * 30 + [2] * 30
    tagged = track(SENSORS, arrivals=arrivals, speed=SPEED, tags=[7] * 60)
    assert tagged.track.tolist() == [7] * 60
    assert errors(tagged, loop(times)).max() < 1


def test_a_sharp_turn_is_followed():
    times = np.arange(200.0)
    places = np.column_stack([20 + times.clip(max=100) * 1.5, 20 + (times - 100).clip(0) * 1.5])
    tracks = track(SENSORS, arrivals=pings(times, places), speed=SPEED)
    assert tracks.track.unique().tolist() == [1]
    assert errors(tracks, places).max() < 0.8
    assert tracks.alternative.isnan().all()


def test_order_origin_and_kind_of_measurement_change_nothing():
    times = np.arange(0, 80, 2.0)
    arrivals, order, pairs = pings(times, loop(times)), np.random.default_rng(0).permutation(40), all_pairs(7).numpy()
    plain = track(SENSORS, arrivals=arrivals, speed=SPEED)
    shuffled = track(SENSORS, arrivals=(arrivals - times[:, None])[order], times=times[order] + 1.7e9, speed=SPEED)
    delays = track(SENSORS, delays=arrivals[:, pairs[:, 0]] - arrivals[:, pairs[:, 1]], times=times, speed=SPEED)
    assert torch.allclose(shuffled.position, plain.position, atol=1e-3)
    assert torch.allclose(shuffled.time - 1.7e9, plain.time, atol=1e-5)
    assert torch.allclose(delays.position, plain.position, atol=0.05)
    assert torch.equal(pickle.loads(pickle.dumps(plain)).position, plain.position)


def test_the_pieces_of_a_long_track_join(monkeypatch):
    times = np.arange(700.0)
    call = {"arrivals": pings(times, loop(times)), "speed": SPEED, "tags": [0] * 700, "pool": False}
    whole = track(SENSORS, **call)
    monkeypatch.setattr(smoother, "PIECE", 200)
    pieces = track(SENSORS, **call)
    assert torch.equal(pieces.event, whole.event)
    assert (pieces.position - whole.position).norm(dim=1).max() < 0.1


def test_a_flat_array_says_that_it_cannot_tell_above_from_below():
    times, flat = np.arange(40.0), np.pad(SENSORS, ((0, 0), (0, 1)))
    places = np.column_stack([loop(times), np.full(40, -60.0)])
    call = {"arrivals": pings(times, places, 2e-5, flat), "speed": SPEED}
    both = track(flat, **call)
    assert (both.status == Status.AMBIGUOUS).all()
    assert torch.allclose(both.alternative[:, 2], -both.position[:, 2])
    for known in ({"height": -60}, {"bounds": ([-np.inf] * 3, [np.inf, np.inf, 0])}):
        tracks = track(flat, **call, **known)
        assert tracks.ok.all()
        assert errors(tracks, places).max() < 1


def test_a_far_source_has_only_a_direction():
    times, small = np.arange(60.0), SENSORS / 200
    angles = 0.02 * times
    arrivals = pings(times, 2000 * np.column_stack([np.cos(angles), np.sin(angles)]), 5e-6, small)
    tracks = track(small, arrivals=arrivals, speed=SPEED)
    assert (tracks.status == Status.DIRECTION_ONLY).all()
    assert tracks.track.unique().tolist() == [1]
    assert np.abs(torch.atan2(*tracks.direction.T.flip(0)).numpy() - angles).max() < 0.01


@pytest.mark.parametrize("tags", [None, [1] * 100])
def test_unrelated_times_are_never_ok(tags):
    arrivals = np.arange(100.0)[:, None] + np.random.default_rng(0).uniform(0, 0.15, (100, 7))
    assert not track(SENSORS, arrivals=arrivals, speed=SPEED, tags=tags).ok.any()


@pytest.mark.parametrize("count", [0, 1, 2, 3])
@pytest.mark.parametrize("tagged", [False, True])
def test_every_event_of_a_short_table_keeps_its_row(count, tagged):
    times = np.arange(float(count))
    tracks = track(
        SENSORS, arrivals=pings(times, loop(times)), speed=SPEED, tags=np.ones(count, int) if tagged else None
    )
    assert tracks.event.tolist() == list(range(count))
    assert tracks.ok.tolist() == [tagged or count == 3] * count
    assert (errors(tracks, loop(times))[tracks.ok] < 1).all()


def test_single_pairs_give_ten_rows_a_second_through_a_pause(assert_honest):
    flight = simulate_flight(3, 12)
    kept = (flight.times < 5) | (flight.times > 6)
    tracks = track(
        flight.sensors,
        delays=flight.delays[kept],
        pairs=flight.pairs[kept],
        times=flight.times[kept],
        speed=flight.speed,
    )
    true = np.column_stack([np.interp(tracks.time, flight.times, axis) for axis in flight.positions.T])
    apart, paused, spread = tracks.position - torch.from_numpy(true), tracks.spare == 0, tracks.covariance[:, 0, 0]

    assert torch.allclose(tracks.time.diff(), torch.tensor(0.1).double())
    assert tracks.ok.all()
    assert paused.sum() == 9
    assert spread[paused].max() > 2 * spread.median()
    assert apart.square().sum(1).mean().sqrt() < 0.12
    assert_honest(apart, tracks.covariance)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({}, "Give one of"),
        ({"arrivals": np.zeros(7)}, "a row for each event"),
        ({"arrivals": pings(np.zeros(20), loop(np.arange(20.0)))}, "one running clock"),
        ({"delays": np.zeros((5, 21))}, "Give times"),
        ({"delays": np.zeros(5), "times": np.arange(5.0), "pairs": [(0, 1)]}, "one for each delay"),
        ({"delays": np.zeros(5), "times": np.arange(4.0)}, "one for each event"),
        ({"delays": np.zeros(2), "times": [0, np.nan], "pairs": [(0, 1)] * 2}, "finite seconds"),
        ({"arrivals": np.eye(2, 7), "tags": ["a", "b"]}, "tags must be"),
        ({"arrivals": np.eye(2, 7), "sources": 0}, "sources must be"),
        ({"signals": np.zeros((900, 7)), "sample_rate": 8000}, "Transpose"),
        ({"signals": np.zeros((7, 900))}, "sample_rate must be"),
        ({"signals": np.zeros((7, 900)), "sample_rate": 8000, "band": (5000, 6000)}, "band"),
        ({"signals": np.zeros((7, 900)), "sample_rate": 8000, "window": 1e-4}, "too short"),
    ],
)
def test_a_wrong_call_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        track(SENSORS, speed=SPEED, **call)


def test_detours_that_last_for_seconds_widen_a_flight_s_error_bars():
    flight = simulate_flight(1, 30, obstacles=0.15)
    tracks = track(flight.sensors, delays=flight.delays, pairs=flight.pairs, times=flight.times, speed=flight.speed)
    truth = np.column_stack([np.interp(tracks.time, flight.times, axis) for axis in flight.positions.T])
    errors = (tracks.position.numpy() - truth) / tracks.covariance.diagonal(0, 1, 2).sqrt().numpy()
    assert 0.5 < errors[:, 2].std() < 1.4


def test_two_tags_with_one_code_are_two_paths():
    times = np.sort(np.random.default_rng(0).uniform(0, 400, 240))
    places = np.where((np.arange(240) % 2 > 0)[:, None], loop(times), loop(times, 3))
    tracks = track(SENSORS, arrivals=pings(times, places), tags=np.full(240, 7), speed=SPEED)
    assert tracks.ok.sum() > 200
    assert errors(tracks, places)[tracks.ok].max() < 2
