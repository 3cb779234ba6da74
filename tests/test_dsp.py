import numpy as np
import pytest
import scipy.signal
import torch

from tdoanet import dsp


def test_fast_lengths_are_even_and_close():
    for samples in (1, 2, 7, 1000, 1025, 48_001, 10**7):
        assert samples <= dsp.fast_length(samples) <= 1.2 * samples + 1
        assert dsp.fast_length(samples) % 2 == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_cross_correlation_matches_scipy(dtype):
    signals = torch.randn(2, 51, dtype=dtype, generator=torch.Generator().manual_seed(0))
    ours = dsp.cross_correlate(signals, torch.tensor([[0, 1]]), 50)[0]
    np.testing.assert_allclose(ours, scipy.signal.correlate(*signals.numpy()), atol=1e-10)


@pytest.mark.parametrize("samples", [50, 101, 1000, 1237])
def test_segments_cover_everything_and_overlap(samples):
    pieces = dsp.segments(torch.arange(samples), 100, 20)
    assert (pieces[0, 0], pieces[-1, -1]) == (0, samples - 1)
    assert (pieces[:-1, -1] + 1 - pieces[1:, 0] >= 20).all()


@pytest.mark.parametrize("frequency", [0.01, 0.5, 1.5])
def test_the_cosine_fit_is_exact_for_a_sinusoid(frequency):
    offset, height = dsp.cosine_peak(*(3 * torch.cos(frequency * (torch.arange(-1.0, 2).double() - 0.37))))
    assert (offset.item(), height.item()) == pytest.approx((0.37, 3))


@pytest.mark.parametrize("length", [5, 1023, 1024, 5001])
def test_largest_equals_topk(length):
    values = torch.rand(3, 2, length, generator=torch.Generator().manual_seed(0))
    values[0, :, -3:] += 1
    tops, index = dsp.largest(values, 4)
    assert torch.equal(tops.sort(descending=True).values, values.topk(4).values)
    assert torch.equal(values.gather(-1, index), tops)


@pytest.mark.parametrize("spread", [1, 1000])
def test_log_sum_exp_equals_torchs(spread):
    values = spread * torch.randn(5, 300, generator=torch.Generator().manual_seed(0))
    values[:, ::3] = -torch.inf
    torch.testing.assert_close(dsp.log_sum_exp(values), values.logsumexp(-1))
