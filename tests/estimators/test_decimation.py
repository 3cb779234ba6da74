import torch

from tdoanet import estimate_delays
from tdoanet.estimators.decimation import decimated

RATE, BAND = 48_000, (200.0, 2000.0)


def test_a_low_band_keeps_its_delay_at_a_lower_rate_and_a_dead_channel_stays_dead(planted):
    signals = planted(torch.tensor([0, 1234.56, 0]), 30_001, 20, band=(0.005, 0.04)) + 5
    signals[2] = 0.3
    slow, rate = decimated(signals, RATE, BAND, 0.1)
    delays = estimate_delays(slow, rate, method="scot", band=BAND, max_delay=0.1)
    assert 2 * BAND[1] < rate < RATE / 8
    assert abs(delays.delay[0] * RATE + 1234.56) < 0.1
    assert delays.valid.tolist() == [True, False, False]
    assert delays.delay[1:].isnan().all()


def test_a_wide_band_and_a_compact_array_keep_their_rate():
    signals = torch.randn(2, 8000)
    for band, max_delay in ((None, 0.1), ((200.0, 18e3), 0.1), (BAND, 1e-3)):
        assert decimated(signals, RATE, band, max_delay)[0] is signals
