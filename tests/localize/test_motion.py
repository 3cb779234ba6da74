"""Callers that move while they call, and second sources among echoes."""

import numpy as np
import pytest
from scipy.signal import resample_poly

from tdoanet import Reason, locate_calls, track

FIELD = 30.0 * np.indices((3, 3)).reshape(2, -1).T + np.random.default_rng(0).normal(0, 3, (9, 2))
FRAME = np.array([[-1, 0, 0.6], [1, 0, 0.7], [-1, 0, 2.5], [1, 0, 2.6], [0, 0, 1.5], [-0.6, 1.5, 1], [0.7, 1.4, 2]])


def heard(sensors, rate, seconds, sound, start, place, velocity):
    """With the exact Doppler shift."""
    fine = resample_poly(sound, 8, 1)
    sent = start + np.arange(len(fine)) / rate / 8
    distances = np.linalg.norm(place + np.outer(sent - start, velocity) - sensors[:, None], axis=2)
    now = np.arange(round(seconds * rate)) / rate
    return np.stack([np.interp(now, sent + own / 343, fine, 0, 0) / own[0] for own in distances])


def noisy(signals, level):
    return signals + np.random.default_rng(1).normal(0, level, signals.shape)


def bat_call():
    time = np.arange(1500) / 250_000
    return np.sin(2 * np.pi * np.cumsum(46e3 + 35e3 * np.exp(-time / 0.0009)) / 250_000) * np.hanning(1500) ** 0.5


@pytest.mark.parametrize(("speed", "reason"), [(0, Reason.NONE), (10, Reason.MOVING)])
def test_a_long_call_on_the_wing_is_not_one_point(speed, reason):
    sound = np.random.default_rng(2).normal(size=16_000)
    signals = noisy(heard(FIELD, 16_000, 2.5, sound, 0.5, [20, 25], [0.8 * speed, 0.6 * speed]), 0.002)
    assert locate_calls(signals, 16_000, FIELD, speed=343, spans=[[0.5, 1.6]]).reason.tolist() == [reason]


def test_a_bat_s_doppler_shift_is_within_its_error_bar():
    place = np.array([2, 5, 3])
    signals = noisy(heard(FRAME, 250_000, 0.3, bat_call(), 0.1, place, [5, 0, 0]), 0.002)
    calls = locate_calls(signals, 250_000, FRAME, speed=343)
    error = calls.position[0].numpy() - place
    assert calls.ok.tolist() == [True]
    assert 0.02 < abs(error[0]) < 2 * calls.covariance[0, 0, 0].sqrt() < 0.5


def test_two_bats_are_two_tracks_though_one_is_fainter_everywhere():
    starts, bats = 0.1 * np.arange(1, 7), [([2, 4, 3], 1, 0), ([-3, 6, 4], 0.4, [0.03, 0.06, 0.04, 0.07, 0.035, 0.05])]
    signals = sum(
        level * heard(FRAME, 250_000, 0.8, bat_call(), start, np.add(place, [2 * start, 0, 0]), [2, 0, 0])
        for place, level, lags in bats
        for start in starts + lags
    )
    tracks = track(FRAME, signals=noisy(signals, 0.002), sample_rate=250_000, speed=343)
    for number, (place, *_) in enumerate(bats, 1):
        own = tracks[tracks.track == number]
        assert len(own) == 6
        assert np.abs(own.position.numpy() - place - np.outer(own.time, [2, 0, 0])).max() < 0.3
