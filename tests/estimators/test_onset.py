import pytest
import torch

from tdoanet import estimate_delays
from tdoanet.estimators.onset import onset_envelopes

RATE = 12_000
TIME = torch.arange(2 * RATE) / RATE


def burst(start):
    return torch.randn(len(TIME)) * (start <= TIME) * (-(TIME - start).abs() / 0.03).exp()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_an_envelope_peaks_at_the_first_arrival_even_before_a_louder_echo(device):
    signal = burst(0.5) + 2 * burst(0.58) + 0.01 * torch.randn(len(TIME))
    envelopes, frame_rate = onset_envelopes(signal[None, None].to(device), RATE, None)
    assert float(envelopes.argmax()) / frame_rate == pytest.approx(0.5, abs=0.01)


def test_a_recorder_that_starts_late_has_no_onset_there():
    signal = torch.randn(len(TIME)) * (TIME > 0.7) + 0.3
    envelopes, frame_rate = onset_envelopes(signal[None, None], RATE, None)
    assert not envelopes[..., : round(0.69 * frame_rate)].any()
    assert 0 < envelopes.max() < 0.7


def test_only_onsets_inside_the_band_count():
    whistle = torch.sin(2 * torch.pi * 4000 * TIME) * ((TIME - 1) / 0.01).clamp(0, 1)
    signal = (whistle + 0.01 * torch.randn(len(TIME)))[None, None]
    assert onset_envelopes(signal, RATE, (3000, 5000))[0].max() > 2
    assert onset_envelopes(signal, RATE, (100, 2000))[0].max() < 1


@pytest.mark.parametrize("noise", [0.0, 0.02])
def test_unrelated_waveforms_give_the_delay_between_their_onsets(noise):
    signals = torch.stack([1000 * burst(0.9), burst(0.6)]) + noise * torch.randn(2, len(TIME)) * torch.tensor(
        [[1000], [1]]
    )
    delays = estimate_delays(signals, RATE, method="onset")
    assert float(delays.delay) == pytest.approx(0.3, abs=0.003)
    assert not delays.valid  # one coincidence of two onsets could be any two sounds


def test_more_sensors_or_more_sounds_make_onsets_valid():
    three = torch.stack([burst(0.9), burst(0.6), burst(0.7)])
    twice = torch.stack([burst(0.5) + burst(1.5), burst(0.2) + burst(1.2)])
    for signals in (three, twice):
        assert estimate_delays(signals + 0.02 * torch.randn(signals.shape), RATE, method="onset").valid.all()
