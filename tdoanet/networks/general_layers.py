"""The parts of the general network.

Feature maps are ``(batch, time, frequency or lag, channels)``, which CPUs convolve fastest. Spectra are kept as planes
of real numbers, ``(real or imaginary, bin of a patch, batch, sensors, frames, patches)``, on which arithmetic is
several times faster than on complex numbers, and which become a feature map without a copy.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdoanet import dsp
from tdoanet.dsp import real_inverse_fft

UNIT = 64  # samples at the model's rate. Hops are whole units, so a unit of other length changes the rate for free
MASKS = 2
PATCH = 4  # bins that share one position of a feature map
FLOOR = 1e-8  # of a channel's mean power in a bin
CACHE_VALUES = 2**17  # of pairs' spectra in flight at once on a CPU; more would leave its cache
SILENCED = 1e4  # taken off the units past a lag limit, so that no later layer can turn them on
# Where a CPU has these instructions, convolutions take half the time in bfloat16, in which they were trained.
HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


class Convolution(nn.Module):
    """A convolution over ``(batch, height, width, channels)`` whose weights are one matrix, as Muon needs.

    ``kernel`` and ``dilation`` are ``(width, height)``.
    """

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int], dilation: tuple[int, int] = (1, 1)) -> None:
        super().__init__()
        self.kernel, self.dilation = kernel, dilation[::-1]
        self.padding = (kernel[1] // 2 * dilation[1], kernel[0] // 2 * dilation[0])
        fan_in = inputs * math.prod(kernel)
        self.weight = nn.Parameter(torch.randn(outputs, fan_in) * 0.8 / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Tensor, then: Tensor | None = None) -> Tensor:
        """With a matrix ``then``, its product with the outputs: cheaper in one step if it has fewer rows."""
        weight, bias = (self.weight, self.bias) if then is None else (then @ self.weight, then @ self.bias)
        if self.kernel == (1, 1):
            return F.linear(features, weight, bias)
        rows = weight.view(len(weight), *self.kernel, -1).transpose(1, 2).flatten()
        weight = rows.view(len(weight), *self.kernel[::-1], -1).permute(0, 3, 1, 2)
        return F.conv2d(features.permute(0, 3, 1, 2), weight, bias, 1, self.padding, self.dilation).permute(0, 2, 3, 1)


class CrossSpectra(NamedTuple):
    """Sums over frames, to which further stretches of a recording can be added."""

    cross: Tensor  # (batch · pairs, bins, MASKS, shifts): masked cross-spectra at each shift in whole hops
    energy: Tensor  # (batch · pairs, bins, MASKS): the variance that unrelated channels would give them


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
                Convolution(3 * MASKS, 16, (5, 1)), nn.ReLU(), Convolution(16, MASKS, (5, 1), (3, 1))
            )
        self.outputs = MASKS * (1 + weigh_bins)

        # A steady tone at a bin's centre turns this far in a hop. It is the same in every patch.
        turn = 2 * math.pi * hop / frame * torch.arange(1, PATCH + 1).view(-1, 1, 1, 1, 1)
        self.register_buffer("advance", torch.stack([turn.cos(), -turn.sin()]), persistent=False)
        # Each lag lies between two shifts. They cross-fade, and make up for how little their windows overlap there.
        lags = torch.arange(-hop, hop)
        overlap = torch.fft.irfft(dsp.power(torch.fft.rfft(self._window(frame, self.advance), 2 * frame)))
        fade = torch.cos(math.pi / 2 * lags / hop).square()
        gain = fade * overlap[lags] / overlap[0]
        self.register_buffer("fade", fade / (gain + gain.roll(hop)) / 2, persistent=False)

    def forward(self, signals: Tensor, pairs: Tensor, bands: Tensor, unit: int, reach: int) -> CrossSpectra:
        phases, features = self._analyse(signals, bands, unit)
        with _low_precision(signals):
            masks = self._masks(features)
        size, turn = masks.view(2, PATCH, MASKS, *phases.shape[2:])
        size = F.softplus(size)
        turn = size * turn / 2
        real, imaginary = phases[:, :, None]
        real, imaginary = (real * size).addcmul(imaginary, turn, value=-1), (imaginary * size).addcmul(real, turn)
        energy = (real * real).addcmul(imaginary, imaginary).sum(-2).permute(2, 3, 4, 0, 1).flatten(2, 3)
        masked = torch.complex(real, imaginary).permute(2, 3, 5, 0, 1, 4).flatten(2, 3)

        frames, shifts = masked.shape[-1], -(-reach // self.hop)
        length = dsp.fast_length(frames + shifts)
        spectra = torch.fft.fft(masked, length)
        conjugates, crosses = spectra.conj_physical(), []
        at_once = max(1, CACHE_VALUES // (MASKS * self.bins * length)) if signals.is_cpu else len(pairs)
        for some in dsp.split(pairs, at_once):
            cross = torch.fft.ifft(spectra.index_select(1, some[:, 0]) * conjugates.index_select(1, some[:, 1]))
            crosses.append(torch.cat([cross[..., length - shifts :], cross[..., : shifts + 1]], -1))
        energy = energy[:, pairs[:, 0]] * energy[:, pairs[:, 1]] / frames
        return CrossSpectra(dsp.join(crosses, 1).flatten(0, 1), energy.flatten(0, 1))

    def select(self, spectra: CrossSpectra, rows: Tensor, reach: int) -> CrossSpectra:
        """Some rows, with only the shifts that this ``reach`` needs."""
        middle, shifts = spectra.cross.shape[-1] // 2, -(-reach // self.hop)
        return CrossSpectra(spectra.cross[rows, ..., middle - shifts : middle + shifts + 1], spectra.energy[rows])

    def correlations(self, spectra: CrossSpectra, reach: int, excess: float) -> Tensor:
        """``(batch · pairs, outputs, 2 · reach + 1)`` in units of chance, from ``excess`` times ``LONGEST`` samples."""
        cross, energy = spectra.cross.permute(0, 3, 1, 2), spectra.energy[:, None] + 1e-12
        total = energy.sum(2, keepdim=True)
        if self.weigher is not None:
            # Only a pair can show which bins cohere, and whether their phases lie on one line.
            coherence = cross * (excess * (energy + 1e-5 * total)).rsqrt()
            slope = F.pad(coherence[:, :, 1:] * coherence[:, :, :-1].conj(), (0, 0, 4, 4)).cumsum(2)
            slope = (slope[:, :, 7:] - slope[:, :, :-7]) / 7
            share = (energy / total * self.bins + 1e-3).expand(cross.shape)
            features = torch.cat([dsp.power(coherence) + 0.3, dsp.power(slope) + 1e-3, share], -1)
            with _low_precision(cross):
                weights = self.weigher(features.log() / 3)
            cross = torch.cat([cross, cross * F.softplus(weights.to(total.dtype))], -1)
            total = total.repeat(1, 1, 1, 2)
        circular = real_inverse_fft(F.pad((cross * total.rsqrt()).permute(0, 3, 1, 2), (1, 0)), self.frame, "forward")
        after, before = circular[:, :, :-1, : self.hop], circular[:, :, 1:, -self.hop :]
        lags = F.pad(torch.addcmul(after * self.fade[self.hop :], before, self.fade[: self.hop]).flatten(-2), (0, 1))
        middle = lags.shape[-1] // 2
        return lags[..., middle - reach : middle + reach + 1]

    def _analyse(self, signals: Tensor, bands: Tensor, unit: int) -> tuple[Tensor, Tensor]:
        """The planes of the unit phasors, and features ``(6 · PATCH, batch · sensors, frames, patches)``."""
        frame, hop = self.frame * unit // UNIT, self.hop * unit // UNIT
        frames = F.pad(signals, (frame // 2, frame // 2)).unfold(-1, frame, hop)
        spectra = torch.view_as_real(torch.fft.rfft(frames * self._window(frame, signals)))
        spectra = F.pad(spectra, (0, 0, -1, self.bins + 1 - spectra.shape[-2]))
        spectra = spectra.unflatten(-2, (-1, PATCH)).permute(5, 4, 0, 1, 2, 3).contiguous()
        frequencies = torch.arange(1, self.bins + 1, device=signals.device).view(-1, PATCH).T[:, None, None, None]
        low, high = (bands * self.frame).T[..., None, None, None]
        inside = ((frequencies >= low - 0.5) & (frequencies <= high + 0.5)).to(signals.dtype)
        power = spectra[0].square().addcmul(spectra[1], spectra[1]) * inside
        level = power.mean((3, 4), keepdim=True).mean(0) + 1e-20
        power = power + FLOOR * level
        phases = spectra * (power.rsqrt() * inside)
        loudness = (power / level).log() / 4
        # How the phase moves from frame to frame gives a bin's exact pitch, and from bin to bin its exact moment.
        pitch = _times_conjugate(phases, _times_conjugate(phases.roll(1, -2), self.advance))
        moment = _times_conjugate(phases, torch.cat([phases[:, -1:].roll(1, -1), phases[:, :-1]], 1))
        relative = 2 * (loudness - loudness.mean(-2, keepdim=True))
        features = torch.stack([0.7 * loudness + 0.8, relative, *pitch, *moment], 1)
        return phases, features.flatten(2, 3).flatten(0, 1)

    def _masks(self, features: Tensor) -> Tensor:
        """``(2 · PATCH · MASKS, batch · sensors, frames, patches)``: the masks' sizes, then their turns."""
        hidden = self.stem(features.flatten(1).T).unflatten(0, features.shape[1:])
        hidden += self.place[:, 0].to(hidden.dtype)
        early, middle, last = self.layers
        hidden = early(hidden.relu()).add_(hidden)
        active = hidden.relu()
        hidden = middle(active).add_(hidden).add_(self.over_time(active.mean(1, keepdim=True)))
        hidden += self.over_frequency(active.mean(2, keepdim=True))
        masks = last(hidden.relu(), then=self.masks.weight).add_(self.masks(hidden))
        return masks.permute(0, 3, 1, 2).contiguous().to(features.dtype).transpose(0, 1)

    def _window(self, samples: int, like: Tensor) -> Tensor:
        """Hann's, or its root where frames overlap by only half."""
        window = torch.hann_window(samples, dtype=like.dtype, device=like.device)
        return window if self.frame >= 4 * self.hop else window.sqrt()


