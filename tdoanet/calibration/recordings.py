"""Recordings → arrivals for `calibrate`, with no list of events and with clocks that may be seconds apart.

The loudness of each band is correlated between recorders over long stretches, which aligns them to about a crossing of
the network. Each sound is then cut out where it is loudest, and looked for in the others: first anywhere that the
rough clocks allow, and again within what the first calibration allows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.calibration.calibrate import calibrate
from tdoanet.calibration.coarse import coarse_clocks
from tdoanet.calibration.jumps import narrow_jump
from tdoanet.calibration.report import Calibration
from tdoanet.estimators import estimate_delays
from tdoanet.estimators.decimation import decimated
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.locator import PATH_TIMES
from tdoanet.localize.measurement import PRESENT, Estimator, measure_sources
from tdoanet.localize.neighbours import NEAREST, SmallNodes
from tdoanet.model import Clocks, Deployment
from tdoanet.model.nodes import FREE_CLOCK, numbered
from tdoanet.solvers import EventTable
from tdoanet.solvers.joint.evidence import MEDIAN_DEVIATE
from tdoanet.solvers.pairs import arrivals_from_pairs
from tdoanet.spectrogram import Cells, Spectrogram

MOST_OFFSET = 10.0  # seconds by which free clocks may differ, unless clock_std says more
STRETCH, MOST_STRETCHES = 60.0, 20  # seconds that are aligned as one, and how many of those are read
FRAME, BANDS = 0.032, 32  # seconds and bands of the spectrograms that are aligned
ALIGNED = 7.0  # standard deviations by which two maps' correlation must stand out
WINDOW, FEWEST_WINDOWS = 1.0, 40  # seconds of a sound, which is less in a recording too short for so many
SOUNDS_A_SENSOR = 25  # No more are measured, but a small network is allowed as many as one of NEAREST sensors.
LOUD_RATIO = 4.0  # times the noise floor, beyond it and over a window: a band that holds a sound
FAINTEST = 30  # A band or a frame that is this many times weaker than the loudest is no part of a sound.
UNSURVEYED = 0.3  # seconds of delay that are allowed for without a survey: 100 m in air
TRAVEL_MARGIN = 1.2  # times the longest delay: room for a wrong speed and a rough survey
LONGEST = 8.0  # seconds of one sound
PARTS, SHORTEST_PART = 8, 4096  # of a transmitter's stretch, and the least samples of one
GLIDE = 1.1  # times its band in one window: a sound whose band grows so much with the next is gliding
MARK_ERROR = 1.0  # seconds by which the start and end of a known sound may be off


class KnownSound(NamedTuple):
    """A sound from about ``start`` to ``end`` seconds, at a ``position`` or else on the ``sensor`` so numbered."""

    start: float
    end: float
    position: np.ndarray
    sensor: int = -1


class _Sound(NamedTuple):
    start: float  # in true seconds, at the loudest sensor
    end: float
    sensor: int  # among the recording's heads
    band: tuple[float, float] | None
    strength: float
    known: KnownSound | None = None


class _Recording(NamedTuple):
    audio: Audio
    deployment: Deployment
    spectrogram: Spectrogram
    nodes: SmallNodes

    @classmethod
    def of(cls, audio: Audio, deployment: Deployment) -> "_Recording":
        nodes = SmallNodes.of(
            replace(deployment, clock_std=None, heading_std=None, sensors=deployment.sensors.nan_to_num())
        )
        return cls(audio, deployment, Spectrogram.lasting(FRAME, audio.sample_rate, bands=BANDS), nodes)

    @property
    def heads(self) -> np.ndarray:
        """The sensors that are aligned and searched: a small node is only its first."""
        return np.unique(self.nodes.first)

    def travel(self, deployment: Deployment) -> np.ndarray:
        """The seconds between the heads. Those that move are taken where they are furthest apart."""
        times = np.linspace(
            self.audio.spans[0][0], self.audio.spans[-1][1], 1 if deployment.paths is None else PATH_TIMES
        )
        places = replace(deployment, clocks=None).at(times[:, None]).sensors[..., self.heads, :].unsqueeze(-2)
        lengths = (places - places.transpose(-2, -3)).norm(dim=-1).reshape(-1, len(self.heads), len(self.heads)).amax(0)
        return (lengths / deployment.speed).nan_to_num(UNSURVEYED).fill_diagonal_(0).numpy()

    def cut(self, sensors: Sequence[int], starts: np.ndarray, samples: int) -> tuple[Tensor, np.ndarray]:
        """Conditioned samples from those nearest to ``starts`` on each sensor's clock, and the times of those."""
        firsts = np.round(starts * self.audio.sample_rate).astype(int)
        channels = dict(self.audio.channels(self.deployment, sensors, firsts, samples))
        return torch.stack([channels[sensor] for sensor in sensors]), firsts / self.audio.sample_rate

    def cells(self, starts: np.ndarray, seconds: float) -> Cells:
        """Of every head, with the axes ``(heads, bands, frames)``. A node's are the means over its sensors."""
        rate, everyone = self.audio.sample_rate, self.nodes.whole(self.heads)
        sizes = self.nodes.sizes[self.heads]
        firsts = np.round(starts * rate).astype(int).repeat(sizes)
        channels = self.audio.channels(self.deployment, everyone.tolist(), firsts, round(seconds * rate))
        cells = {sensor: self.spectrogram.cells(signal) for sensor, signal in channels}
        fields = (torch.stack(field).mT.split(sizes.tolist()) for field in zip(*map(cells.get, everyone), strict=True))
        return Cells(*(torch.stack([node.mean(0) for node in field]) for field in fields))


