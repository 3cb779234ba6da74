"""Receivers' frequency offsets, found together with the delays and removed.

An offset of one cycle over the window cancels a plain correlation. It shows instead as a line in the spectrum of the
lag product, which is the cross-ambiguity function (Stein, 1981):

    A(τ, f) = Σ x_i(n + τ) · x_j*(n) · exp(-2πj f n).

A search over every lag is slow. But an offset only turns ``x(n) · x*(n - 1)`` by a constant, so the correlation of
those products gives the lag of a strong signal at once, and only weak ones need the search. The offset belongs to a
receiver, so a tree of pairs that joins them all is enough.

A sweep looks the same a little later as a little lower, so its ``|A|`` is a ridge and not a peak. With ``h`` the
relative height a step along the lag axis, and ``g`` the highest over ``f`` there, the coupling of delay and offset is
``(g² - h²) / (1 - h²)``: from 0 for none, to 1 where they cannot be told apart.

Frequencies are in cycles a sample.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp

LEAST_SAMPLES = 64
STRETCH = 2**14  # samples that are tried first
LONGEST = 2**18  # samples that are tried next, if there are too many lags to search
SEARCH_VALUES = 2**22  # samples times lags of a search: about 10 ms
PADDING = 2  # times, of a lag product's FFT
DECIMATION = 0.35  # cycles of the largest offset that are summed into one value: it loses a fifth of its height
LINE_BINS, LINE_POWER = 64, 12.0  # A bin so far above so many neighbours is a carrier, a spur or the 0 Hz spike.
NEIGHBOURS = 64  # cells either side of a line that give its noise
CHANCE_NATS = 10.0  # above the usual highest cell of noise. Some of them cover the error of that noise's estimate
IN_TUNE = 1.6  # cycles over the window, times √nats: four times the Cramér-Rao bound of √(3 / 2π²)
STEP_HEIGHT = 0.6  # of the peak: where the coupling is measured
AMBIGUOUS = 0.5  # of the coupling
ATTEMPTS = 3  # pairs in which a receiver may fail before it is taken to hear nothing


class Tuning(NamedTuple):
    """Each field is ``(batch, pairs)``."""

    offset: Tensor  # f_i - f_j; NaN where the pair shows none
    coupling: Tensor


def retune(
    signals: Tensor, pairs: Tensor, max_lag: int, largest: float, band: tuple[float, float] | None
) -> tuple[Tensor, Tuning]:
    """Bring conditioned ``(batch, sensors, samples)`` to the tuning of their median receiver."""
    batch, sensors, samples = signals.shape
    offsets = torch.zeros(batch, sensors, dtype=torch.float64, device=signals.device)
    coupling, failures = torch.zeros_like(offsets), torch.zeros_like(offsets)
    groups = torch.arange(sensors, device=signals.device).repeat(batch, 1)
    band = band and (band[0] - largest, band[1] + largest)
    for pair in pairs.tolist() if samples >= LEAST_SAMPLES and largest else []:
        first, second = pair
        rows = ((groups[:, first] != groups[:, second]) & (failures[:, pair].amax(-1) < ATTEMPTS)).nonzero()[:, 0]
        if not len(rows):
            continue
        found = torch.cat(
            [
                _measure(signals.detach()[some[:, None], pair], max_lag, min(2 * largest, 0.5), band)
                for some in rows.split(max(1, LONGEST // samples))
            ]
        )
        missed = found[:, 0].isnan()
        # A receiver that is already tied to another is not the one at fault.
        alone = (groups[rows][:, None] == groups[rows][:, pair, None]).sum(-1) == 1
        failures[rows[:, None], pair] += missed[:, None] & alone
        rows, (offset, coupled) = rows[~missed], found[~missed].T
        joining = groups[rows] == groups[rows, second, None]
        offsets[rows] += joining * (offsets[rows, first] - offsets[rows, second] - offset)[:, None]
        groups[rows] = groups[rows, first, None].where(joining, groups[rows])
        coupling[rows[:, None], pair] = coupling[rows[:, None], pair].maximum(coupled[:, None])
    tied = groups[:, :, None] == groups[:, None]
    offsets = offsets - offsets[:, None].where(tied, math.nan).nanquantile(0.5, -1)
    first, second = pairs.T
    offset = (offsets[:, first] - offsets[:, second] + 0.5) % 1 - 0.5
    tuning = Tuning(offset.where(tied[:, first, second], math.nan), coupling[:, pairs].amax(-1))
    return dsp.shift_frequency(signals, -offsets) if offsets.any() else signals, tuning


def _measure(both: Tensor, max_lag: int, largest: float, band: tuple[float, float] | None) -> Tensor:
    """The offset and the coupling of ``(rows, 2, samples)``, as ``(rows, 2)``. The offset is NaN where none shows."""
    samples, lags = both.shape[-1], 2 * max_lag + 1
    found = torch.full((len(both), 2), math.nan, dtype=torch.float64, device=both.device)
    searchable = SEARCH_VALUES // lags >= min(samples, 4 * lags)
    attempts = [
        (max(STRETCH, 4 * lags), False),
        (SEARCH_VALUES // lags, True) if searchable else (max(LONGEST, 4 * lags), False),
    ]
    for length, search in attempts[: 1 + (searchable or samples > attempts[0][0])]:
        rows = found[:, 0].isnan().nonzero()[:, 0]
        for some in rows.split(max(1, SEARCH_VALUES // (lags * samples)) if search else len(both)) if len(rows) else ():
            stretch = _without_lines(_loudest(_take(both, some), length), band)
            if search:
                tried = torch.arange(-max_lag, max_lag + 1, device=both.device).expand(len(some), -1)
            else:
                turns = stretch[..., 1:] * stretch[..., :-1].conj()
                tried = _correlation(turns - turns.mean(-1, keepdim=True), max_lag).argmax(-1, keepdim=True) - max_lag
            offset, _, nats = _line(stretch, tried, largest)
            clear = nats > CHANCE_NATS + math.log(lags * (1 + 2 * PADDING * largest * stretch.shape[-1]))
            if clear.any():
                found[some[clear]] = _refined(_take(both, some[clear]), stretch[clear], offset[clear], max_lag, largest)
    return found


def _take(values: Tensor, rows: Tensor) -> Tensor:
    """These ``rows``, given in order, with no copy if they are all."""
    return values if len(rows) == len(values) else values[rows]


def _loudest(both: Tensor, length: int) -> Tensor:
    """The stretch of ``length`` samples in which both channels are strongest."""
    if both.shape[-1] <= length:
        return both
    stretches = both.unfold(-1, length, max(1, min(length // 2, both.shape[-1] - length)))
    power = torch.linalg.vector_norm(torch.view_as_real(stretches).flatten(-2), dim=-1).prod(1)
    return stretches[torch.arange(len(both), device=both.device), :, power.argmax(-1)]


def _without_lines(both: Tensor, band: tuple[float, float] | None) -> Tensor:
    """Any two steady tones make a line in the lag product, whether or not they are one signal."""
    samples = both.shape[-1]
    size = dsp.fast_length(samples)
    spectra = torch.fft.fft(both * dsp.taper(samples, samples / 16, both), size)
    power = dsp.power(spectra) + 1e-20
    blocks = F.pad(power.log(), (0, -size % LINE_BINS), mode="circular").unflatten(-1, (-1, LINE_BINS)).mean(-1)
    typical = blocks.exp().repeat_interleave(LINE_BINS, -1)[..., :size]
    gains = (LINE_POWER * typical / power).clamp(max=1)
    if band is not None:
        frequencies = dsp.frequencies(size, both)
        gains = gains * ((frequencies >= band[0]) & (frequencies <= band[1]))
    return torch.fft.ifft(spectra * gains)[..., :samples]


def _correlation(both: Tensor, reach: int) -> Tensor:
    """The squared correlation of ``(rows, 2, samples)``, from lag ``-reach`` to ``reach``."""
    return dsp.power(dsp.cross_correlate(both, torch.tensor([[0, 1]], device=both.device), reach)[:, 0])


def _products(both: Tensor, lags: Tensor, block: int) -> Tensor:
    """The lag products at ``(rows, lags)``, summed over blocks of samples: ``(rows, lags, blocks)``."""
    samples, reach = both.shape[-1] // block * block, int(lags.abs().max())
    shifted = F.pad(both[:, 0], (reach, reach)).unfold(-1, samples, 1)
    rows, second = torch.arange(len(both), device=both.device)[:, None], both[:, 1:, :samples].conj_physical()
    return torch.cat(
        [
            shifted[rows, some + reach].mul_(second).unflatten(-1, (-1, block)).sum(-1)
            for some in lags.split(dsp.at_once(2 * samples, lags), 1)
        ],
        1,
    )


def _line(
    both: Tensor, lags: Tensor, largest: float, near: Tensor | float = 0.0, within: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The frequency and height of the highest ``|A|`` at these lags, and its square over that of the noise.

    It is sought up to the ``largest`` offset, or only ``within`` this much of ``near``, ``(rows, 1, 1)``.
    """
    block = max(1, min(int(DECIMATION / largest), both.shape[-1] // (4 * NEIGHBOURS)))
    products = _products(both, lags, block)
    size = dsp.fast_length(PADDING * products.shape[-1])
    power = dsp.power(torch.fft.fft(products, size))
    frequencies = dsp.frequencies(size, products).double() / block
    inside = ((frequencies - near + 0.5) % 1 - 0.5).abs() <= (within or largest) + 1 / both.shape[-1]
    place = dsp.argmax((power * inside.to(power.dtype)).flatten(1))[1]
    cell = place % size
    around = (cell + torch.arange(-PADDING * NEIGHBOURS, PADDING * NEIGHBOURS + 1, device=cell.device)) % size
    nearby = power.flatten(1).gather(-1, place - cell + around).double()
    shift, height = dsp.cosine_peak(*(nearby[:, PADDING * NEIGHBOURS - 1 :][:, :3].sqrt() + 1e-30).T)
    frequency = frequencies[cell[:, 0]] + shift / (size * block)
    # The noise is that of the cells nearby, since two narrow bands have a hump of it where they meet.
    nats = height.square() * math.log(2) / nearby.median(-1).values
    return frequency, height / (frequency * block).sinc() * frequency.sinc(), nats


def _refined(both: Tensor, stretch: Tensor, offset: Tensor, max_lag: int, largest: float) -> Tensor:
    """``_measure``'s result, from an ``offset`` that shows in a ``stretch`` of the window."""
    length = stretch.shape[-1]
    reach = min(length - 1, max_lag + length // 4)
    cut = _correlation(dsp.shift_frequency(stretch, F.pad(-offset[:, None], (0, 1))), reach).double()
    top, place = cut[:, reach - min(reach, max_lag) : reach + max_lag + 1].max(-1, keepdim=True)
    lag = place - min(reach, max_lag)

    distance = (torch.arange(-reach, reach + 1, device=cut.device) - lag).abs()
    step = distance.where(cut < STEP_HEIGHT**2 * top, 2 * length).argmin(-1, keepdim=True)
    along = (cut.gather(-1, step) / top)[:, 0]
    highest = _line(stretch, step - reach, largest)[1].square() / top[:, 0]
    coupling = ((highest - along) / (1 - along)).clamp(0, 1).where(along < STEP_HEIGHT**2, 1)

    # The whole window resolves the line better, close to where the stretch put it.
    offset, _, nats = _line(both, lag, largest, offset[:, None, None], 0.5 / length)
    # A correction within its own error would only add that error to receivers that are in tune.
    return torch.stack([offset * (offset.abs() * both.shape[-1] * nats.sqrt() > IN_TUNE), coupling], -1)
