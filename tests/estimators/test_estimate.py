"""What every method promises."""

import math
import pickle

import numpy as np
import pytest
import torch

from tdoanet import estimate_delays, load
from tdoanet.estimators import METHODS, estimate
from tdoanet.simulation.chirps import ChirpRecipe, chirp_pairs

RATE = 16_000
WAVEFORM_METHODS = [name for name in METHODS if name != "onset"]
FIELDS = ("delay", "std", "confidence", "polarity", "valid")


def assert_same(ours, theirs, pick=lambda field: field):
    torch.testing.assert_close(pick(ours.delay), theirs.delay, atol=2e-3 / RATE, rtol=0)
    for name in FIELDS[1:]:
        torch.testing.assert_close(pick(getattr(ours, name)), getattr(theirs, name), atol=1e-7, rtol=1e-2)


@pytest.mark.parametrize("method", WAVEFORM_METHODS)
def test_all_pairs_come_in_order_with_batch_axes(planted, method, device):
    arrivals = torch.tensor([3.5, -20.25, 11, 0])
    delays = estimate_delays(planted(arrivals, 2048, 20, batch=(2, 1)).to(device), RATE, method=method, max_delay=0.003)
    assert delays.pairs.tolist() == [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]]
    assert delays.delay.shape == (2, 1, 6)
    assert delays.delay.device.type == device.type
    assert (delays.delay.cpu() * RATE + arrivals[delays.pairs.cpu()].diff()[:, 0]).abs().max() < 0.1
    assert delays.valid.all()
    assert (delays.confidence > 0.95).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_equals_its_members(planted, method):
    signals = torch.stack([planted((9.3, 0, -4), 1500, snr, seed=snr + 20) for snr in (-20, -4, 5, 40)])
    together = estimate_delays(signals, RATE, method=method, max_delay=0.002)
    for index, member in enumerate(signals):
        assert_same(
            together,
            estimate_delays(member, RATE, method=method, max_delay=0.002),
            lambda field, index=index: field[index],
        )


@pytest.mark.parametrize("method", ["auto", "phat", "ml"])
def test_cutting_a_job_into_parts_changes_nothing(planted, method, monkeypatch):
    signals, options = planted((9.3, 0, -4, 1), 1024, 3, batch=(3,)), {"max_delay": 0.002, "response": True}
    whole = estimate_delays(signals, RATE, method=method, **options)
    monkeypatch.setattr(estimate, "PART_LAGS", 32)
    parts = estimate_delays(signals, RATE, method=method, **options)
    assert_same(parts, whole)
    torch.testing.assert_close(parts.evidence, whole.evidence, atol=0.01, rtol=0.01)
    torch.testing.assert_close(parts.near(whole.delay), whole.near(whole.delay), atol=1e-7, rtol=0)


