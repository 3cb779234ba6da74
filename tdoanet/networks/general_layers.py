"""The parts of the general network. Feature maps keep their channels last, which CPUs convolve fastest."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdoanet import dsp

UNIT = 64  # samples at the model's rate. Hops are whole units, so a unit of other length changes the rate for free
MASKS = 2
PATCH = 4  # bins that share one position of a feature map
FLOOR = 1e-8  # of a channel's mean power in a bin
LONGEST = 16_384  # samples: the longest window in training


class Convolution(nn.Module):
    """A convolution over ``(batch, height, width, channels)`` whose weights are one matrix, as Muon needs."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int], dilation: tuple[int, int] = (1, 1)) -> None:
        super().__init__()
        self.kernel, self.dilation = kernel, dilation
        self.padding = (kernel[0] // 2 * dilation[0], kernel[1] // 2 * dilation[1])
        fan_in = inputs * math.prod(kernel)
        self.weight = nn.Parameter(torch.randn(outputs, fan_in) * 0.8 / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Tensor, then: Tensor | None = None) -> Tensor:
        """With a matrix ``then``, its product with the outputs: cheaper in one step if it has fewer rows."""
        weight, bias = (self.weight, self.bias) if then is None else (then @ self.weight, then @ self.bias)
        if self.kernel == (1, 1):
            return F.linear(features, weight, bias)
        weight = weight.view(len(weight), *self.kernel, -1).permute(0, 3, 1, 2)
        return F.conv2d(features.permute(0, 3, 1, 2), weight, bias, 1, self.padding, self.dilation).permute(0, 2, 3, 1)


class CrossSpectra(NamedTuple):
    """Sums over frames, to which further stretches of a recording can be added."""

    cross: Tensor  # (batch, pairs, bins, MASKS, shifts): masked cross-spectra at each shift in whole hops
    energy: Tensor  # (batch, pairs, bins, MASKS): the variance that unrelated channels would give them


class View(nn.Module):
    """One time-frequency resolution: masks each channel alone, then correlates the pairs.

    A mask is complex. Its size keeps the bins where the direct sound rules, and its phase undoes what early echoes
    did to them. It multiplies a spectrum of unit magnitude, so masks of 1 would give GCC-PHAT.
    """

    advance: Tensor
    fade: Tensor

    def __init__(self, frame: int, hop: int, channels: int, dilations: list[tuple[int, int]], weigh_bins: bool) -> None:
        super().__init__()
        self.frame, self.hop, self.bins = frame, hop, frame // 2
        self.stem = Convolution(6 * PATCH, channels, (1, 1))
        self.place = nn.Parameter(0.1 * torch.randn(self.bins // PATCH, 1, channels))
        self.layers = nn.ModuleList(Convolution(channels, channels, (3, 3), dilation) for dilation in dilations)
        self.over_time, self.over_frequency = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.masks = Convolution(channels, PATCH * MASKS * 2, (1, 1))
        self.weigher = None
        if weigh_bins:
            self.weigher = nn.Sequential(
                Convolution(3 * MASKS, 16, (1, 5)), nn.ReLU(), Convolution(16, MASKS, (1, 5), (1, 3))
            )
        self.outputs = MASKS * (1 + weigh_bins)

        bins = torch.arange(1, self.bins + 1)[:, None]
        self.register_buffer("advance", -2 * math.pi * hop / frame * bins, persistent=False)
        # Each lag lies between two shifts. They cross-fade, and make up for how little their windows overlap there.
        lags = torch.arange(-hop, hop)
        overlap = torch.fft.irfft(dsp.power(torch.fft.rfft(self._window(frame, lags.device), 2 * frame)))
        fade = torch.cos(math.pi / 2 * lags / hop).square()
        gain = fade * overlap[lags] / overlap[0]
        self.register_buffer("fade", fade / (gain + gain.roll(hop)) / 2, persistent=False)

    def forward(self, signals: Tensor, pairs: Tensor, bands: Tensor, unit: int, reach: int) -> CrossSpectra:
        phases, features = self._analyse(signals, bands, unit)
        hidden = self.stem(features).add_(self.place)
        early, middle, last = self.layers
        hidden = early(hidden.relu()).add_(hidden)
        active = hidden.relu()
        hidden = middle(active).add_(hidden).add_(self.over_time(active.mean(2, keepdim=True)))
        hidden += self.over_frequency(active.mean(1, keepdim=True))
        masks = last(hidden.relu(), then=self.masks.weight).add_(self.masks(hidden))
        size, turn = (
            half.to(phases.real.dtype, memory_format=torch.contiguous_format).reshape(*phases.shape[:3], MASKS, -1)
            for half in masks.mT.chunk(2, 2)
        )
        size = F.softplus(size)
        turn = size * turn / 2
        masked = torch.complex(size, turn) * phases[:, :, :, None]
        energy = (torch.addcmul(size * size, turn, turn) * dsp.power(phases)[:, :, :, None]).sum(-1)

        frames, shifts = masked.shape[-1], -(-reach // self.hop)
        length = dsp.fast_length(frames + shifts)
        spectra = torch.fft.fft(masked, length)
        first, second = pairs.unbind(-1)
        cross = torch.fft.ifft(spectra.index_select(1, first) * spectra.conj_physical().index_select(1, second))
        cross = torch.cat([cross[..., length - shifts :], cross[..., : shifts + 1]], -1)
        return CrossSpectra(cross, energy[:, first] * energy[:, second] / frames)

    def correlations(self, spectra: CrossSpectra, reach: int, excess: float) -> Tensor:
        """``(batch · pairs, outputs, 2 · reach + 1)`` in units of chance, from ``excess`` times ``LONGEST`` samples."""
        cross, energy = spectra.cross.flatten(0, 1).permute(0, 3, 1, 2), spectra.energy.flatten(0, 1)[:, None] + 1e-12
        total = energy.sum(2, keepdim=True)
        if self.weigher is not None:
            # Only a pair can show which bins cohere, and whether their phases lie on one line.
            coherence = cross * (excess * (energy + 1e-5 * total)).rsqrt()
            slope = F.pad(coherence[:, :, 1:] * coherence[:, :, :-1].conj(), (0, 0, 4, 4)).cumsum(2)
            slope = (slope[:, :, 7:] - slope[:, :, :-7]) / 7
            share = (energy / total * self.bins + 1e-3).expand(cross.shape)
            features = torch.cat([dsp.power(coherence) + 0.3, dsp.power(slope) + 1e-3, share], -1)
            cross = torch.cat([cross, cross * F.softplus(self.weigher(features.log() / 3).to(total.dtype))], -1)
            total = total.repeat(1, 1, 1, 2)
        circular = torch.fft.irfft(
            F.pad((cross * total.rsqrt()).permute(0, 3, 1, 2), (1, 0)), self.frame, norm="forward"
        )
        after, before = circular[:, :, :-1, : self.hop], circular[:, :, 1:, -self.hop :]
        lags = F.pad(torch.addcmul(after * self.fade[self.hop :], before, self.fade[: self.hop]).flatten(-2), (0, 1))
        middle = lags.shape[-1] // 2
        return lags[..., middle - reach : middle + reach + 1]

    def _analyse(self, signals: Tensor, bands: Tensor, unit: int) -> tuple[Tensor, Tensor]:
        """Unit phasors ``(batch, sensors, bins, frames)``, and features ``(batch · sensors, patches, frames, -1)``."""
        frame, hop = self.frame * unit // UNIT, self.hop * unit // UNIT
        frames = F.pad(signals, (frame // 2, frame // 2)).unfold(-1, frame, hop)
        spectra = torch.fft.rfft(frames * self._window(frame, signals.device))[..., 1 : self.bins + 1]
        spectra = F.pad(spectra.mT, (0, 0, 0, self.bins - spectra.shape[-1])).contiguous()
        frequencies = torch.arange(1, self.bins + 1, device=signals.device)
        low, high = (bands * self.frame).unbind(-1)
        inside = ((frequencies >= low[:, None] - 0.5) & (frequencies <= high[:, None] + 0.5))[:, None, :, None]
        inside = inside.expand(-1, -1, -1, spectra.shape[-1]).to(signals.dtype)  # whole rows multiply much faster
        power = dsp.power(spectra) * inside
        level = power.mean((2, 3), keepdim=True) + 1e-20
        power = power + FLOOR * level
        phases = spectra * (power.rsqrt() * inside)
        loudness = (power / level).log() / 4
        # How the phase moves from frame to frame gives a bin's exact pitch, and from bin to bin its exact moment.
        pitch = phases * phases.roll(1, 3).conj() * (1j * self.advance).exp()
        moment = phases * phases.roll(1, 2).conj()
        relative = 2 * (loudness - loudness.mean(3, keepdim=True))
        features = torch.stack([0.7 * loudness + 0.8, relative, pitch.real, pitch.imag, moment.real, moment.imag], 3)
        features = features.view(-1, self.bins // PATCH, 6 * PATCH, features.shape[-1]).mT
        device = signals.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
        return phases, features.to(dtype, memory_format=torch.contiguous_format).contiguous()

    def _window(self, samples: int, device: torch.device) -> Tensor:
        """Hann's, or its root where frames overlap by only half."""
        window = torch.hann_window(samples, device=device)
        return window if self.frame >= 4 * self.hop else window.sqrt()


class Head(nn.Module):
    """Reads correlations along the lags, and tells the direct sound's peak from the echoes'."""

    MARGIN = 6  # lags that it sees past a pair's limit
    DILATIONS = (1, 3, 9, 27)

    def __init__(self, correlations: int, channels: int) -> None:
        super().__init__()
        self.stem = Convolution(correlations + 2, channels, (1, 7))
        self.layers = nn.ModuleList(Convolution(channels, channels, (1, 3), (1, step)) for step in self.DILATIONS)
        self.context = nn.Linear(channels + 3, channels)
        self.odds = nn.Linear(channels, 2)

    def forward(self, correlations: Tensor, limits: Tensor, samples: float) -> Tensor:
        """Log odds ``(rows, lags, 2)`` of each lag in like and in opposite polarity, against unrelated channels."""
        reach = correlations.shape[-1] // 2
        lags, limits = torch.arange(-reach, reach + 1, device=limits.device), limits[:, None]
        # Zeroing what lies past a pair's own limit keeps its answer independent of the other limits in its batch.
        seen = (lags.abs() <= limits + (self.MARGIN - 1))[:, None, :, None].to(correlations.dtype)
        correlations = correlations.mT[:, None] * seen
        peak = correlations.abs().flatten(1).max(1, keepdim=True).values
        place = (lags / (limits + 1))[:, None, :, None] * seen
        scale = (4 + (peak / 4).square()).rsqrt()[:, None, None]
        hidden = self.stem(torch.cat([correlations * scale, place, place.square()], -1))
        facts = [
            peak.clamp(max=100).log1p() - 2,
            limits.clamp(max=2048).log1p() / 2 - 2,
            torch.full_like(peak, math.log(samples / 2048) / 2),
        ]
        seen = seen.to(hidden.dtype)
        for depth, layer in enumerate(self.layers):
            active = hidden.relu() * seen
            hidden = layer(active).add_(hidden)
            if depth == 1:
                strongest = F.adaptive_max_pool2d(active.permute(0, 3, 1, 2), 1).flatten(1)
                hidden = hidden + self.context(torch.cat([strongest, *facts], -1))[:, None, None]
        return 2 * self.odds(hidden[:, 0]).to(correlations.dtype)
