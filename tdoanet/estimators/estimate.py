"""``estimate_delays``: one entry point for every method, and its result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators import aed, auto, checks, gcc, neural, validity
from tdoanet.estimators.common_mode import remove_common_mode
from tdoanet.estimators.onset import correlate_onsets
from tdoanet.estimators.response import Amended, Job, Peak, Response
from tdoanet.estimators.tuning import AMBIGUOUS, Tuning, retune
from tdoanet.geometry import all_pairs
from tdoanet.inputs import Array, as_pairs, as_tensor, choose, needs_graph, positive

PART_SAMPLES = 2**21  # of signals conditioned at once
PART_LAGS = 2**18  # of responses searched at once
GPU_PARTS = 16  # a GPU takes this many times more at once
DEAD = (math.nan, math.inf, 0, 1, False, False)  # the peak of a pair with a dead channel

METHODS: dict[str, Callable[[Job], Response]] = {
    "auto": auto.choose_method,
    **{name: partial(gcc.correlate, weighting=weighting) for name, weighting in gcc.WEIGHTINGS.items()},
    "aed": aed.adapt,
    "onset": correlate_onsets,
    "neural": neural.run_shipped,
}


@dataclass(frozen=True)
class Delays:
    """The delay ``t_i - t_j`` of each pair ``(i, j)``. Fields are ``(..., pairs)`` unless noted.

    Attributes:
        delay: Seconds; positive when the signal reaches ``i`` later. NaN where a channel is silent or not finite.
        std: The spread within the chosen peak, in seconds.
        confidence: The probability that the true delay lies in the chosen peak.
        polarity: 1, or -1 where one channel is the other's negative.
        valid: False where the peak is no more than chance would give, or one delay does not describe the pair.
            ``delay`` is then still the best guess.
        pairs: ``(pairs, 2)`` sensor indices.
        lags: ``(lags,)`` seconds, with ``response=True``.
        response: ``(..., pairs, lags)``: a normalised correlation, or a network's probability of each lag.
        evidence: ``(..., pairs, lags)``: the log-likelihood ratio of a delay at each lag against unrelated channels;
            minus infinity past the pair's limit, and 0 for a dead channel.
        frequency_offset: For IQ, the hertz by which the signal lies higher at ``i`` than at ``j``; NaN where the pair
            shares none.
    """

    delay: Tensor
    std: Tensor
    confidence: Tensor
    polarity: Tensor
    valid: Tensor
    pairs: Tensor
    lags: Tensor | None = None
    response: Tensor | None = None
    evidence: Tensor | None = None
    frequency_offset: Tensor | None = None
    _near: Callable[[Tensor], tuple[Tensor, Tensor]] | None = field(default=None, repr=False, compare=False)

    def near(self, guess: Array) -> tuple[Tensor, Tensor]:
        """The delay and std of the peak at or beside each ``guess`` in seconds, whether or not it is the highest."""
        if self._near is None:
            raise ValueError("near() needs the whole response. Call estimate_delays with response=True.")
        return self._near(as_tensor(guess, "guess").detach().to(self.delay.device, torch.float64).expand_as(self.delay))


def estimate_delays(
    signals: Array,
    sample_rate: float,
    *,
    method: str | torch.nn.Module = "auto",
    max_delay: Array | None = None,
    band: Sequence[float] | None = None,
    pairs: Array | None = None,
    response: bool = False,
    centre_frequency: float | None = None,
    max_offset: float | None = None,
    keep_common: bool = False,
    strict: bool = True,
) -> Delays:
    """Estimate the delay ``t_i - t_j`` between pairs of sensors, to below one sample.

    Args:
        signals: ``(..., sensors, samples)`` of integer, float or complex (IQ) samples.
        sample_rate: In hertz.
        method: A name in ``tdoanet.estimators.METHODS``, or a model from ``tdoanet.load``.
        max_delay: Seconds: a number, or anything that broadcasts to ``(..., pairs)``. ``None`` searches every lag.
        band: ``(low, high)`` in hertz. For IQ either may be negative.
        pairs: ``(pairs, 2)`` sensor indices; by default all ``i < j``.
        response: Whether to keep the response over lags as well.
        centre_frequency: For IQ, in hertz. Each receiver may then be 50 ppm of it off, if that is more than 10 kHz.
        max_offset: For IQ, the hertz by which each receiver may be off, in place of that. 0 takes them to be in tune.
        keep_common: Whether ``"auto"`` skips cancelling what reaches three or more channels by wire.
        strict: Whether ``valid`` also needs a delay that holds throughout the window, and adds up round loops.

    >>> sound = torch.randn(4111, generator=torch.Generator().manual_seed(0))
    >>> delays = estimate_delays([sound[:4096], sound[15:]], 16_000, max_delay=0.01)
    >>> round(delays.delay.item() * 16_000, 2), delays.valid.item()
    (15.0, True)
    """
    estimator = (
        partial(neural.run_model, model=method)
        if isinstance(method, torch.nn.Module)
        else choose(METHODS, method, "method")
    )
    sample_rate = positive(sample_rate, "sample_rate", "hertz")
    signals = checks.as_signals(signals)
    sensors, device = signals.shape[-2], signals.device
    pairs = all_pairs(sensors, device) if pairs is None else as_pairs(pairs, sensors, device)
    if not pairs.shape[0]:
        raise ValueError("pairs is empty. Name at least one pair, or leave it out to get them all.")
    limits, max_lag = checks.lag_limits(max_delay, sample_rate, signals, pairs.shape[0])
    shape = (*signals.shape[:-2], pairs.shape[0])
    whole = Job(
        signals.reshape(-1, *signals.shape[-2:]),
        sample_rate,
        pairs,
        limits,
        max_lag,
        checks.relative_band(band, sample_rate, signals.is_complex()),
    )
    mistuning = checks.largest_offset(sample_rate, centre_frequency, max_offset)
    if not limits.numel():
        return _no_delays(shape, pairs, response, signals.is_complex())
    if method == "auto" and sensors > 2 and not keep_common:
        crossing = limits.amax(-1)[:, None, None] / sample_rate
        whole = replace(whole, signals=remove_common_mode(whole.signals, sample_rate, crossing, True, copies=False))

    peaks, responses, offsets = [], [], []
    with torch.inference_mode(not needs_graph(signals, method)):  # the result is assembled outside it, to be usable
        for job, alive, tuning in _parts(whole, mistuning):
            part = estimator(job)
            peak, ceiling = _judged(job, part, alive, tuning, method == "onset", strict)
            peaks.append(peak)
            if response:
                responses.append(part if ceiling is None else Amended(part, peak, ceiling=ceiling))
            if tuning is not None:  # a peak with no correction shows an offset too small to matter
                offsets.append(tuning.offset.masked_fill(tuning.offset.isnan() & peak.valid, 0))
        if len(peaks) > 1:
            peak = Peak(*(_join(field, limits.shape) for field in zip(*peaks, strict=True)))
        if strict and pairs.shape[0] > 2:
            peak = peak._replace(valid=validity.closes_loops(peak, pairs, sensors, part.step))
    delay, std, confidence, polarity, valid, _ = peak if limits.shape == shape else (one.view(shape) for one in peak)
    delays = Delays(
        delay=delay / sample_rate,
        std=std / sample_rate,
        confidence=confidence.clone(),
        polarity=polarity.long(),
        valid=valid.clone(),
        pairs=pairs,
        frequency_offset=_join(offsets, shape) * sample_rate if offsets else None,
    )
    return _with_response(delays, responses, [peak.valid.shape for peak in peaks], sample_rate) if response else delays


def delays_of(response: Response, pairs: Tensor, alive: Tensor, sample_rate: float) -> Delays:
    """From a response that was made elsewhere, with none of the tests of its peaks. ``alive`` is ``(batch, pairs)``."""
    best = Peak(*(field.where(alive, dead) for field, dead in zip(response.best(), DEAD, strict=True)))
    delays = Delays(
        best.delay / sample_rate, best.std / sample_rate, best.confidence, best.polarity.long(), best.valid, pairs
    )
    return _with_response(delays, [response], [alive.shape], sample_rate)


def _judged(
    job: Job, response: Response, alive: Tensor | None, tuning: Tuning | None, onsets: bool, strict: bool
) -> tuple[Peak, Tensor | None]:
    """The best peak once it has been tested, and the most nats of evidence that each pair may keep, if limited."""
    peak, ceiling = response.best(), None
    if alive is not None:
        peak = Peak(*(field.where(alive, dead) for field, dead in zip(peak, DEAD, strict=True)))
    if examined := validity.examine(job, response, peak, onsets=onsets, drift=strict):
        valid, nats = examined
        peak = peak._replace(valid=valid, confidence=peak.confidence * (nats - validity.CLEAR_STDS**2 / 2).sigmoid())
        ceiling = None if onsets else nats
    if tuning is not None:
        ambiguous = tuning.coupling > AMBIGUOUS
        std = (peak.std / (1 - tuning.coupling).sqrt()).where(~ambiguous, peak.std.maximum(job.limits))
        peak = peak._replace(std=std, confidence=peak.confidence * ~ambiguous, valid=peak.valid & ~ambiguous)
        ceiling = (torch.full_like(std, math.inf) if ceiling is None else ceiling).masked_fill(ambiguous, 0)
    return peak, ceiling


def _parts(whole: Job, mistuning: float) -> Iterator[tuple[Job, Tensor | None, Tuning | None]]:
    """Conditioned parts of bounded size, in the order of the result, with which pairs are alive, unless all are."""
    _, sensors, samples = whole.signals.shape
    factor = 1 if whole.signals.is_cpu else GPU_PARTS
    pairs_at_once = max(1, factor * PART_LAGS // (2 * whole.max_lag + 1))
    rows = max(1, min(factor * PART_SAMPLES // (sensors * samples), pairs_at_once // whole.pairs.shape[0]))
    if rows == 1:  # splitting one item's pairs repeats the work on its sensors, so it is the last resort
        pairs_at_once = max(1, 32 * factor * PART_LAGS // (2 * whole.max_lag + min(samples, 2 * gcc.SEGMENT) // 4))
    for recorded, row_limits in zip(dsp.split(whole.signals, rows), dsp.split(whole.limits, rows), strict=True):
        signals, alive = checks.condition(recorded)
        tunings: Sequence[Tuning | None] = [None] * -(-whole.pairs.shape[0] // pairs_at_once)
        if signals.is_complex():
            signals, tuning = retune(signals, whole.pairs, whole.max_lag, mistuning, whole.band)
            tunings = [Tuning(*some) for some in zip(*(field.split(pairs_at_once, 1) for field in tuning), strict=True)]
        for pairs, limits, part in zip(
            dsp.split(whole.pairs, pairs_at_once), dsp.split(row_limits, pairs_at_once, 1), tunings, strict=True
        ):
            job = Job(signals, whole.sample_rate, pairs, limits, whole.max_lag, whole.band, recorded)
            yield job, None if alive is None else alive[:, pairs].all(-1), part


def _join(parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    joined = parts[0] if len(parts) == 1 else torch.cat([part.flatten(0, 1) for part in parts])
    return joined if joined.shape == shape else joined.reshape(shape)


def _with_response(delays: Delays, responses: list[Response], sizes: list[torch.Size], sample_rate: float) -> Delays:
    shape, dead = delays.delay.shape, delays.delay.isnan()
    response, evidence = (
        _join(curve, (*shape, -1)) for curve in zip(*(part.curves() for part in responses), strict=True)
    )
    reach = response.shape[-1] // 2
    lags = torch.arange(-reach, reach + 1, dtype=torch.float64, device=dead.device) * (responses[0].step / sample_rate)
    response = response.masked_fill(dead[..., None], 0)  # also a copy, which is usable outside inference mode
    if not dead.is_cpu or dead.any():  # asking would make a GPU wait
        evidence = evidence.masked_fill(dead[..., None] & evidence.isfinite(), 0)
    near = partial(_near, responses, sizes, dead, sample_rate)
    return replace(delays, lags=lags, response=response, evidence=evidence, _near=near)


def _near(
    responses: list[Response], sizes: list[torch.Size], dead: Tensor, sample_rate: float, guess: Tensor
) -> tuple[Tensor, Tensor]:
    """``Delays.near`` over the parts of a job."""
    if not responses:
        return guess, guess
    guesses = (guess.nan_to_num() * sample_rate).flatten().split([size.numel() for size in sizes])
    found = [part.near(some.view(size)) for part, some, size in zip(responses, guesses, sizes, strict=True)]
    delay, std = (_join(field, guess.shape) / sample_rate for field in zip(*found, strict=True))
    return delay.masked_fill(dead | guess.isnan(), math.nan), std.masked_fill(dead, math.inf)


def _no_delays(shape: tuple[int, ...], pairs: Tensor, response: bool, iq: bool) -> Delays:
    empty = torch.zeros(shape, dtype=torch.float64, device=pairs.device)
    delays = Delays(empty, empty, empty, empty.long(), empty.bool(), pairs, frequency_offset=empty if iq else None)
    if not response:
        return delays
    return replace(
        delays,
        lags=empty.new_zeros(1),
        response=empty[..., None],
        evidence=empty[..., None],
        _near=partial(_near, [], [], delays.valid, 1.0),
    )