@pytest.mark.parametrize("method", ["auto", "xcorr", "unbiased", "phat", "scot", "ml", "neural"])
def test_swapping_the_channels_negates_the_delay(planted, method):
    signals = planted((7.3, 0), 2048, -2, band=(0.01, 0.3), batch=(6,)) + 0.7 * planted(
        (-22, 5), 2048, batch=(6,), seed=1
    )
    delays = estimate_delays(signals, RATE, method=method, max_delay=0.004, pairs=[(0, 1), (1, 0)])
    assert delays.delay.sum(-1).abs().max() * RATE < 1e-4
    torch.testing.assert_close(*delays.confidence.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", WAVEFORM_METHODS)
def test_each_pair_keeps_to_its_own_limit(planted, method):
    signals = planted((40, 0)) + 0.7 * planted((-5, 0), seed=1)
    limits = torch.tensor([[50], [10]]) / RATE
    delays = estimate_delays(signals.expand(2, -1, -1), RATE, method=method, max_delay=limits, response=True)
    assert delays.delay[1].item() * RATE == pytest.approx(-5, abs=0.3)
    assert delays.evidence[0].isfinite().sum() >= 101
    assert (delays.evidence[1, 0].isfinite() == (delays.lags.abs() * RATE < 10.6)).all()


@pytest.mark.parametrize("method", ["auto", "phat", "xcorr", "neural"])
def test_the_response_peaks_at_the_delay(planted, method):
    delays = estimate_delays(planted(snr=0), RATE, method=method, max_delay=0.004, response=True)
    assert delays.lags[delays.response.argmax(-1)].item() * RATE == pytest.approx(15)
    assert delays.lags[delays.evidence.argmax(-1)].item() * RATE == pytest.approx(15)


def test_near_finds_a_lesser_peak(planted):
    signals = planted((40, 0)) + 0.5 * planted((-5.3, 0), seed=1)
    delay, std = estimate_delays(signals, RATE, method="phat", response=True).near(-4.7 / RATE)
    assert delay.item() * RATE == pytest.approx(-5.3, abs=0.15)
    assert 0 < std.item() * RATE < 0.15
    with pytest.raises(ValueError, match="response=True"):
        estimate_delays(signals, RATE, method="phat").near(0)


@pytest.mark.parametrize("snr", [0, 10, 25, 45])
@pytest.mark.parametrize("iq", [False, True])
def test_auto_is_near_the_cramer_rao_bound_and_knows_it(planted, snr, iq):
    delays = estimate_delays(planted((15.3, 0), 2048, snr, batch=(60,), iq=iq), RATE, max_delay=0.002)
    ratio = 10 ** (snr / 10)
    # Knapp and Carter's bound for white signals. IQ has twice the bins.
    bound = math.sqrt((1 + 2 * ratio) / ratio**2 * 3 / (math.pi**2 * 2048 * (1 + iq)))
    error = (delays.delay * RATE - 15.3).square().mean().sqrt()
    assert error < 1.4 * bound
    assert 0.65 < delays.std.median() * RATE / error < 1.5


@pytest.mark.parametrize("method", ["xcorr", "phat", "scot", "ml", "aed"])
def test_std_matches_the_scatter(planted, method):
    delays = estimate_delays(planted((15.3, 0), 2048, 0, batch=(100,)), RATE, method=method, max_delay=0.002)
    assert 0.7 < ((delays.delay - 15.3 / RATE) / delays.std).square().mean().sqrt() < 1.4


def test_confidence_tells_how_often_a_faint_peak_is_right(planted):
    delays = estimate_delays(planted(samples=1024, snr=-8, batch=(400,)), RATE, method="scot", max_delay=0.01)
    right, sure = (delays.delay * RATE - 15).abs() < 1, delays.confidence > 0.9
    assert right[sure].float().mean() > 0.97
    assert 0.2 < sure.float().mean() < right.float().mean() < 0.98
    assert right[delays.confidence < 0.2].float().mean() < 0.7


@pytest.mark.parametrize("method", ["auto", "phat", "ml", "xcorr", "neural"])
def test_a_long_recording_is_heard_to_its_last_sample(planted, method):
    signals = 0.003 * planted(samples=70_001, snr=-40)
    signals[:, -1500:] += planted((-31.5, 0), 1500, seed=1)
    assert estimate_delays(signals, RATE, method=method, max_delay=0.004).delay.item() * RATE == pytest.approx(
        -31.5, abs=0.1
    )


@pytest.mark.parametrize("method", WAVEFORM_METHODS)
def test_the_gradient_follows_a_shift_of_the_signal(planted, method):
    signals, nudge = planted((5.2, 0, 0), 1024, 5), 1e-4
    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    slope = (planted((5.2 + nudge, 0, 0), 1024, 5) - signals) / nudge
    dead = torch.tensor([[1], [1], [math.nan]])
    delays = estimate_delays((signals + shift * slope.detach()) + dead - 1, RATE, method=method, max_delay=0.001)
    (gradient,) = torch.autograd.grad(delays.delay[0] * RATE, shift)
    assert gradient.item() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("method", ["auto", "phat", "onset"])
def test_plain_input_builds_no_graph_and_stays_unchanged(planted, method):
    signals = planted(snr=-3).float()
    before, state = signals.clone(), torch.get_rng_state()
    delays = estimate_delays(signals, RATE, method=method, max_delay=0.002, response=True)
    assert torch.equal(signals, before)
    assert torch.equal(torch.get_rng_state(), state)
    for field in (*(getattr(delays, name) for name in FIELDS), delays.response, delays.evidence, *delays.near(0)):
        assert not field.requires_grad
        assert not field.is_inference()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("batch", [0, 2])
def test_a_result_pickles_with_its_response(planted, method, batch):
    signals = planted((9, 0, -4), 1024, -3, batch=(2,))[:batch]
    delays = estimate_delays(signals, RATE, method=method, max_delay=0.002, response=True)
    copy = pickle.loads(pickle.dumps(delays))
    assert_same(copy, delays)
    assert torch.equal(copy.evidence, delays.evidence)
    torch.testing.assert_close(copy.near(9 / RATE), delays.near(9 / RATE))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.int16, torch.float32, torch.float64])
