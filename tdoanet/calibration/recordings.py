"""Recordings → arrivals for `calibrate`, with no list of events and with clocks that may be seconds apart.

The loudness of each band is correlated between recorders over long stretches, which aligns them to about a crossing of
the network. Each sound is then cut out where it is loudest, and looked for in the others: first anywhere that the
rough clocks allow, and again within what the first calibration allows.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdoanet.calibration.audio import Audio, narrow_jump
from tdoanet.calibration.calibrate import calibrate
from tdoanet.calibration.coarse import coarse_clocks
from tdoanet.calibration.report import Calibration
from tdoanet.estimators import estimate_delays
from tdoanet.model import Clocks, Deployment
from tdoanet.solvers.joint.table import arrivals_from_pairs

SEARCH = 10.0  # seconds by which free clocks may differ, unless clock_std says more
STRETCH, MOST_STRETCHES = 60.0, 20  # seconds that are aligned as one, and how many of those are read
FRAME, BANDS = 0.016, 32  # seconds and bands of the loudness map
ALIGNED = 7.0  # standard deviations by which two maps' correlation must stand out
NEIGHBOURS = 11  # that each recorder is compared with, and that each sound is looked for in
WINDOW, FEWEST_WINDOWS = 1.0, 40  # seconds of a sound, which is less in a recording too short for so many
SOUNDS_A_SENSOR = 25  # that are measured at most, and at least 12 times as many in all
LOUD = 2.0  # times its usual power, over a window: a band that holds a sound
UNSURVEYED = 0.3  # seconds of delay that are allowed for without a survey: 100 m in air
SLACK = 1.2  # times the longest delay: room for a wrong speed and a rough survey
ROUGH = 1.0  # seconds by which the start and end of a known sound may be off


class KnownSound(NamedTuple):
    """A sound from about ``start`` to ``end`` seconds, at a ``position`` or else on the ``sensor`` so numbered."""

    start: float
    end: float
    position: np.ndarray
    sensor: int = -1


class _Sound(NamedTuple):
    start: float  # in true seconds, at the loudest sensor
    end: float
    sensor: int
    band: tuple[float, float] | None
    strength: float
    known: KnownSound | None = None


def calibrate_audio(
    audio: Audio, deployment: Deployment, known: Sequence[KnownSound] = (), reference: int | None = None
) -> Calibration:
    """As `calibrate` does from arrivals. The result's clocks are on the recordings' own time axis."""
    apart = torch.cdist(deployment.sensors, deployment.sensors) / deployment.speed
    travel = apart.cpu().nan_to_num(UNSURVEYED).fill_diagonal_(0).numpy()
    stated = math.inf if deployment.clock_std is None else float(deployment.clock_std.max())
    search = SEARCH if stated == math.inf else 4 * stated
    stretches = _stretches(audio.spans, search)
    clocks, slack = Clocks.of(sensor=np.arange(len(travel)), offset=0.0), search
    if search > travel.max():
        clocks = _align(audio, stretches, travel, search)
        slack = np.median(travel[travel > 0]) + 2 * FRAME  # the sources' places pass for offsets
    sounds = _find_sounds(audio, stretches, clocks, known, travel)

    limits = SLACK * (travel + slack)
    arrivals = _measure(audio, sounds, clocks, limits)
    found = _calibrate(arrivals, sounds, deployment)
    heard = np.isfinite(arrivals).sum(1) >= min(deployment.unknowns, deployment.count)
    sounds = [sound for sound, enough in zip(sounds, heard, strict=True) if enough or sound.known]
    sensors, errors = found.deployment.sensors, found.deployment.position_std
    assert errors is not None
    if errors.isfinite().all() and "clock" not in found.undetermined:
        limits = ((torch.cdist(sensors, sensors) + 4 * errors.max()) / found.deployment.speed).numpy() + 4 * found.noise
        limits += max((abs(jump.size) for jump in found.jumps), default=0)
    # A sensor that the first pass could not tie is tried again with its rough clock.
    knots = (
        new if tied else old for new, old, tied in zip(found.clocks.knots, clocks.knots, found.clocks.tied, strict=True)
    )
    clocks = Clocks(tuple(knots))
    narrow = partial(narrow_jump, audio, limits, _window(stretches))
    return _calibrate(_measure(audio, sounds, clocks, limits), sounds, deployment, reference=reference, narrow=narrow)


def _stretches(spans: Sequence[tuple[float, float]], search: float) -> list[tuple[float, float]]:
    """Evenly spread over the recordings, and long enough to overlap whatever the offset."""
    parts: list[tuple[float, float]] = []
    for start, end in spans:
        edges = np.linspace(start, end, max(round((end - start) / max(STRETCH, 4 * search)), 1) + 1)
        parts += zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)
    return [parts[index] for index in np.unique(np.linspace(0, len(parts) - 1, MOST_STRETCHES).round().astype(int))]


def _window(stretches: list[tuple[float, float]]) -> float:
    return min(WINDOW, sum(end - start for start, end in stretches) / FEWEST_WINDOWS)


def _loudness(audio: Audio, sensor: int, start: float, end: float) -> Tensor:
    """``(BANDS, frames)``: each band's power over its median. A frame of digital silence is NaN."""
    hop, frames = _hop(audio), max(int((end - start) * audio.sample_rate) // _hop(audio), 1)
    signal = audio.cut(sensor, start, frames * hop)[0].view(frames, hop)
    spectra = torch.fft.rfft(signal * torch.hann_window(hop, dtype=signal.dtype))[:, 1:]
    power = (spectra.real.square() + spectra.imag.square()).view(frames, BANDS, -1).sum(2).T
    power = power.where(power.sum(0) > 0, torch.nan)
    return power / power.nanmedian(1, keepdim=True).values.maximum(1e-8 * power.nanmean())


def _hop(audio: Audio) -> int:
    return max(2 ** round(math.log2(FRAME * audio.sample_rate)), 2 * BANDS)


def _align(audio: Audio, stretches: list[tuple[float, float]], travel: np.ndarray, search: float) -> Clocks:
    count, frame = len(travel), _hop(audio) / audio.sample_rate
    nearest = np.argsort(travel, 1, kind="stable")[:, 1 : NEIGHBOURS + 1]
    pairs = torch.tensor(sorted({(min(i, j), max(i, j)) for i in range(count) for j in nearest[i].tolist()}))
    delays = torch.full((len(stretches), len(pairs)), torch.nan, dtype=torch.float64)
    for row, (start, end) in zip(delays, stretches, strict=True):
        maps = torch.stack([_loudness(audio, sensor, start, end) for sensor in range(count)]).log1p()
        frames = maps.shape[2]
        lags, size = min(round((search + travel.max()) / frame), frames * 3 // 4), 2 * frames
        # Changes in loudness give a sharp peak, where loudness itself gives one as wide as the sounds are long.
        spectra = torch.fft.rfft((maps - _smoothed(maps, 17)).nan_to_num(), size)
        cross = torch.stack([(spectra[i] * spectra[j].conj()).sum(0) for i, j in pairs.tolist()])
        scores = torch.fft.irfft(cross, size).roll(lags, 1)[:, : 2 * lags + 1]
        peak, lag = scores.max(1)
        apart = (torch.arange(2 * lags + 1) - lag.unsqueeze(1)).abs() * frame > 2 * travel.max() + 4 * frame
        clear = (peak > ALIGNED * scores.abs().median(1).values * 1.48) & (peak > 1.2 * (scores * apart).amax(1))
        row[clear] = (lag[clear] - lags).double() * frame
    late = arrivals_from_pairs(delays, pairs, count).numpy()
    event, sensor = np.nonzero(np.isfinite(late) & (np.isfinite(late).sum(1, keepdims=True) > 1))
    if not len(event):
        raise ValueError(
            f"The recordings have no sound in common within {search:g} s of each other. If their clocks are further "
            "apart, say how far with --clock-std, or give their start times in a start column of the sensor table."
        )
    lines = coarse_clocks(event, sensor, late[event, sensor], np.mean(stretches, 1), count)
    # Where a stretch is clearly off the line, the clock has jumped, and that stretch's own offset is used.
    middles, sensors = np.mean(stretches, 1)[:, None], np.arange(count)
    off = np.ma.masked_invalid(late - lines(sensors, middles))
    off = (off - np.ma.median(off, 1)[:, None]).filled(0)
    times = np.ravel(stretches)[:, None]
    offsets = np.nan_to_num(lines(sensors, times)) + np.where(np.abs(off) > travel.max() + 2 * frame, off, 0).repeat(
        2, 0
    )
    return Clocks.of(sensor=sensors, time=times, offset=offsets)


def _smoothed(maps: Tensor, frames: int) -> Tensor:
    """The running mean along the last axis, over an odd number of ``frames``, without the NaNs."""
    pool = torch.nn.AvgPool1d(frames, 1, frames // 2)
    return pool(maps.nan_to_num()) / pool(maps.isfinite().to(maps.dtype))


def _find_sounds(
    audio: Audio, stretches: list[tuple[float, float]], clocks: Clocks, known: Sequence[KnownSound], travel: np.ndarray
) -> list[_Sound]:
    """The known sounds, and the strongest others at each sensor and time. If those are few, a steady noise serves."""
    count, frame = len(travel), _hop(audio) / audio.sample_rate
    width = max(round(_window(stretches) / frame), 2)

    def maps(start: float, end: float) -> Tensor:
        starts = start + clocks.offset(np.arange(count), start)
        each = [_loudness(audio, sensor, first, first + end - start + frame / 2) for sensor, first in enumerate(starts)]
        return torch.stack([one[:, : min(other.shape[1] for other in each)] for one in each]).nan_to_num()

    sounds = []
    for sound in known:
        context = 3 * max(sound.end - sound.start, ROUGH)  # which shows what the usual power is
        first, last = (round((context + seconds) / frame) for seconds in (-ROUGH, sound.end - sound.start + ROUGH))
        power = maps(sound.start - context, sound.end + context)[..., first:last]
        loudest = _loudest(power, min(round(2 * WINDOW / frame), max(round((sound.end - sound.start) / frame), width)))
        sounds.append(_sound(audio, sound.start - ROUGH, *loudest)._replace(known=sound))

    others: list[_Sound] = []
    for start, end in stretches:
        power = maps(start, end)
        for first in range(0, power.shape[2] - width + 1, width):
            others += _window_sounds(audio, start + first * frame, power[..., first : first + width], travel)
    margin = travel.max()
    others = [
        one for one in others if not any(one.start < s.end + margin and one.end > s.start - margin for s in sounds)
    ]
    if len(loud := [one for one in others if one.band]) >= FEWEST_WINDOWS / 2:
        others = loud  # a window with nothing loud is mostly the recorder's own noise
    # The strongest are taken from each stretch of time in turn, so that a loud hour does not crowd out the rest.
    most, size = SOUNDS_A_SENSOR * max(count, NEIGHBOURS + 1), 10
    groups = np.array_split(np.arange(len(others)), most // size)
    return sounds + [
        others[i] for group in groups for i in sorted(sorted(group, key=lambda i: -others[i].strength)[:size])
    ]


def _window_sounds(audio: Audio, start: float, power: Tensor, travel: np.ndarray) -> Iterator[_Sound]:
    """The loudest sound of a window and, in a network wider than it is looked for in, the loudest elsewhere."""
    power = power.clone()
    while power.any():
        sound = _sound(audio, start, *_loudest(power, power.shape[2]))
        yield sound
        power[np.argsort(travel[sound.sensor], kind="stable")[: NEIGHBOURS + 1]] = 0


def _loudest(power: Tensor, width: int) -> tuple[int, int, Tensor]:
    """The sensor and first frame of the loudest ``width`` frames, and their map."""
    means = power.unfold(2, min(width, power.shape[2]), 1).mean(3)
    sensor, first = divmod(int(means.sum(1).argmax()), means.shape[2])
    return sensor, first, power[sensor, :, first : first + width]


def _sound(audio: Audio, start: float, sensor: int, first: int, power: Tensor) -> _Sound:
    """Cut down to the bands and frames that hold most of it, unless it is no louder than usual."""
    frame, bands = _hop(audio) / audio.sample_rate, power.mean(1)
    start, strength = start + first * frame, float(bands.max())
    if strength < LOUD:
        return _Sound(start, start + power.shape[1] * frame, sensor, None, strength)
    loud = (bands >= max(LOUD, strength / 30)).nonzero()[:, 0]
    low, high = int(loud[0]), int(loud[-1]) + 1
    level = power[low:high].mean(0)
    frames = (level > level.max() / 30).nonzero()[:, 0]
    step = audio.sample_rate / 2 / BANDS
    band = max(low - 0.5, 0) * step, min(high + 0.5, BANDS) * step
    return _Sound(start + (int(frames[0]) - 1) * frame, start + (int(frames[-1]) + 2) * frame, sensor, band, strength)


def _measure(audio: Audio, sounds: list[_Sound], clocks: Clocks, limits: np.ndarray) -> np.ndarray:
    """``(sounds, sensors)``: what each clock read as the middle of each sound arrived, less the sound's ``start``."""
    rate, arrivals = audio.sample_rate, np.full((len(sounds), len(limits)), np.nan)
    for row, sound in zip(arrivals, sounds, strict=True):
        near = np.argsort(limits[sound.sensor], kind="stable")
        near = near[near != sound.sensor][: None if sound.known else NEIGHBOURS]
        sensors, margin = [sound.sensor, *near.tolist()], math.ceil(limits[sound.sensor, near].max() * rate)
        length, starts = round((sound.end - sound.start) * rate), sound.start + clocks.offset(sensors, sound.start)
        cuts = [audio.cut(*place, length + 2 * margin) for place in zip(sensors, starts - margin / rate, strict=True)]
        signals = torch.stack([signal for signal, _ in cuts])
        signals[0] *= _taper(length, margin)
        pairs = [(index, 0) for index in range(1, len(sensors))]
        delays = estimate_delays(
            signals,
            rate,
            method="phat" if sound.band else "ml",
            pairs=pairs,
            band=sound.band,
            max_delay=limits[sound.sensor, near],
        )
        late = np.append(0, delays.delay.double().where(delays.valid, torch.nan).numpy())
        row[sensors] = late + [first - sound.start for _, first in cuts] + (margin + length / 2) / rate
    return arrivals


def _taper(length: int, margin: int) -> Tensor:
    edge = torch.minimum(torch.arange(length), torch.arange(length).flip(0)) / max(length / 16, 1)
    return torch.nn.functional.pad(edge.clamp(max=1), (margin, margin))


def _calibrate(arrivals: np.ndarray, sounds: list[_Sound], deployment: Deployment, **options: Any) -> Calibration:
    for row, sound in zip(arrivals, sounds, strict=True):
        if sound.known and np.isfinite(row).sum() < 2:
            raise ValueError(
                f"No sound that two recorders heard lies between {sound.known.start:g} and {sound.known.end:g} s, "
                "where --known has one. Correct those times, or remove the row."
            )
    unknown = KnownSound(0, 0, np.full(deployment.dims, np.nan))
    places: Any = [sound.known or unknown for sound in sounds]
    return calibrate(
        deployment,
        arrivals=arrivals,
        times=np.array([sound.start for sound in sounds]),
        sources=np.array([place.position for place in places]).reshape(-1, deployment.dims),
        on_sensor=np.array([place.sensor for place in places], np.int64),
        **options,
    )
