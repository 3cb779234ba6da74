"""Mistuned radio receivers."""

import math

import pytest
import torch

from tdoanet import estimate_delays

RATE, SAMPLES, LIMIT = 250_000, 8192, 1e-4
TIME = torch.arange(SAMPLES, dtype=torch.float64) / RATE
ARRIVALS = torch.tensor([0, 7.3, -11.6, 2.2], dtype=torch.float64)
OFFSETS = torch.tensor([9900, -9900, 13.7, 4000], dtype=torch.float64)


def noise(*shape, seed=1):
    return torch.randn(*shape, dtype=torch.complex128, generator=torch.Generator().manual_seed(seed))


def mistuned(signals, offsets=OFFSETS):
    return signals * torch.exp(2j * math.pi * offsets[:, None] * TIME)


def differences(values, delays):
    return -values[delays.pairs.cpu()].diff()[:, 0]


@pytest.mark.parametrize("method", ["auto", "ncc", "phat"])
@pytest.mark.parametrize("max_delay", [LIMIT, None])
def test_offsets_are_found_with_the_delays(planted, method, max_delay, device):
    signals = mistuned(planted(ARRIVALS, SAMPLES, 15, band=(0, 0.3), iq=True, batch=(2,))) + 3 - 2j
    delays = estimate_delays(signals.to(device), RATE, method=method, max_delay=max_delay)
    assert delays.valid.all()
    assert (delays.delay.cpu() * RATE - differences(ARRIVALS, delays).cpu()).abs().max() < 0.05
    assert (delays.frequency_offset.cpu() - differences(OFFSETS, delays)).abs().max() < 0.5


@pytest.mark.parametrize(("snr", "band"), [(15, 0.02), (15, 0.25), (-8, 0.5), (-10, 0.1)])
def test_mistuning_costs_no_accuracy(planted, snr, band):
    signals = planted(ARRIVALS, SAMPLES, snr, band=(0, band), iq=True, batch=(8,))
    tuned, found = (
        estimate_delays(signals, RATE, max_delay=LIMIT, max_offset=0),
        estimate_delays(mistuned(signals), RATE, max_delay=LIMIT),
    )
    errors = [(delays.delay * RATE - differences(ARRIVALS, delays)).square().mean().sqrt() for delays in (tuned, found)]
    assert found.valid.sum() >= 0.9 * tuned.valid.sum() > 35
    assert errors[1] < 1.3 * errors[0]


def test_a_centre_frequency_widens_the_search(planted):
    offsets = torch.tensor([45_000.0, -40_000])
    signals = mistuned(planted((7.3, 0), SAMPLES, 15, band=(0, 0.1), iq=True), offsets)
    assert not estimate_delays(signals, RATE, max_delay=LIMIT).valid.item()
    delays = estimate_delays(signals, RATE, max_delay=LIMIT, centre_frequency=1.09e9)
    assert delays.valid.item()
    assert delays.frequency_offset.item() == pytest.approx(85_000, abs=1)


@pytest.mark.parametrize("fault", [None, 1 + 2j, math.nan])
def test_a_receiver_that_hears_nothing_spoils_only_its_own_pairs(planted, fault):
    signals = mistuned(planted(ARRIVALS, SAMPLES, 10, iq=True))
    signals[0] = noise(SAMPLES) if fault is None else fault
    delays = estimate_delays(signals, RATE, max_delay=LIMIT)
    assert delays.valid.tolist() == [False] * 3 + [True] * 3
    assert delays.frequency_offset[:3].isnan().all()
    assert (delays.frequency_offset - differences(OFFSETS, delays))[3:].abs().max() < 0.5


def spurs(batch):
    """A wandering spike at 0 Hz, and a tone of each receiver's own."""
    wander = noise(batch, 4, SAMPLES, seed=2).cumsum(-1) / math.sqrt(SAMPLES)
    return 5 + wander + mistuned(torch.ones(SAMPLES), torch.tensor([30_100.0, 31_000, 27_350, 36_000]))


@pytest.mark.parametrize("method", ["auto", "ncc", "phat"])
def test_spikes_and_spurs_are_no_source(method):
    delays = estimate_delays(noise(4, 4, SAMPLES) + spurs(4), RATE, method=method, max_delay=LIMIT)
    assert not delays.valid.any()
    assert delays.frequency_offset.isnan().all()


def test_a_source_is_found_among_spikes_and_spurs(planted):
    signals = mistuned(planted(ARRIVALS, SAMPLES, 10, band=(0, 0.3), iq=True, batch=(4,))) + spurs(4)
    delays = estimate_delays(signals, RATE, max_delay=LIMIT)
    assert delays.valid.all()
    assert (delays.delay * RATE - differences(ARRIVALS, delays)).abs().max() < 0.05


@pytest.mark.parametrize("sweep", [0, 2_000, 20_000, 200_000])
@pytest.mark.parametrize("max_delay", [LIMIT, None])
def test_a_sweep_or_a_tone_cannot_tell_delay_from_offset(sweep, max_delay):
    time = TIME - ARRIVALS[:, None] / RATE - TIME.mean()
    signals = torch.exp(2j * math.pi * (1000 * time + sweep / TIME[-1] * time.square() / 2)) + 0.1 * noise(4, SAMPLES)
    delays = estimate_delays(mistuned(signals, OFFSETS / 50), RATE, max_delay=max_delay, response=True)
    assert not delays.valid.any()
    assert delays.evidence.max() < 10
    if sweep > 2_000:
        assert estimate_delays(signals, RATE, max_delay=max_delay, max_offset=0).valid.all()


def test_a_short_burst_in_a_long_window_is_found(planted):
    signals = 0.3 * noise(4, 100_000)
    signals[:, 70_000 : 70_000 + SAMPLES] += mistuned(planted(ARRIVALS, SAMPLES, iq=True))
    delays = estimate_delays(signals, RATE, max_delay=LIMIT)
    assert delays.valid.all()
    assert (delays.frequency_offset - differences(OFFSETS, delays)).abs().max() < 1


def test_only_iq_has_offsets(planted):
    assert estimate_delays(planted(), RATE, method="phat").frequency_offset is None
    assert estimate_delays(noise(0, 3, 100), RATE).frequency_offset.shape == (0, 3)


@pytest.mark.parametrize("option", ["centre_frequency", "max_offset"])
def test_a_negative_frequency_is_refused(option):
    with pytest.raises(ValueError, match=f"{option} must be a positive"):
        estimate_delays(noise(2, 100), RATE, **{option: -1})