def test_the_default_dtype_changes_nothing(planted, method, dtype):
    signals, options = (1000 * planted((9, 0, -4), 1024, -3)).to(dtype), {"max_delay": 0.002, "response": True}
    usual = estimate_delays(signals, RATE, method=method, **options)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(estimate_delays(signals, RATE, method=method, **options), usual)
    finally:
        torch.set_default_dtype(torch.float32)


def test_gradients_reach_a_trainable_model(planted):
    model = load("general").requires_grad_()
    estimate_delays(planted((5.2, 0), 1024, 0), RATE, method=model, max_delay=0.001).delay.sum().backward()
    assert all(weights.grad.isfinite().all() for weights in model.parameters())
    assert model.long.stem.weight.grad.any()


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint8", "float16", "float32", ">f8"])
def test_numpy_arrays_of_any_type_and_layout_are_taken(planted, dtype):
    signals = (25 * planted().numpy() + 128).T.copy().astype(dtype).T[::-1]
    assert estimate_delays(signals, RATE, max_delay=0.002).delay.item() * RATE == pytest.approx(-15, abs=0.01)


@pytest.mark.parametrize(
    ("rate", "band"), [(200, (0, 0.5)), (8000, (0, 0.5)), (44_100, (0, 0.1)), (96_000, (0.2, 0.45)), (20e6, (0, 0.5))]
)
def test_the_network_takes_any_sample_rate(planted, rate, band):
    delays = estimate_delays(planted((15.3, 0), 8192, 5, band), rate, method="neural", max_delay=60 / rate)
    assert delays.delay.item() * rate == pytest.approx(15.3, abs=0.5)
    assert delays.valid.item()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("samples", "max_delay"), [(8, None), (37, 0), (301, 5.0)])
def test_tiny_windows_and_odd_limits_give_finite_answers(planted, method, samples, max_delay):
    delays = estimate_delays(planted((1, 0), samples), RATE, method=method, max_delay=max_delay, response=True)
    assert delays.delay.abs().item() <= (samples / RATE if max_delay is None else max_delay)
    assert delays.std.item() > 0
    assert 0 <= delays.confidence.item() <= 1


@pytest.mark.parametrize("name", ["chirp_mlp", "chirp_tuned"])
def test_a_chirp_model_measures_its_chirps_and_refuses_other_input(name):
    signals, truth = chirp_pairs(ChirpRecipe(), 2, "test", torch.arange(50), 7)
    delays = estimate_delays(signals, RATE, method=load(name), pairs=[(0, 1), (1, 0)])
    assert (delays.delay[:, 0] * RATE - truth).abs().median() < 3
    assert (delays.delay.sum(-1).abs() < 1e-9).all()
    with pytest.raises(ValueError, match="704 samples"):
        estimate_delays(signals[..., :512], RATE, method=load(name))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((100,), {}, "at least 2 sensors"),
        ((1, 100), {}, "at least 2 sensors"),
        ((2, 4), {}, "at least 8 samples"),
        ((2, 100), {"sample_rate": 0}, "sample_rate must be a positive"),
        ((2, 100), {"sample_rate": math.nan}, "sample_rate must be a positive"),
        ((2, 100), {"method": "gcc"}, "Unknown method 'gcc'.*phat"),
        ((2, 100), {"method": torch.nn.ReLU()}, "tdoanet.load"),
        ((2, 100), {"max_delay": -1}, "max_delay must be zero or more"),
        ((2, 100), {"max_delay": math.nan}, "max_delay must be zero or more"),
        ((3, 100), {"max_delay": [1, 2]}, "broadcast"),
        ((2, 100), {"band": (9000, 12000)}, "Nyquist"),
        ((2, 100), {"band": (2000, 1000)}, "low < high"),
        ((2, 100), {"band": 2000}, r"\(low, high\)"),
        ((2, 100), {"pairs": [(0, 2)]}, "from 0 to 1"),
        ((2, 100), {"pairs": (0, 1)}, r"shape \(pairs, 2\)"),
        ((2, 100_000), {"method": "aed"}, "smaller max_delay"),
        ((2, 200_000), {"method": "neural"}, "Give max_delay"),
        ((2, 2**25), {}, "Give max_delay"),
    ],
)
def test_a_mistake_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        estimate_delays(np.zeros(shape, np.int8), **{"sample_rate": RATE, **options})
