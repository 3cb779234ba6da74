"""Inputs on which delay estimators often go wrong, under default settings."""

import math

import numpy as np
import pytest
import torch

from tdoanet import estimate_delays
from tdoanet.estimators import METHODS

RATE = 16_000


def lags(signals, rate=RATE, **options):
    return estimate_delays(signals, rate, **options).delay * rate


@pytest.mark.parametrize("method", METHODS)
def test_a_later_first_channel_gives_a_positive_delay(planted, method):
    assert lags(planted(), method=method).item() == pytest.approx(15, abs=8 if method == "onset" else 0.2)


def test_a_constant_offset_is_no_signal(planted):
    assert lags(planted() + 50).item() == pytest.approx(15, abs=0.01)


@pytest.mark.parametrize("method", ["auto", "phat", "scot", "roth", "ml", "neural"])
def test_the_band_applies_after_whitening(planted, method):
    signals = planted(band=(0, 0.125)) + 0.01 * planted((0, 0), band=(0.125, 0.5), seed=1)
    assert lags(signals, band=(0, 2000), method=method).item() == pytest.approx(15, abs=0.3)


@pytest.mark.parametrize("band", [(0, 0.05), (0.2, 0.25), (0.45, 0.5), (0.178, 0.197)])
def test_empty_bins_do_not_outvote_a_narrow_source(planted, band):
    assert (lags(planted(band=band, snr=30, batch=(8,))) - 15).abs().max() < 0.05


@pytest.mark.parametrize("snr", [6, -3])
def test_zero_padding_is_no_sound(planted, snr):
    signals = torch.nn.functional.pad(planted(snr=snr, batch=(10,)), (300, 500))
    assert (lags(signals, max_delay=0.005) - 15).abs().max() < 0.5


def test_a_delay_near_the_window_length_does_not_wrap(planted):
    delays = estimate_delays(planted((800, 0), 1000, batch=(12,)), RATE)
    assert (delays.delay * RATE - 800).abs().max() < 0.1
    assert delays.valid.all()


@pytest.mark.parametrize("method", ["auto", "phat", "xcorr", "aed", "neural"])
def test_delays_on_the_limit_keep_their_sign(planted, method):
    found = lags(planted([(15, 0), (0, 15)]), max_delay=15 / RATE, method=method)
    assert found[:, 0].tolist() == pytest.approx([15, -15], abs=0.15)


@pytest.mark.parametrize("method", ["auto", "phat", "ml", "aed", "neural"])
def test_an_inverted_channel_is_reported(planted, method):
    delays = estimate_delays(planted((15, 0, 0)) * torch.tensor([[-1], [1], [1]]), RATE, method=method, max_delay=0.01)
    assert (delays.delay * RATE).tolist() == pytest.approx([15, 15, 0], abs=0.15)
    assert delays.polarity.tolist() == [-1, -1, 1]


@pytest.mark.parametrize("method", ["auto", "xcorr", "phat", "scot", "roth", "ml", "aed"])
def test_a_fraction_of_a_sample_has_no_bias(planted, method):
    assert lags(planted((0.3, 0)), method=method, max_delay=0.01).item() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("width", [4, 12])
@pytest.mark.parametrize("noise", [0.001, 0.03, 0.1])
def test_a_click_gets_the_right_carrier_cycle_or_a_std_that_says_so(noise, width):
    generator = torch.Generator().manual_seed(0)
    truth = 15 + torch.rand(60, 1, generator=generator, dtype=torch.float64)
    time = torch.arange(4096) - 2000 - torch.stack([truth, 0 * truth], 1)
    clicks = (-((time / width) ** 2) / 2).exp() * torch.cos(2 * math.pi * 130 / 384 * time)
    delays = estimate_delays(clicks + noise * torch.randn(60, 2, 4096, generator=generator), 384_000, max_delay=2e-4)
    error, std = (delays.delay * 384_000 - truth).abs(), delays.std * 384_000
    right = error < 0.5
    assert right.all() or noise > 0.001
    assert (right | (error < 4 * std) | ~delays.valid).float().mean() >= 0.95


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fault", [0.0, 7.0, math.nan, math.inf])
def test_a_dead_channel_spoils_only_its_own_pairs(planted, method, fault):
    signals = planted((15, 0, 4), 2048)
    sound = estimate_delays(signals[:2], RATE, method=method, max_delay=0.003)
    signals[2, slice(None) if math.isfinite(fault) else 100] = fault
    delays = estimate_delays(signals, RATE, method=method, max_delay=0.003)
    assert delays.delay[1:].isnan().all()
    assert not delays.valid[1:].any()
    assert not delays.confidence[1:].any()
    torch.testing.assert_close(delays.delay[:1], sound.delay, atol=1e-3 / RATE, rtol=0)
    assert delays.valid[0] == sound.valid[0]


@pytest.mark.parametrize("method", ["auto", "xcorr", "phat", "scot", "ml", "aed", "neural"])
@pytest.mark.parametrize("max_delay", [0.002, 0.03])
def test_unrelated_noises_are_not_valid(method, max_delay):
    noises = torch.randn(60, 2, 2048, generator=torch.Generator().manual_seed(0))
    delays = estimate_delays(noises, RATE, method=method, max_delay=max_delay)
    assert delays.valid.sum() <= 1
    assert delays.confidence.mean() < 0.2
    assert delays.delay.isfinite().all()


@pytest.mark.parametrize("snr", [60, -3])
@pytest.mark.parametrize("gains", [(1e-8, 1e-8), (1e8, 1e8), (1000, 1), (1e-20, 1e20)])
def test_levels_change_nothing(planted, gains, snr):
    signals = planted(snr=snr).float()
    assert lags(signals * torch.tensor(gains)[:, None]).item() == pytest.approx(lags(signals).item(), abs=1e-3)


@pytest.mark.parametrize("method", ["auto", "ncc", "phat", "ml"])
def test_iq_may_have_any_complex_gains(planted, method):
    signals = planted((15.4, 0), iq=True, snr=20) * torch.tensor([[3 - 4j], [-0.01j]])
    delays = estimate_delays(signals, RATE, method=method)
    assert delays.delay.item() * RATE == pytest.approx(15.4, abs=0.02)
    assert delays.valid.item()


def test_an_iq_band_tells_negative_from_positive_frequencies(planted):
    def sideband(delay, cycles, seed):
        return planted((delay, 0), iq=True, band=(0, 0.1), seed=seed) * torch.exp(
            2j * math.pi * cycles * torch.arange(4096)
        )

    signals = sideband(15, -0.25, 0) + sideband(-40, 0.25, 1)
    assert lags(signals, band=(-6000, -2000)).item() == pytest.approx(15, abs=0.05)
    assert lags(signals, band=(2000, 6000)).item() == pytest.approx(-40, abs=0.05)


@pytest.mark.parametrize("samples", [100, 10**7])
def test_samples_before_sensors_are_refused(samples):
    with pytest.raises(ValueError, match="transpose"):
        estimate_delays(np.zeros((samples, 2), np.int8), RATE)


@pytest.mark.parametrize("method", METHODS)
def test_an_empty_batch_gives_an_empty_result(method):
    delays = estimate_delays(np.zeros((0, 3, 4096)), RATE, method=method, response=True)
    assert delays.delay.shape == delays.valid.shape == delays.response.shape[:-1] == (0, 3)
