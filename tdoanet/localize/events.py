"""Events: the sounds in a recording of any length, found piece by piece."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.checks import as_signals, relative_band
from tdoanet.inputs import Array, Band, as_tensor, positive
from tdoanet.localize.cells import spread
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.detection import Pursuit
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.labels import Detections
from tdoanet.localize.neighbours import SmallNodes, is_large, nearest_sensors
from tdoanet.localize.sounds import FAINTEST, GAP, LONGEST, NOTE, Sound
from tdoanet.model import Deployment, Knowledge
from tdoanet.model.nodes import FREE_CLOCK
from tdoanet.spectrogram import Spectrogram, noise_floor

PIECE = 60.0  # s examined at once, besides the overlap; noise floors follow the recording at this pace
PIECE_SECONDS = 16_000.0  # over all sensors, for a network so large that a piece must be shorter: 500 MB of cells
MARGIN = 0.15  # s kept before and after a sound: its onset is judged against what came before
FADE = 0.005  # s over which `Event.isolate` opens and closes a channel
SMALL_CROSSING = 0.05  # s to cross an array whose sensors all hear every sound, and are cheap to search together
LEAD = 1.5  # frames from the first that holds some of a sound to its start, as a cell spans three
FEWEST_SENSORS = 6  # An event gets so many, seen to hear it or not: its waveform may yet be found there.


@dataclass(frozen=True)
class Event:
    """One sound. Times are seconds from the start of the recording.

    Attributes:
        spans: ``(sensors, 2)``, the times between which each sensor hears it, with a margin. They are equal for a
            sensor that is too far away to be of use.
        sensors: the indices of the others, from the one that heard it best.
        heard: how many of those were seen to hear it.
        onsets: when it starts at each of ``sensors``.
        levels: decibels over the noise at each of ``sensors``, in its own frames and bands.
        band: ``(low, high)`` hertz.
        is_impulse: whether it is a click or a shot, and so no song.
        is_sure: false if only its waveforms can tell it from chance, or from a stronger song that it lies under.
        blur: the frames by which ``onsets`` may be off.
        pattern: ``(frames, bands)`` nats over the noise at its best sensor, and 0 where it has no part.
    """

    spans: Tensor
    sensors: tuple[int, ...]
    heard: int
    onsets: np.ndarray
    levels: np.ndarray
    band: tuple[float, float]
    is_impulse: bool
    is_sure: bool
    pattern: np.ndarray = field(repr=False)
    blur: int = field(repr=False)
    spectrogram: Spectrogram = field(repr=False)

    @property
    def start(self) -> float:
        return float(self.spans.min())

    @property
    def end(self) -> float:
        return float(self.spans.max())

    @property
    def onset(self) -> float:
        """When it first reaches a sensor that heard it."""
        return max(self.start, float(self.onsets[: self.heard].min()))

    @property
    def duration(self) -> float:
        """Of the sound itself."""
        return len(self.pattern) / self.spectrogram.rate

    def at_best(self, count: int) -> "Event":
        """The same for signals that hold only the first ``count`` of ``sensors``, in the recording's order."""
        rows = sorted(self.sensors[:count])
        return replace(
            self,
            spans=self.spans[rows],
            sensors=tuple(rows.index(sensor) for sensor in self.sensors[:count]),
            heard=min(self.heard, count),
            onsets=self.onsets[:count],
            levels=self.levels[:count],
        )

    def isolate(self, signals: Array, sample_rate: float) -> Tensor:
        """Silence each channel outside its span, and other sounds within it.

        ``signals`` is ``(sensors, samples)`` and begins at ``start``.
        """
        signals = as_tensor(signals, "signals")
        if not (signals.is_floating_point() or signals.is_complex()):
            signals = signals.float()
        first, last = (self.spans.to(signals.device) - self.start).float().T[..., None]
        time = torch.arange(signals.shape[-1], device=signals.device) / sample_rate
        gate = (torch.minimum(time - first, last - time) / (FADE * self.spectrogram.tempo)).clamp(0, 1) * (signals != 0)
        # The gate would turn an offset into a step.
        signals = signals - (signals * gate).sum(-1, keepdim=True) / gate.sum(-1, keepdim=True).clamp(min=1)
        rows = list(self.sensors[: self.heard])
        signals[rows] = self._without_others(signals[rows] * (gate[rows] > 0), sample_rate)
        return signals * gate

    def _without_others(self, signals: Tensor, sample_rate: float) -> Tensor:
        """Turn down the loud cells outside the pattern. The noise stays as it is, or it would take on the pattern."""
        spectrogram, samples = self.spectrogram, signals.shape[-1]
        hop = spectrogram.hop
        window = spectrogram.window(signals).sqrt()
        spectra = spectrogram.spectra(signals, window)
        power, reach = dsp.power(spectra), spectrogram.frames(NOTE / 2) + self.blur
        pattern = spread(spread(np.pad(self.pattern > 0, ((reach, reach), (0, 0))), reach, reach), 1, 1, -1)
        own = np.zeros(power.shape, bool)
        cells = pattern @ spectrogram.members.T > 0
        for mask, onset in zip(own, self.onsets[: self.heard], strict=True):
            first = round((onset - self.start) * sample_rate / hop - LEAD + 0.5) - reach
            part = mask[max(0, first) : max(0, first + len(cells))]
            part[:] = cells[max(0, -first) :][: len(part)]
        floor = noise_floor(power, power.amax(-1, keepdim=True) > 0, min(power.shape[1], spectrogram.frames(2 * NOTE)))
        gains = (2 * floor / power.clamp(min=1e-30)).clamp(max=1)
        gains = gains.masked_fill(torch.from_numpy(own).to(gains.device), 1)
        return spectrogram.signals(spectra * gains, samples, window)