def _low_precision(like: Tensor) -> AbstractContextManager[object]:
    """For weights on bins, whose rounding averages out. Gradients and exported graphs keep full precision."""
    is_plain = like.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    return torch.autocast("cpu", torch.bfloat16) if is_plain and HAS_BFLOAT16 else nullcontext()


def _times_conjugate(first: Sequence[Tensor] | Tensor, second: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """``first · second*``, all as real and imaginary parts."""
    (a, b), (c, d) = first, second
    return (a * c).addcmul_(b, d), (b * c).addcmul_(a, d, value=-1)


class Head(nn.Module):
    """Reads correlations along the lags, and tells the direct sound's peak from the echoes'."""

    MARGIN = 6  # lags that it sees past a pair's limit
    DILATIONS = (1, 3, 9, 27)

    def __init__(self, correlations: int, channels: int, odd_part: bool) -> None:
        super().__init__()
        self.stem = Convolution(correlations + 2, channels, (7, 1))
        self.odd_stem = Convolution(correlations + 2, channels, (7, 1)) if odd_part else None
        if self.odd_stem is not None:  # weights that were trained without it then answer as they did
            nn.init.zeros_(self.odd_stem.weight)
        self.layers = nn.ModuleList(Convolution(channels, channels, (3, 1), (step, 1)) for step in self.DILATIONS)
        self.context = nn.Linear(channels + 3, channels)
        self.odds = nn.Linear(channels, 2)

    def forward(self, correlations: Tensor, limits: Tensor, samples: float) -> Tensor:
        """Log odds ``(rows, lags, 2)`` of each lag in like and in opposite polarity, against unrelated channels."""
        reach = correlations.shape[-1] // 2
        lags, limits = torch.arange(-reach, reach + 1, dtype=limits.dtype, device=limits.device), limits[:, None]
        # Zeroing what lies past a pair's own limit keeps its answer independent of the other limits in its batch.
        seen = (lags.abs() <= limits + (self.MARGIN - 1))[:, None, :, None].to(correlations.dtype)
        correlations = correlations.mT[:, None] * seen
        scaled, peak = _scaled(correlations)
        place = (lags / (limits + 1))[:, None, :, None] * seen
        hidden = self.stem(torch.cat([scaled, place, place.square()], -1))
        if self.odd_stem is not None:
            # Noise that reaches both channels at once has an even correlation, whatever its spectrum.
            odd, odd_peak = _scaled((correlations - correlations.flip(2)) / 2)
            origin = (-lags.abs() / 3).clamp(min=-20).exp()[:, None] * seen
            share = ((odd_peak + 1) / (peak + 1)).log()[:, None, None] * origin
            hidden += self.odd_stem(torch.cat([odd, origin, share], -1))
        facts = [
            peak.clamp(max=100).log1p() - 2,
            limits.clamp(max=2048).log1p() / 2 - 2,
            torch.full_like(peak, math.log(samples / 2048) / 2),
        ]
        hidden += ((seen - 1) * SILENCED).to(hidden.dtype)
        for depth, layer in enumerate(self.layers):
            active = hidden.relu()
            hidden = layer(active).add_(hidden)
            if depth == 1:
                strongest = active[:, 0].to(limits.dtype).amax(1)
                hidden += self.context(torch.cat([strongest, *facts], -1))[:, None, None]
        return 2 * self.odds(hidden[:, 0]).to(correlations.dtype)


def _scaled(correlations: Tensor) -> tuple[Tensor, Tensor]:
    """Correlations whose highest peak is at most 4, and that peak's height before, ``(rows, 1)``."""
    peak = correlations.abs().amax((1, 2, 3))[:, None]
    return correlations * (4 + (peak / 4).square()).rsqrt()[:, None, None], peak
