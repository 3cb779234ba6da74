"""The classical methods against independent references, and what sets each apart."""

import numpy as np
import pytest
import scipy.signal
import torch

from tdoanet import estimate_delays
from tdoanet.estimators import aed


def response(signals, method, max_delay=60):
    return estimate_delays(signals, 1, method=method, max_delay=max_delay, response=True).response[0].numpy()


def likeness(first, second):
    return np.corrcoef(first, second)[0, 1]


def test_xcorr_and_unbiased_match_scipy(planted):
    signals = planted(samples=200, snr=0).numpy()
    reference = scipy.signal.correlate(*(signals - signals.mean(-1, keepdims=True)))[199 - 60 : 199 + 61]
    assert likeness(response(signals, "xcorr"), reference) > 0.995
    assert likeness(response(signals, "unbiased"), reference / (200 - np.abs(np.arange(-60, 61)))) > 0.995


def test_phat_matches_pyroomacoustics(planted):
    localization = pytest.importorskip("pyroomacoustics.experimental.localization")
    for seed in range(5):
        signals = planted((7.3 * seed - 11, 0), 2048, 5, seed=seed).numpy()
        reference = localization.tdoa(*signals, phat=True)
        assert estimate_delays(signals, 1, method="phat").delay.item() == pytest.approx(reference, abs=0.51)


@pytest.mark.parametrize("method", ["scot", "roth"])
def test_smoothed_weightings_match_welch_spectra(planted, method):
    signals = planted(samples=8192, snr=5).numpy()
    signals[0] = scipy.signal.lfilter([1], [1, -0.8], signals[0])
    _, cross = scipy.signal.csd(signals[1], signals[0], nperseg=512, detrend=False)
    _, powers = scipy.signal.welch(signals, nperseg=512, detrend=False)
    weights = 1 / (np.sqrt(powers.prod(0)) if method == "scot" else powers[0])
    assert likeness(response(signals, method), np.roll(np.fft.irfft(cross * weights), 60)[:121]) > 0.98


def test_scot_is_more_than_phat(planted):
    signals = planted(samples=1024, snr=-8, batch=(300,))
    scot, phat = ((estimate_delays(signals, 1, method=name).delay - 15).abs() < 1 for name in ("scot", "phat"))
    assert scot.float().mean() > phat.float().mean() + 0.1


def test_ml_follows_the_coherent_band_and_not_the_loud_one(planted):
    signals = planted(band=(0.3, 0.35), snr=10, batch=(20,))
    signals = signals + 30 * torch.cat([planted((0,), band=(0.02, 0.1), batch=(20,), seed=seed) for seed in (1, 2)], 1)
    errors = {name: (estimate_delays(signals, 1, method=name).delay - 15).abs() for name in ("ml", "xcorr", "phat")}
    assert errors["ml"].max() < 0.05
    assert errors["xcorr"].median() > 5
    assert errors["phat"].median() > 5 * errors["ml"].median()


def test_aed_equals_the_loop_over_samples(planted):
    signals, reach = planted((3, 0), 1100, 10), 9
    taps = 2 * reach + 1
    padded = np.pad(
        (signals / (taps * signals.square().mean(-1, keepdim=True)).sqrt()).numpy(), ((0, 0), (reach, reach))
    )
    filters = np.eye(2 * taps)[reach]
    for start in range(1100):
        stacked = padded[:, start : start + taps].ravel()
        filters = filters - aed.STEP / (stacked @ stacked + 2) * (stacked @ filters) * stacked
        filters /= np.linalg.norm(filters)
    np.testing.assert_allclose(aed.eigenvector(signals[None], reach).flatten(), filters, atol=1e-10)


def test_aed_finds_the_direct_path_of_a_convolutive_mixture():
    """A coloured source and close echoes pull plain correlation off the direct sound."""
    random = np.random.default_rng(0)
    filters = np.zeros((2, 40))
    filters[0, [12, 16, 21, 30]] = 1, 0.7, 0.6, 0.4
    filters[1, [0, 13, 25]] = 1, -0.5, 0.3
    source = scipy.signal.lfilter([1], [1, -0.95], random.standard_normal(40_000))
    signals = np.stack([scipy.signal.lfilter(taps, 1, source) for taps in filters]) + 0.02 * random.standard_normal(
        (2, 40_000)
    )
    found = {name: estimate_delays(signals, 1, method=name, max_delay=40).delay.item() for name in ("aed", "xcorr")}
    assert found["aed"] == pytest.approx(12, abs=0.3)
    assert abs(found["xcorr"] - 12) > 2


@pytest.mark.parametrize("method", ["phat", "scot", "ml"])
@pytest.mark.parametrize(("iq", "snr"), [(False, 0), (True, -5)])
def test_std_holds_for_a_weak_source_in_part_of_the_band(planted, method, iq, snr):
    signals = planted((7.3, 0), 2048, snr, band=(0, 0.1), iq=iq, batch=(60,))
    delays = estimate_delays(signals, 1, method=method, max_delay=25)
    assert 0.5 < ((delays.delay - 7.3) / delays.std)[delays.valid].abs().quantile(0.9) < 2.5
