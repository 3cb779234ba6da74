"""Onset envelopes: when each channel suddenly grows louder.

Over hundreds of metres, or round buildings, two sensors hear different waveforms, but the sound still starts sharply
at both. With ``P`` the power in a frame and frequency band, the envelope is

    root mean square over bands of  max(0, log P - log (recent P + the band's noise floor)).

The logarithm makes it blind to gain and colour, and comparing with the recent past keeps the first arrival and
weakens its echoes.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.dsp import power, spectrum

FRAME = 0.01  # s: short against the echoes of buildings, long enough to resolve 100 Hz
FEWEST_FRAMES = 16  # a short recording gets shorter frames, so that it has a past to compare with
OVERLAP = 4  # frames that cover each sample
BANDS = 20  # equally wide in the square root of frequency: distant sounds keep only their low end
MEMORIES = (24, 144)  # frames of recent past: about 60 ms for a sound's own tail, and 350 ms for its echoes
FLOOR_QUANTILE = 0.05  # of a band's stretches of 60 ms: sounds may fill the rest
DYNAMIC_RANGE = 1e-9  # of a channel's greatest power; less is rounding
PRESENT = 2  # frames averaged into the present, which steadies weak onsets
NOISE_PEAK = 1.5  # times the floor, on top of the recent past: steady noise seldom rises further


def band_powers(signals: Tensor, sample_rate: float, band: tuple[float, float] | None) -> tuple[Tensor, float]:
    """Power in frequency bands, ``(batch, sensors, bands, frames)``, and the frame rate in hertz.

    Frame ``k`` is centred on ``k / frame_rate`` seconds. Frames that are constant, or reach past an end, are 0.
    """
    longest = min(FRAME * sample_rate, signals.shape[-1] / FEWEST_FRAMES)
    frame = 2 ** max(3, round(math.log2(longest)))
    hop = frame // OVERLAP
    signals = functional.pad(signals, (0, max(0, frame - signals.shape[-1])))
    window = torch.hann_window(frame, dtype=signals.real.dtype, device=signals.device)
    frequencies_of = torch.fft.fftfreq if signals.is_complex() else torch.fft.rfftfreq
    pooling = _pooling(frequencies_of(frame, 1 / sample_rate), band).to(window)
    powers = []
    for channel in signals.flatten(0, 1):  # one at a time: the frames take eight times the samples' memory
        channel = channel / channel.detach().abs().max().clamp_min(torch.finfo(window.dtype).tiny)
        spectra = spectrum(channel.unfold(-1, frame, hop) * window, frame)
        changes = (channel.detach().diff() != 0).unfold(-1, frame - 1, hop).any(-1)
        powers.append(pooling @ power(spectra).T * changes)
    padded = functional.pad(torch.stack(powers), (OVERLAP // 2, OVERLAP // 2))
    return padded.unflatten(0, signals.shape[:2]), sample_rate / hop


def _pooling(frequencies: Tensor, band: tuple[float, float] | None) -> Tensor:
    """The ``(bands, bins)`` matrix that averages the bins inside ``band``, or the bin nearest to it."""
    low, high = band or (-math.inf, math.inf)
    distance = (low - frequencies).clamp_min(0) + (frequencies - high).clamp_min(0)
    distance[0] = math.inf  # a constant offset is no sound
    bins = (distance == distance.min()).nonzero()[:, 0]
    bins = bins[frequencies[bins].argsort()]
    groups = (torch.arange(len(bins)) / len(bins)).sqrt().mul(min(BANDS, len(bins) / 2)).long()
    members = functional.one_hot(groups.unique(return_inverse=True)[1]).T.float()
    pooling = members.new_zeros(len(members), len(frequencies))
    pooling[:, bins] = members / members.sum(-1, keepdim=True)
    return pooling


def relative_powers(powers: Tensor) -> Tensor:
    """Band powers over their noise floors, and NaN where the recorder was not running (constant samples)."""
    silent = powers.sum(-2, keepdim=True) == 0
    # A frame that is only partly recorded would look like a quiet moment before an onset.
    silent = functional.max_pool2d(silent.float(), (1, 2 * OVERLAP + 1), 1, (0, OVERLAP)) > 0
    block = min(MEMORIES[0], powers.shape[-1] // 4)
    blocks = powers.detach().masked_fill(silent, math.nan).unfold(-1, block, block).mean(-1)
    floor = blocks.nanquantile(FLOOR_QUANTILE, dim=-1, keepdim=True, interpolation="lower").nan_to_num()
    floor = floor + DYNAMIC_RANGE * powers.detach().amax((-2, -1), keepdim=True)
    return (powers / floor).masked_fill(silent, math.nan)


def onset_strength(relative: Tensor) -> Tensor:
    """The envelopes ``(batch, sensors, frames)`` of what ``relative_powers`` gives."""
    recorded = ~relative[..., :1, :].isnan()
    frames, longest = relative.shape[-1], max(MEMORIES)
    # Running sums need float64.
    totals, counts = (
        functional.pad(values, (longest + 1, longest)).cumsum(-1, dtype=torch.float64)
        for values in (relative.nan_to_num(), recorded)
    )

    def mean(first: int, stop: int) -> Tensor:
        """Over the recorded frames from ``first`` to ``stop`` after each frame; 0 if there are none."""
        total, count = (
            sums[..., longest + stop :][..., :frames] - sums[..., longest + first :][..., :frames]
            for sums in (totals, counts)
        )
        return total.to(relative.dtype) / count.clamp(min=1).to(relative.dtype)

    # The past ends half a frame ago, before the present frame's own sound.
    recent = torch.maximum(*(mean(-memory, -OVERLAP // 2) for memory in MEMORIES))
    # A sound that is already there when the recording starts has no onset, unless it dies away as a click does.
    recent = recent.where(recent > 0, mean(0, MEMORIES[0]))
    rise = (mean(0, PRESENT) / (recent + NOISE_PEAK)).clamp(min=1).log()
    return (rise.square().mean(-2) + 1e-12).sqrt() * recorded[..., 0, :]


def onset_envelopes(signals: Tensor, sample_rate: float, band: tuple[float, float] | None) -> tuple[Tensor, float]:
    """Envelopes ``(batch, sensors, frames)`` of ``(batch, sensors, samples)``, and their frame rate in hertz."""
    powers, frame_rate = band_powers(signals, sample_rate, band)
    return onset_strength(relative_powers(powers)), frame_rate
