import pytest
import torch


@pytest.fixture
def planted():
    """Noise in ``band`` (cycles a sample) that reaches each sensor ``arrivals`` samples late, as float64."""

    def make(arrivals=(15, 0), samples=4096, snr=60, band=(0, 0.5), batch=(), seed=0, iq=False):
        generator = torch.Generator().manual_seed(seed)
        dtype, size = torch.complex128 if iq else torch.float64, 2 * samples + 2048
        frequencies = torch.fft.fftfreq(size, dtype=torch.float64)
        source = torch.fft.fft(torch.randn(*batch, 1, size, dtype=dtype, generator=generator))
        source = source * ((frequencies.abs() >= band[0]) & (frequencies.abs() <= band[1]))
        late = torch.as_tensor(arrivals, dtype=torch.float64)[..., None]
        signals = torch.fft.ifft(source * torch.exp(-2j * torch.pi * frequencies * late))[..., :samples]
        signals = signals if iq else signals.real
        noise = torch.randn(signals.shape, dtype=dtype, generator=generator)
        return signals / signals.std() + 10 ** (-snr / 20) * noise

    return make
