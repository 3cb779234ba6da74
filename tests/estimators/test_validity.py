"""`valid` is false for what only looks like one delay, and stays true for what is one."""

import pytest
import torch

from tdoanet import estimate_delays
from tdoanet.estimators import METHODS
from tdoanet.estimators.response import Peak
from tdoanet.estimators.validity import closes_loops
from tdoanet.geometry import all_pairs

RATE, SAMPLES, LIMIT = 16_000, 6000, 0.005
WAVEFORM_METHODS = ["auto", "neural", "xcorr", "phat", "scot", "ml"]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def claps(decays, start, seed):
    time = torch.arange(SAMPLES) - start
    return noise(len(decays), SAMPLES, seed=seed) * (time >= 0) * (-time.abs() / decays[:, None]).exp()


def heard(first, second):
    return torch.stack([first, second], 1) + 0.003 * noise(len(first), 2, SAMPLES, seed=9)


@pytest.mark.parametrize("method", [*WAVEFORM_METHODS, "onset"])
def test_unrelated_claps_are_not_valid(method):
    decays = torch.linspace(40, 300, 20)
    signals = heard(claps(decays, 2030, 1), claps(decays.flip(0), 2000, 2))
    delays = estimate_delays(signals, RATE, method=method, max_delay=LIMIT, response=True)
    assert delays.valid.sum() <= 1
    assert method == "onset" or delays.evidence.amax(-1).quantile(0.9) < 11


@pytest.mark.parametrize("method", [*WAVEFORM_METHODS, "onset"])
def test_one_clap_or_click_heard_twice_is_valid(method):
    sound = claps(torch.logspace(0, 2.5, 12), 2000, 1)
    echoed = sound.roll(30, -1) + 0.5 * sound.roll(190, -1) - 0.4 * sound.roll(333, -1)
    delays = estimate_delays(heard(echoed, sound), RATE, method=method, max_delay=LIMIT, response=True)
    assert delays.valid.all()
    assert delays.evidence.amax(-1).min() > 11 or method == "neural"


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("onset", "aed")])
@pytest.mark.parametrize("steps", [2, 12], ids=["jump", "drift"])
def test_a_delay_that_changes_is_not_valid(planted, method, steps):
    lags = torch.linspace(10, 21, steps)
    pieces = planted(torch.stack([lags, 0 * lags], -1), SAMPLES, 15).chunk(steps, -1)
    signals = torch.cat([piece[index] for index, piece in enumerate(pieces)], -1)
    assert not estimate_delays(signals, RATE, method=method, max_delay=LIMIT).valid.item()
    assert estimate_delays(signals, RATE, method=method, max_delay=LIMIT, strict=False).valid.item() or steps > 2


@pytest.mark.parametrize("method", WAVEFORM_METHODS)
def test_an_echo_a_second_source_or_a_pause_is_no_drift(planted, method):
    sound = planted((15, 0), SAMPLES, 15, batch=(4,))
    second = 0.7 * planted((-40, 0), SAMPLES, batch=(4,), seed=1)
    paused = sound * (torch.arange(SAMPLES) < 2500) + 0.3 * noise(4, 2, SAMPLES)
    signals = torch.cat([sound + 0.7 * planted((47, 90), SAMPLES, batch=(4,)), sound + second, paused])
    assert estimate_delays(signals, RATE, method=method, max_delay=LIMIT).valid.all()


@pytest.mark.parametrize("method", [*WAVEFORM_METHODS, "aed"])
def test_pairs_that_each_share_their_own_sound_are_not_valid(planted, method):
    signals = torch.zeros(3, SAMPLES)
    for seed, pair in enumerate(([0, 1], [0, 2], [1, 2])):
        signals[pair] += planted((20, 0), SAMPLES, seed=seed).float()
    assert estimate_delays(signals, RATE, method=method, max_delay=LIMIT, strict=False).valid.all()
    assert not estimate_delays(signals, RATE, method=method, max_delay=LIMIT).valid.any()


@pytest.mark.parametrize("sensors", [4, 5, 9, 40])
def test_one_wrong_pair_takes_no_others_with_it(sensors):
    pairs = all_pairs(sensors)
    pairs = pairs.where(noise(len(pairs), 1) > 0, pairs.flip(-1))
    wrong = torch.eye(len(pairs), dtype=torch.bool)[:20]
    delay = -(50 * noise(sensors).double())[pairs].diff()[:, 0] + 7 * wrong
    ones = torch.ones_like(delay)
    peak = Peak(delay, 0.1 * ones, 0.99 * ones, ones, ones.bool(), ones.bool())
    assert torch.equal(closes_loops(peak, pairs, sensors, 1.0), ~wrong)


@pytest.mark.parametrize("method", ["auto", "phat", "scot", "roth", "ml"])
def test_an_empty_band_relates_no_channels(method):
    upsampled = torch.fft.irfft(torch.fft.rfft(noise(40, 2, 4000)), 6000)[..., 1000:2500]
    assert estimate_delays(upsampled, 24_000, method=method, max_delay=0.002).valid.sum() <= 4