@dataclass(frozen=True)
class Detector:
    """Finds the sounds of one piece of a recording at a time. No piece needs anything of another."""

    deployment: Deployment
    spectrogram: Spectrogram
    nodes: SmallNodes
    nearest: np.ndarray  # (sensors, a few): those at which a sound is sought that each hears best
    is_small: bool  # whether every sensor serves every sound
    overlap: int  # samples on each side of a piece
    length: int  # of a piece

    @classmethod
    def of(cls, deployment: Deployment, sample_rate: float, band: Band, is_complex: bool) -> "Detector":
        relative_band(band, sample_rate, is_complex)
        require_near_clocks(deployment)
        spectrogram = Spectrogram.for_onsets(sample_rate, band, is_complex)
        nearest = nearest_sensors(deployment, nodes := SmallNodes.of(deployment))
        places, speed = deployment.sensors.detach().cpu(), float(deployment.speed.detach())
        late = 0 if deployment.offsets is None else float(deployment.offsets.max() - deployment.offsets.min())
        travel = float((places[nearest] - places[:, None]).norm(dim=-1).max()) / speed + late
        travel /= spectrogram.tempo
        seconds = max(min(PIECE, max(PIECE_SECONDS / len(places) - 2 * LONGEST, 2 * LONGEST)), 4 * travel)
        overlap, length = (spectrogram.frames(time) * spectrogram.hop for time in (LONGEST + travel, seconds))
        is_small = not is_large(deployment) and float(torch.pdist(places).max()) / speed + late < SMALL_CROSSING
        return cls(deployment, spectrogram, nodes, nearest, is_small, overlap, length)

    def events(
        self, audio: Audio, start: int, stop: int, limits: tuple[int, int], detections: Detections | None = None
    ) -> list[Event]:
        """The sounds from sample ``start`` to ``stop`` and in the overlap, in order of onset.

        The recording runs between the ``limits``. With ``detections``, sounds are sought from their clips alone.
        """
        first, last = max(limits[0], start - self.overlap), min(limits[1], stop + self.overlap)
        first -= (first - limits[0]) % self.spectrogram.hop  # so that neighbouring pieces have the same frames
        sensors, marked = list(range(self.deployment.count)), None
        if detections is not None:
            sensors = self.nodes.whole(np.unique(self.nearest[detections.sensor])).tolist()
            clips = np.column_stack([detections.starts - GAP * self.spectrogram.tempo, detections.ends])
            frames = ((clips - first / audio.sample_rate) * self.spectrogram.rate).astype(int)
            marked = np.column_stack([detections.sensor, frames[:, 0], frames[:, 1] + 1])
        channels = audio.channels(self.deployment, sensors, first, last - first)
        sounds = Pursuit(channels, last - first, self.spectrogram, self.deployment, self.nodes, marked).sounds()
        return sorted((self._event(sound, first, limits) for sound in sounds), key=lambda event: event.onset)

    def _event(self, sound: Sound, first: int, limits: tuple[int, int]) -> Event:
        spectrogram, count = self.spectrogram, self.deployment.count
        used, blur = count if self.is_small else max(sound.heard, FEWEST_SENSORS), sound.blur
        sensors, lags, levels = sound.sensors[:used], sound.lags[:used], sound.levels[:used]
        sizes = self.nodes.sizes[sensors]
        sensors, lags, levels = self.nodes.whole(sensors), lags.repeat(sizes), levels.repeat(sizes)
        heard = int(sizes[: sound.heard].sum())
        if self.is_small and len(others := np.setdiff1d(np.arange(count), sensors)):
            sensors, blur = np.r_[sensors, others], blur + round(SMALL_CROSSING * spectrogram.rate)
            lags, levels = (np.pad(values, (0, len(others))) for values in (lags, levels))
        onsets = first / spectrogram.sample_rate + (sound.first + lags + LEAD) / spectrogram.rate
        spans = np.full((count, 2), onsets.min())
        margin = MARGIN * spectrogram.tempo
        spans[sensors] = onsets[:, None] + [-margin, len(sound.pattern) / spectrogram.rate + margin]
        # A sensor that was not seen to hear it gets no hint of when it should have, or it would confirm any place.
        spans[sensors[heard:]] = spans.min(), spans.max()
        loud = np.flatnonzero(sound.pattern.max(0) > max(0, sound.pattern.max() - FAINTEST))
        return Event(
            torch.from_numpy(spans.clip(*np.divide(limits, spectrogram.sample_rate))),
            tuple(sensors.tolist()),
            heard,
            onsets,
            levels * (10 / math.log(10)),
            spectrogram.edges(loud[0], loud[-1]),
            sound.is_impulse,
            sound.is_sure,
            sound.pattern,
            blur,
            spectrogram,
        )


