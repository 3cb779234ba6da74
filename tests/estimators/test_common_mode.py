"""What reaches the channels by wire is set aside, and a sound that reaches them nearly at once is not."""

import math

import pytest
import torch

from tdoanet import estimate_delays
from tdoanet.estimators import common_mode
from tdoanet.estimators.common_mode import remove_common_mode

RATE, SAMPLES = 16_000, 12_000
ARRIVALS = torch.tensor([0, 140.3, -95.6, 61.2, 300])
WIDE = 0.03  # s to cross the array
GAINS = torch.tensor([[1.0], [0.4], [-1.5], [0.8], [2.0]])


def noise(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def click():
    return torch.zeros(SAMPLES).index_put((torch.tensor([5000, 5001]),), torch.tensor([300.0, -200]))


def buzz():
    harmonics = torch.arange(1, 120)[:, None]
    return (0.3 * torch.sin(2 * math.pi * 50.02 / RATE * harmonics * torch.arange(SAMPLES) + harmonics**2)).sum(0)


FAULTS = {
    "noise": lambda x: x + 0.3 * noise(SAMPLES),
    "loud noise with gains": lambda x: x + 3 * GAINS * noise(SAMPLES),
    "noise on three": lambda x: x + torch.tensor([[1], [0], [1], [1], [0]]) * noise(SAMPLES),
    "click": lambda x: x + GAINS * click(),
    "buzz": lambda x: x + GAINS * buzz(),
    "crosstalk": lambda x: x + torch.tensor([[30], [3], [3], [3], [3]]) * x[0],
}


def cleaned(signals, crossing=WIDE, broadside=False):
    return remove_common_mode(signals[None], RATE, crossing, broadside)[0]


def errors(signals, arrivals=ARRIVALS):
    delays = estimate_delays(signals, RATE, method="scot", max_delay=WIDE)
    return (delays.delay * RATE + arrivals[delays.pairs].diff()[:, 0]).abs()


@pytest.mark.parametrize("fault", FAULTS)
def test_the_source_under_an_interferer_is_found(planted, fault, device):
    signals = FAULTS[fault](planted(ARRIVALS, SAMPLES, 25, band=(0.01, 0.15))).to(device)
    assert errors(signals.cpu()).max() > 50
    assert errors(cleaned(signals).cpu()).max() < 1.5


@pytest.mark.parametrize("fault", FAULTS)
def test_an_interferer_alone_leaves_unrelated_channels(fault):
    signals = FAULTS[fault](0.1 * noise(5, SAMPLES, seed=2))
    assert estimate_delays(signals, RATE, method="scot", max_delay=WIDE).valid.sum() >= 3
    assert not estimate_delays(cleaned(signals), RATE, method="scot", max_delay=WIDE).valid.any()


@pytest.mark.parametrize(
    "arrivals",
    [ARRIVALS, (0.3, -0.3, 0.6, -0.5), (0, 0, 80, 80), (0, 0, 0, 33)],
    ids=["anywhere", "a centimetre off centre", "on a line of symmetry", "on a ring's axis"],
)
def test_a_sound_is_left_alone(planted, arrivals):
    signals = planted(arrivals, SAMPLES, 20, batch=(2,))
    assert remove_common_mode(signals, RATE, WIDE) is signals


def test_a_sound_at_the_very_centre_is_known_by_its_echoes(planted):
    echoes = 30 + 500 * torch.rand(6, 4, generator=torch.Generator().manual_seed(0))
    signals = planted((0,) * 4, SAMPLES, 20) + 0.3 * sum(planted(late, SAMPLES, 100) for late in echoes)
    assert torch.equal(cleaned(signals), signals)


@pytest.mark.parametrize(("crossing", "broadside"), [(3e-4, False), (WIDE, True)])
def test_a_lone_sound_may_be_broadside(planted, crossing, broadside):
    signals = planted((0,) * 4, SAMPLES, 30)
    assert torch.equal(cleaned(signals, crossing, broadside), signals)


def test_a_compact_array_finds_a_talker_over_common_noise(planted):
    arrivals, talking = torch.tensor([0, 1.5, 3, 1.2]), (torch.arange(SAMPLES) / 600).sin().relu().square()
    sound = planted(arrivals, SAMPLES, 100, band=(0.01, 0.2)) * talking
    signals = sound + 0.01 * noise(4, SAMPLES, seed=2) + 0.2 * noise(SAMPLES)
    assert errors(signals, arrivals).max() > 2
    assert errors(cleaned(signals, 3e-4), arrivals).max() < 0.4


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_copies_of_a_track_are_silenced(planted, dtype):
    signals = (1000 * planted(ARRIVALS, SAMPLES, 20)).to(dtype)
    signals[3] = (-0.37 * signals[1]).to(dtype)
    result = cleaned(signals)
    assert not result[[1, 3]].any()
    assert torch.equal(result[[0, 2, 4]], signals[[0, 2, 4]].float())


def test_dead_channels_silence_and_other_rows_stay_as_they_are(planted):
    sound = planted(ARRIVALS, SAMPLES, 25, band=(0.01, 0.15))
    signals = torch.stack([sound, FAULTS["noise"](sound) + 50])
    signals[1, :, :3000], signals[1, 4, 5000] = 0, math.nan
    before, state = signals.clone(), torch.get_rng_state()
    result = remove_common_mode(signals, RATE, torch.full((2, 1, 1), WIDE))
    torch.testing.assert_close(signals, before, equal_nan=True, atol=0, rtol=0)
    torch.testing.assert_close(result[1, 4], signals[1, 4], equal_nan=True, atol=0, rtol=0)
    assert torch.equal(result[0], sound)
    assert not result[1, :, :2900].any()
    assert errors(result[1, :4, 3100:]).max() < 1.5
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("max_delay", [None, WIDE])
def test_auto_cancels_common_noise_unless_told_to_keep_it(planted, max_delay):
    signals = FAULTS["noise"](planted(ARRIVALS[:3], SAMPLES, 25, band=(0.01, 0.15)))
    found, kept = (estimate_delays(signals, RATE, max_delay=max_delay, keep_common=keep) for keep in (False, True))
    assert (found.delay * RATE).tolist() == pytest.approx([-140.3, 95.6, 235.9], abs=0.3)
    # Left in, it takes over the correlation. The network looks past it as it does for a lone pair.
    alone = estimate_delays(signals[:2], RATE, max_delay=max_delay)
    assert kept.std[0].item() == pytest.approx(alone.std.item(), rel=0.01)
    assert found.std[0].item() != pytest.approx(alone.std.item(), rel=0.01)
    assert (estimate_delays(signals, RATE, method="ml", max_delay=max_delay).delay * RATE).abs().max() < 0.3


def test_identical_channels_have_a_delay_of_zero():
    delays = estimate_delays(noise(SAMPLES).expand(3, -1), RATE)
    assert delays.valid.all()
    assert (delays.delay * RATE).abs().max() < 0.01


def test_a_long_recording_is_cleaned_piece_by_piece(planted, monkeypatch):
    monkeypatch.setattr(common_mode, "LONGEST", 5000)
    signals = FAULTS["noise"](planted(ARRIVALS, SAMPLES, 25, band=(0.01, 0.15)))
    assert errors(cleaned(signals)).max() < 1.5


def test_gradients_pass_through(planted):
    signals = FAULTS["noise"](planted(ARRIVALS, SAMPLES, 25, band=(0.01, 0.15))).requires_grad_()
    errors(cleaned(signals)).sum().backward()
    assert signals.grad.isfinite().all()
    assert signals.grad.any()


def test_in_a_large_array_a_few_equal_arrivals_are_no_wire_but_one_recorders_channels_are(planted):
    arrivals = 400 * torch.rand(64, generator=torch.Generator().manual_seed(0))
    sound = planted(arrivals, SAMPLES, 25)
    for wired, is_cancelled in ((4, False), (8, True)):
        signals = sound + (torch.arange(64) < wired)[:, None] * noise(SAMPLES)
        assert (cleaned(signals) != signals).any(1).sum() == wired * is_cancelled


def test_sound_from_all_sides_is_no_wire_between_the_close_sensors_of_two_rings():
    turns = torch.arange(8) * torch.pi / 4
    ring = 0.1 * torch.column_stack([turns.cos(), turns.sin()])
    sensors, hertz = torch.cat([ring, ring + 0.6]), torch.fft.rfftfreq(4000, 1 / RATE)
    seconds = torch.cdist(sensors, sensors).double() / 343
    mixing = torch.linalg.cholesky(torch.sinc(2 * hertz[:, None, None] * seconds) + 0.01 * torch.eye(16))
    spectra = torch.view_as_complex((mixing @ noise(len(hertz), 16, 8)).unflatten(-1, (4, 2)))
    signals = torch.fft.irfft(spectra.permute(2, 1, 0) * (hertz < 3000))
    assert remove_common_mode(signals, RATE, seconds) is signals
