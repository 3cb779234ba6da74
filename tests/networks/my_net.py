import torch

from tdoanet.networks import DelayNetwork


class MyNet(DelayNetwork):
    """GCC-PHAT through a learned filter along the lags."""

    def __init__(self, max_lag=32, sample_rate=16_000, samples=None):
        super().__init__()
        self.max_lag, self.facts = max_lag, {"sample_rate": sample_rate} | ({"samples": samples} if samples else {})
        self.filter = torch.nn.Conv1d(1, 1, 3, padding=1, bias=False)
        self.filter.weight.data = torch.tensor([[[0.0, 20, 0]]])

    def valid_input(self):
        return {"max_lag": self.max_lag, **self.facts}

    def forward(self, signals):
        assert signals.shape[-1] == self.facts.get("samples", signals.shape[-1])
        spectra = torch.fft.rfft(signals, 2 * signals.shape[-1])
        cross = spectra[:, 0] * spectra[:, 1].conj()
        correlation = torch.fft.irfft(cross / (cross.abs() + 0.1 * signals.shape[-1])).roll(self.max_lag, -1)
        return self.filter(correlation[:, None, : 2 * self.max_lag + 1])[:, 0]