def require_near_clocks(deployment: Deployment) -> None:
    """Over a longer search than that of a node that nothing ties, any sound finds a match at the other sensors."""
    if (error := float(Geometry(deployment.on_cpu().flatten(()), 1).stated_error)) > 2 * FREE_CLOCK:
        raise ValueError(
            f"Sounds cannot be matched between clocks that are {error:.3g} s off; the limit is {2 * FREE_CLOCK:g} s. "
            "Run `tdoanet calibrate` with this --clock-std first, and give its table as --sensors."
        )


def detect_events(
    signals: Array,
    sample_rate: float,
    sensors: Array | Deployment,
    *,
    band: Band = None,
    **known: Unpack[Knowledge],
) -> list[Event]:
    """The sounds in one ``(sensors, samples)`` recording, in order of time. The arguments are those of `locate`.

    >>> from tdoanet.simulation.scene import simulate_scene
    >>> scene = simulate_scene()
    >>> len(detect_events(scene.signals, scene.sample_rate, scene.sensors, speed=scene.speed))
    6
    """
    recording = as_signals(signals)
    samples = recording.shape[-1]
    return list(
        scan_events(lambda first, stop: recording[..., first:stop], samples, sample_rate, sensors, band=band, **known)
    )


def scan_events(
    read: Callable[[int, int], Array],
    samples: int,
    sample_rate: float,
    sensors: Array | Deployment,
    *,
    band: Band = None,
    **known: Unpack[Knowledge],
) -> Iterator[Event]:
    """`detect_events` for any length of recording, of which ``read(first, stop)`` gives a stretch of samples."""
    sample_rate, opening = positive(sample_rate, "sample_rate", "hertz"), as_signals(read(0, min(samples, 2048)))
    deployment = Deployment.of(sensors, **known)
    if batch := Geometry.of(deployment.at(0.0) if deployment.changes else deployment, opening)[1]:
        raise ValueError(
            f"Events are detected in one recording at a time, got a batch of {tuple(batch)}. Loop over it."
        )
    stretch = lru_cache(1)(lambda first, stop: as_signals(read(first, stop)).detach())
    audio = Audio(
        lambda first, stop, sensors: stretch(first, stop)[sensors[0] : sensors[-1] + 1],
        sample_rate,
        [(0, samples / sample_rate)],
        [0] * deployment.count,
    )
    then = partial(audio.deployment_at, deployment.at(None), strict=False)
    detector = Detector.of(then(0.0), sample_rate, band, opening.is_complex())
    for start in range(0, samples, detector.length):
        stop = start + detector.length
        detector = replace(detector, deployment=then((start + min(stop, samples)) / 2 / sample_rate))
        events = detector.events(audio, start, stop, (0, samples))
        yield from (event for event in events if start <= round(event.onset * sample_rate) < stop)