def calibrate_audio(
    audio: Audio, deployment: Deployment, known: Sequence[KnownSound] = (), reference: int | None = None
) -> Calibration:
    """As `calibrate` does from arrivals. The result's clocks are on the recordings' own time axis."""
    if audio.is_iq:
        return _calibrate(*_transmissions(audio, deployment, known), reference=reference)
    stated = math.inf if deployment.clock_std is None else float(deployment.clock_std.max())
    search = MOST_OFFSET if stated == math.inf else 4 * stated
    recording, stretches = _Recording.of(audio, deployment), spread_stretches(audio.spans, max(STRETCH, 4 * search))
    nodes, heads, clock = recording.nodes, recording.heads, numbered(deployment.clock_ids, deployment.count).numpy()
    clocks, limits = _rough_clocks(recording, stretches, search)
    if limits is None:
        raise ValueError(
            f"The recordings have no sound in common within {search:g} s of each other. If their clocks are further "
            "apart, say how far with --clock-std, or give their start times in a start column of the sensor table."
        )
    sounds = _find_sounds(recording, stretches, clocks, known, recording.travel(deployment))
    table = _measure(recording, sounds, clocks, limits)[0]
    found = _calibrate(table, [sound.known for sound in sounds])
    heard = table.values.isfinite().sum(1) >= min(deployment.unknowns, deployment.count)
    sounds = [sound for sound, enough in zip(sounds, heard, strict=True) if enough or sound.known]
    errors = found.deployment.position_std
    assert errors is not None
    if errors.isfinite().all() and "clock" not in found.undetermined:
        limits = recording.travel(found.deployment) + 4 * (float(errors.max() / found.deployment.speed) + found.noise)
        limits += max((abs(jump.size) for jump in found.jumps), default=0)
    # A sensor that the first pass could not tie is tried again with its rough clock.
    is_tied = found.clocks.std(heads, stretches[0][0]) < FREE_CLOCK
    pairs = zip(found.clocks.take(heads).knots, clocks.knots, is_tied, strict=True)
    clocks = Clocks(tuple(new if tied else old for new, old, tied in pairs))
    head = np.searchsorted(heads, nodes.first)
    apart = np.where(clock == clock[:, None], np.inf, limits[head][:, head])
    narrow = partial(narrow_jump, audio, apart, _window(stretches))
    table = _measure(recording, sounds, clocks, limits)[0]
    return _calibrate(table, [sound.known for sound in sounds], reference=reference, narrow=narrow)


def free_arrivals(
    audio: Audio, deployment: Deployment, stretches: Sequence[tuple[float, float]], search: float
) -> tuple[EventTable, np.ndarray]:
    """Sounds that are timed with no trust in the survey or in clocks ``search`` seconds off, and their polarities."""
    recording = _Recording.of(audio, deployment)
    clocks, travel = _rough_clocks(recording, list(stretches), search)[0], recording.travel(deployment)
    nearest = np.sort(travel, 1)[:, :NEAREST].max()
    limits = np.full_like(travel, TRAVEL_MARGIN * (nearest + FRAME * (search > travel.max())))
    # A survey in too small a unit, or too low a speed, only widens the search. The opposite mistakes must fit too.
    return _measure(recording, _find_sounds(recording, list(stretches), clocks, (), travel), clocks, 2 * limits)


def spread_stretches(
    spans: Sequence[tuple[float, float]], seconds: float, most: int = MOST_STRETCHES
) -> list[tuple[float, float]]:
    """Of about so many seconds each, evenly spread over the recordings."""
    parts: list[tuple[float, float]] = []
    for start, end in spans:
        edges = np.linspace(start, end, max(round((end - start) / seconds), 1) + 1)
        parts += zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)
    return [parts[index] for index in np.unique(np.linspace(0, len(parts) - 1, most).round().astype(int))]


def _rough_clocks(
    recording: _Recording, stretches: list[tuple[float, float]], search: float
) -> tuple[Clocks, np.ndarray | None]:
    """The heads' clocks, and the longest delays that those leave; or None if the recordings cannot be aligned."""
    deployment = recording.deployment
    travel, clock = (
        recording.travel(deployment),
        numbered(deployment.clock_ids, deployment.count).numpy()[recording.heads],
    )
    clocks, slack = Clocks.of(sensor=np.arange(len(travel)), offset=0.0), search
    if search > travel.max() and len(np.unique(clock)) > 1:
        if (aligned := _align(recording, stretches, travel, search, clock)) is None:
            return clocks, None
        clocks, slack = aligned, np.median(travel[travel > 0]) + FRAME  # the sources' places pass for offsets
    return clocks, TRAVEL_MARGIN * (travel + slack * (clock != clock[:, None]))


def _window(stretches: list[tuple[float, float]]) -> float:
    return min(WINDOW, sum(end - start for start, end in stretches) / FEWEST_WINDOWS)


def _align(
    recording: _Recording, stretches: list[tuple[float, float]], travel: np.ndarray, search: float, clock: np.ndarray
) -> Clocks | None:
    """The heads' clocks. ``clock`` is the same for those that share one."""
    count, frame = len(travel), 1 / recording.spectrogram.rate
    nearest = np.argsort(travel, 1, kind="stable")[:, 1:NEAREST]
    others = np.where(clock == clock[:, None], np.inf, travel).argmin(1)  # so that a recorder of many channels is tied
    links = {(min(i, j), max(i, j)) for i in range(count) for j in [*nearest[i].tolist(), int(others[i])]}
    pairs = torch.tensor(sorted(links))
    delays = torch.full((len(stretches), len(pairs)), torch.nan, dtype=torch.float64)
    for row, (start, end) in zip(delays, stretches, strict=True):
        # Changes in loudness give a sharp peak, where loudness itself gives one as wide as the sounds are long.
        rises = recording.cells(np.full(count, start), end - start).rise
        frames, recorded = rises.shape[2], rises.any(1, keepdim=True)
        rises = (rises - rises.sum(2, keepdim=True) / recorded.sum(2, keepdim=True).clamp(min=1)) * recorded
        lags, size = min(round((search + travel.max()) / frame), frames * 3 // 4), 2 * frames
        spectra = torch.fft.rfft(rises, size)
        cross = torch.stack([(spectra[i] * spectra[j].conj()).sum(0) for i, j in pairs.tolist()])
        scores = torch.fft.irfft(cross, size).roll(lags, 1)[:, : 2 * lags + 1]
        peak, lag = scores.max(1)
        apart = (torch.arange(2 * lags + 1) - lag.unsqueeze(1)).abs() * frame > 2 * travel.max() + 4 * frame
        clear = (peak > ALIGNED * scores.abs().median(1).values / MEDIAN_DEVIATE) & (
            peak > TRAVEL_MARGIN * (scores * apart).amax(1)
        )
        row[clear] = (lag[clear] - lags).double() * frame
    late = arrivals_from_pairs(delays, pairs, count).numpy()
    event, sensor = np.nonzero(np.isfinite(late) & (np.isfinite(late).sum(1, keepdims=True) > 1))
    if len(np.unique(clock[sensor])) < 2:
        return None
    lines = coarse_clocks(event, clock[sensor], late[event, sensor], np.mean(stretches, 1), clock.max() + 1)
    # Where a stretch is clearly off the line, the clock has jumped, and that stretch's own offset is used.
    middles, sensors = np.mean(stretches, 1)[:, None], np.arange(count)
    off = np.ma.masked_invalid(late - lines(clock, middles))
    off = np.ma.column_stack([np.ma.median(off[:, clock == own], 1) for own in clock]) - np.ma.median(off, 1)[:, None]
    off = off.filled(0)
    times = np.ravel(stretches)[:, None]
    offsets = np.nan_to_num(lines(clock, times)) + (off * (np.abs(off) > travel.max() + 2 * frame)).repeat(2, 0)
    return Clocks.of(sensor=sensors, time=times, offset=offsets)


def _find_sounds(
    recording: _Recording,
    stretches: list[tuple[float, float]],
    clocks: Clocks,
    known: Sequence[KnownSound],
    travel: np.ndarray,
) -> list[_Sound]:
    """The known sounds, and the strongest others at each sensor and time. If those are few, a steady noise serves."""
    count, spectrogram, frame = len(travel), recording.spectrogram, 1 / recording.spectrogram.rate
    width = max(round(_window(stretches) / frame), 2)

    def maps(start: float, end: float) -> Tensor:
        return recording.cells(start + clocks.offset(np.arange(count), start), end - start).level.expm1()

    sounds = []
    for sound in known:
        context = 3 * max(sound.end - sound.start, MARK_ERROR)  # which shows what the usual power is
        first, last = (
            round((context + seconds) / frame) for seconds in (-MARK_ERROR, sound.end - sound.start + MARK_ERROR)
        )
        power = maps(sound.start - context, sound.end + context)[..., first:last]
        loudest = _loudest(power, max(round(min(sound.end - sound.start + MARK_ERROR, LONGEST) / frame), width))
        sounds.append(_sound(spectrogram, sound.start - MARK_ERROR, *loudest, FAINTEST**2)._replace(known=sound))

    others: list[_Sound] = []
    for start, end in stretches:
        power = maps(start, end)
        for first in range(0, power.shape[2] - width + 1, width):
            others += _window_sounds(spectrogram, start + first * frame, power[..., first : first + width], travel)
    margin = travel.max()
    others = [
        one
        for one in _joined(others, frame)
        if not any(one.start < s.end + margin and one.end > s.start - margin for s in sounds)
    ]
    if len(loud := [one for one in others if one.band]) >= FEWEST_WINDOWS / 2:
        others = loud  # a window with nothing loud is mostly the recorder's own noise
    # The strongest are taken from each stretch of time in turn, so that a loud hour does not crowd out the rest.
    most, size = SOUNDS_A_SENSOR * max(count, NEAREST), 10
    groups = np.array_split(np.arange(len(others)), most // size)
    return sounds + [
        others[i] for group in groups for i in sorted(sorted(group, key=lambda i: -others[i].strength)[:size])
    ]


def _joined(sounds: list[_Sound], frame: float) -> list[_Sound]:
    """A sound that glides on into the next window is one sound, since only its whole band has one sharp peak."""
    whole: list[_Sound] = []
    for sound in sounds:
        last = whole[-1] if whole else None
        follows = last and last.start < sound.start < last.end + frame and last.end < sound.end < last.start + LONGEST
        if last and last.band and sound.band and follows:
            band = min(last.band[0], sound.band[0]), max(last.band[1], sound.band[1])
            width, own, before = (high - low for low, high in (band, sound.band, last.band))
            if width <= own + before and own < width / GLIDE:
                whole[-1] = last._replace(end=sound.end, band=band, strength=max(last.strength, sound.strength))
                continue
        whole.append(sound)
    return whole


def _window_sounds(spectrogram: Spectrogram, start: float, power: Tensor, travel: np.ndarray) -> Iterator[_Sound]:
    """The loudest sound of a window and, in a network wider than it is looked for in, the loudest elsewhere."""
    power = power.clone()
    while power.any():
        sound = _sound(spectrogram, start, *_loudest(power, power.shape[2]))
        yield sound
        power[np.argsort(travel[sound.sensor], kind="stable")[:NEAREST]] = 0


def _loudest(power: Tensor, width: int) -> tuple[int, int, Tensor]:
    """The sensor and first frame of the loudest ``width`` frames, and their map."""
    means = power.unfold(2, min(width, power.shape[2]), 1).mean(3)
    sensor, first = divmod(int(means.sum(1).argmax()), means.shape[2])
    return sensor, first, power[sensor, :, first : first + width]


def _sound(
    spectrogram: Spectrogram, start: float, sensor: int, first: int, power: Tensor, faintest: float = FAINTEST
) -> _Sound:
    """Cut down to the bands and frames that hold most of it, unless it is no louder than usual."""
    frame, bands = 1 / spectrogram.rate, power.mean(1)
    start, strength = start + first * frame, float(bands.max())
    if strength < LOUD_RATIO:
        return _Sound(start, start + power.shape[1] * frame, sensor, None, strength)
    loud = (bands >= max(LOUD_RATIO, strength / faintest)).nonzero()[:, 0]
    low, high = int(loud[0]), int(loud[-1]) + 1
    level = power[low:high].mean(0)
    frames = (level > level.max() / faintest).nonzero()[:, 0]
    band = spectrogram.edges(max(low - 1, 0), high)
    return _Sound(start + (int(frames[0]) - 1) * frame, start + (int(frames[-1]) + 2) * frame, sensor, band, strength)


def _measure(
    recording: _Recording, sounds: list[_Sound], clocks: Clocks, limits: np.ndarray
) -> tuple[EventTable, np.ndarray]:
    """What each clock read as the middle of each sound arrived. ``clocks`` and ``limits`` are the heads'.

    Also returns each head's polarity against most others in each sound, or 0; NaN where it was not looked for.
    """
    rate, heads, nodes = recording.audio.sample_rate, recording.heads, recording.nodes
    arrivals, shared = np.full((len(sounds), len(nodes.first)), np.nan), np.zeros((len(sounds), len(nodes.first)))
    polarities, travel = arrivals.copy(), recording.travel(recording.deployment)
    for row, untied, polarity, sound in zip(arrivals, shared, polarities, sounds, strict=True):
        near = np.lexsort((travel[sound.sensor], limits[sound.sensor]))
        near = near[near != sound.sensor][: None if sound.known else NEAREST - 1]
        order, margin = np.append(sound.sensor, near), math.ceil(limits[sound.sensor, near].max(initial=0) * rate)
        length, starts = round((sound.end - sound.start) * rate), sound.start + clocks.offset(order, sound.start)
        sensors, sizes = nodes.whole(heads[order]), nodes.sizes[heads[order]]
        signals, firsts = recording.cut(sensors.tolist(), (starts - margin / rate).repeat(sizes), length + 2 * margin)
        gate = torch.nn.functional.pad(dsp.taper(length, max(length / 16, 1), signals), (margin, margin))
        # Of a node's sensors, the one with the median power speaks for it, since that is neither dead nor noisy.
        members = np.split(np.arange(len(sensors)), sizes.cumsum()[:-1])
        powers = signals.diff().norm(dim=1).numpy()
        speaking = [own[powers[own].argsort()[len(own) // 2]] for own in members]
        late, signs = _delays(signals[speaking], gate, rate, sound, limits[sound.sensor, near])
        polarity[sensors] = 0
        polarity[heads[order]] = signs * np.sign(signs.sum()) * (np.count_nonzero(signs) > 2)
        late[_contradicted(late + firsts[speaking] - starts, limits[order][:, order])] = np.nan
        row[sensors] = late.repeat(sizes)
        for own, speaker, seconds in zip(members, speaking, late, strict=True):
            if len(own) > 1:
                heard = gate.roll(round(seconds * rate)) if np.isfinite(seconds) else 1.0
                times = _within(recording, sensors[own].tolist(), signals[own] * heard, sound)
                row[sensors[own]] = np.nan_to_num(seconds) + times - times[speaker - own[0]]
                untied[sensors[own]] = 0 if np.isfinite(seconds) else FREE_CLOCK
        row[sensors] += firsts - sound.start + (margin + length / 2) / rate
    table = EventTable.of(recording.deployment, arrivals=arrivals, times=[sound.start for sound in sounds])
    return replace(table, deployment=table.deployment.with_shared_errors(torch.from_numpy(shared))), polarities


def _contradicted(late: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Each delay is within its limit from the first sensor, but two may be further apart than their own allows."""
    clashes, wrong = np.abs(late - late[:, None]) > limits, np.zeros(len(late), bool)
    clashes[0] = clashes[:, 0] = False
    while (counts := clashes.sum(1)).any():
        wrong |= counts == counts.max()
        clashes[wrong] = clashes[:, wrong] = False
    return wrong


def _delays(
    signals: Tensor, gate: Tensor, rate: float, sound: _Sound, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of each signal against the first, in which the ``gate`` holds the sound; and their polarities."""
    if len(signals) == 1:
        return np.zeros(1), np.ones(1)
    signals[0] *= gate
    method, pairs = "phat" if sound.band else "ml", [(index, 0) for index in range(1, len(signals))]
    signals, rate = decimated(signals, rate, sound.band, limits.max())
    is_strict = sound.known is None  # a known sound is long, and its neighbours may reach into it
    delays = estimate_delays(
        signals, rate, method=method, pairs=pairs, band=sound.band, max_delay=limits, strict=is_strict
    )
    return np.append(0, delays.delay.where(delays.valid, torch.nan)), np.append(1, delays.polarity * delays.valid)


def _within(recording: _Recording, node: list[int], signals: Tensor, sound: _Sound) -> np.ndarray:
    """The arrivals at one node, from any origin. Its heading may be wrong, so its source may be anywhere."""
    then = recording.audio.deployment_at(recording.deployment, sound.start, strict=False).take(node)
    geometry = Geometry(then.with_sensors(then.sensors).unbounded().flatten(()), 1)
    found = measure_sources(signals[None], Estimator(recording.audio.sample_rate, "scot", sound.band), geometry, 1)
    return found.times[0, 0].masked_fill(found.log_odds[0, 0] < PRESENT, math.nan).numpy()


def _transmissions(
    audio: Audio, deployment: Deployment, known: Sequence[KnownSound]
) -> tuple[EventTable, list[KnownSound]]:
    """Events, and the known source of each. A transmitter is steady, so its whole stretch gives the first delays.

    The receivers are then read from those, so that all are timed at one true instant; and in `PARTS`, so that each
    stretch shows a drift of its own, and samples that were lost between two cannot pass for one.
    """
    rate, count, events, sounds = audio.sample_rate, deployment.count, [], list[KnownSound]()

    def timed(signals: Tensor) -> tuple[Tensor, Tensor]:
        found = estimate_delays(signals, rate, centre_frequency=audio.centre_frequency)
        delays, std = (one.where(found.valid, math.nan) for one in (found.delay, found.std))
        return arrivals_from_pairs(delays, found.pairs, count), std.nanmedian(1).values

    for sound in known:
        first, stop = round(sound.start * rate), round(sound.end * rate)
        late, std = timed(audio.samples(first, stop, range(count))[None])
        shifts = ((late[0] - late.nanmedian()) * rate).nan_to_num().round().long()
        low, high = first + int(shifts.max()), stop + int(shifts.min())
        length, middles = (high - low) // PARTS, torch.tensor([(first + stop) / 2]).double()
        if length >= SHORTEST_PART:
            reads = (
                audio.samples(low + shift, low + shift + PARTS * length, [one])
                for one, shift in enumerate(shifts.tolist())
            )
            parts, errors = timed(torch.cat(list(reads)).unflatten(1, (PARTS, length)).transpose(0, 1))
            if (parts.isfinite() >= late.isfinite()).all():
                late, std = parts + shifts.double() / rate, errors
                middles = low + (torch.arange(PARTS).double() + 0.5) * length
        events.append((late, std / 2**0.5, middles / rate))
        sounds += [sound] * len(late)
    arrivals, std, times = map(torch.cat, zip(*events, strict=True))
    table = EventTable.of(deployment, arrivals=arrivals, std=std.nan_to_num(1).clamp(min=1e-30)[:, None], times=times)
    return table, sounds


def _calibrate(table: EventTable, known: Sequence[KnownSound | None], **options: Any) -> Calibration:
    for values, sound in zip(table.values, known, strict=True):
        if sound and values.isfinite().sum() < 2:
            raise ValueError(
                f"No sound that two recorders heard lies between {sound.start:g} and {sound.end:g} s, where --known "
                "has one. Correct those times, or remove the row."
            )
    dims = table.deployment.dims
    sources = np.reshape([sound.position if sound else np.full(dims, np.nan) for sound in known], (-1, dims))
    on_sensor = np.array([sound.sensor if sound else -1 for sound in known], np.int64)
    return calibrate(table, sources=sources, on_sensor=on_sensor, **options)
