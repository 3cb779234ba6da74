"""A survey: stretches of the recordings in which the calls are found and located."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, Unpack

import numpy as np
import torch

from tdoanet.inputs import Array, Band, as_real
from tdoanet.localize.cells import spectrum_of
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.detection import WITNESSES
from tdoanet.localize.events import FEWEST_SENSORS, Detector, Event
from tdoanet.localize.history import History
from tdoanet.localize.labels import Detections
from tdoanet.localize.locate import checked_sources
from tdoanet.localize.locator import Calls, Locator
from tdoanet.localize.measurement import Estimator
from tdoanet.localize.naming import named
from tdoanet.localize.sounds import GAP, LONGEST
from tdoanet.localize.windows import Heard, Window, batches, marked_window, steady_windows
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers import Status
from tdoanet.solvers.noise import ELLIPSE_SCALE

SPARE = 3  # sensors beyond a position's unknowns: enough to name a faulty one. Further ones add cost, and echoes
ROUGH_SURVEY = 0.5  # m: a survey's errors above this outweigh a faint sensor's, and two more sensors average them down
LEAST_OVERLAP = 0.1  # of two spectra, by Bhattacharyya's coefficient: with less, a sound is not that label's
LABEL_SHARE = 0.05  # of a label's spectrum, left out at each end of its band


class Stretch(NamedTuple):
    """A task. It owns the calls that start from sample ``start`` to ``stop``, and may read between the ``limits``."""

    start: int
    stop: int
    limits: tuple[int, int]
    detections: Detections | None  # those that reach into it or its overlap


class Call(NamedTuple):
    """What is known of a call before it is located."""

    window: Window
    is_song: bool = False
    is_sure: bool = True  # if not, it gets a row only if its waveforms place it


@dataclass(frozen=True)
class Survey:
    """Turns each `Stretch` into its `Calls`. No stretch needs anything of another."""

    locator: Locator
    detector: Detector
    spectra: np.ndarray | None  # (labels, bands)

    @classmethod
    def of(cls, locator: Locator, detections: Detections | None) -> "Survey":
        audio = locator.audio
        detector = Detector.of(locator.anywhere(0), audio.sample_rate, locator.estimator.band, audio.is_iq)
        return cls(locator, detector, None if detections is None else detections.spectra(audio, detector.spectrogram))

    def stretches(self, detections: Detections | None) -> Iterator[Stretch]:
        """All of the recordings, or else only where there are detections."""
        rate, length, overlap = self.locator.audio.sample_rate, self.detector.length, self.detector.overlap
        reached = None if detections is None else np.maximum.accumulate(detections.ends)
        for limits in self.locator.audio.limits():
            for start in range(*limits, length):
                stop = min(start + length, limits[1])
                if detections is None or reached is None:
                    yield Stretch(start, stop, limits, None)
                    continue
                first = reached.searchsorted((start - overlap) / rate, "right")
                some = detections[first : detections.starts.searchsorted((stop + overlap) / rate)]
                if len(some):
                    yield Stretch(start, stop, limits, some)

    def __call__(self, stretch: Stretch) -> Calls:
        rate, detections = self.locator.audio.sample_rate, stretch.detections
        if detections is None:
            calls = [self._call(event) for event in self._events(stretch, stretch.start, stretch.stop, None)]
        else:
            calls = self._detected_calls(stretch, detections)
        first, last = stretch.start == stretch.limits[0], stretch.stop == stretch.limits[1]
        calls = [
            call
            for call in calls
            if (first or stretch.start <= round(call.window.start * rate))
            and (last or round(call.window.start * rate) < stretch.stop)
        ]
        calls.sort(key=lambda call: call.window.start)
        found = Calls.join([Calls.none(self.locator.deployment.dims), *map(self._locate, calls)])
        is_placed = (found.status < Status.UNDERDETERMINED).numpy()[:: self.locator.sources or 1]
        kept = np.array([call.is_sure for call in calls], bool) | is_placed
        kept = kept.repeat(self.locator.sources) if self.locator.sources else kept & ~self._are_parts(found, calls)
        return found[torch.from_numpy(kept)]

    def named(self, parts: Iterable[Calls], detections: Detections | None) -> Iterable[Calls]:
        """The calls of all the stretches in turn, with their labels if there are ``detections``."""
        parts = chain([Calls.none(self.locator.deployment.dims)], parts)
        return parts if detections is None else named(parts, self._of_nodes(detections), self.detector.nearest)

    def _of_nodes(self, detections: Detections) -> Detections:
        return replace(detections, sensor=self.detector.nodes.first[detections.sensor])

    def _locate(self, call: Call) -> Calls:
        """Onsets would only find again the lags of a sound that is not sure."""
        locator, estimator = self.locator, self.locator.estimator
        if not call.is_sure and estimator.method == "auto" and not locator.audio.is_iq:
            locator = replace(locator, estimator=estimator.using("scot"))
        return locator([call.window])

    def _are_parts(self, found: Calls, calls: list[Call]) -> np.ndarray:
        """Which rows belong to an ``ok`` one that is longer, or the only one that is: by time and ellipse.

        Spectrograms time a slow note or an overtone too roughly to tell that it belongs to a song. Waveforms do not.
        """
        ok, tempo, time = found.ok.numpy(), self.detector.spectrogram.tempo, found.time.numpy()
        places, variances = found.position.numpy()[:, :2], found.covariance.numpy()[:, :2, :2]
        bar = ELLIPSE_SCALE * np.sqrt(np.linalg.eigvalsh(np.nan_to_num(variances, posinf=0))[:, 1])
        length, is_song = found.duration.numpy(), np.array([call.is_song for call in calls], bool)
        shared = np.minimum.outer(time + length, time + length) - np.maximum.outer(time, time)
        whole = np.maximum.outer(time + length, time + length) - np.minimum.outer(time, time)
        is_next = np.outer(is_song, is_song) & (shared > -GAP * tempo) & (whole < LONGEST * tempo)
        within = ((shared > length[:, None] / 2) | is_next) & (length[:, None] > 0) & ok
        within &= np.linalg.norm(places[:, None] - places, axis=-1) < np.add.outer(bar, bar)
        return (within & np.less.outer(*[np.lexsort((length, ok)).argsort()] * 2)).any(1)

    def _events(self, stretch: Stretch, start: int, stop: int, detections: Detections | None) -> list[Event]:
        audio = self.locator.audio
        detector = replace(self.detector, deployment=self.locator.anywhere((start + stop) / 2 / audio.sample_rate))
        return detector.events(audio, start, stop, stretch.limits, detections)

    def _detected_calls(self, stretch: Stretch, detections: Detections) -> list[Call]:
        assert self.spectra is not None
        rate, nearest = self.locator.audio.sample_rate, self.detector.nearest
        start = min(max(stretch.start, round(detections.starts.min() * rate)), stretch.stop)
        stop = max(min(stretch.stop, round(detections.ends.max() * rate)), start)
        detections = self._of_nodes(detections)
        events = self._events(stretch, start, stop, detections)
        calls, is_left = [], np.ones(len(detections), bool)
        for event in events:
            heard = np.array(event.sensors[: event.heard])
            rows = detections.touched(heard, event.onsets[: event.heard], event.duration, event.band).row
            spectra = self.spectra[detections.label[rows]]
            rows = rows[(np.sqrt(spectra * spectrum_of(event.pattern)).sum(1) > LEAST_OVERLAP) | ~spectra.any(1)]
            calls += [self._call(event)] if len(rows) else []
            is_left[rows] = False
        groups = detections.groups(np.flatnonzero(is_left), nearest)
        clips = [self._unfound(detections, rows) for rows in groups]
        others = [*clips, *(self._call(event).window for event in events if clips)]
        return calls + [Call(_unless_shared(clip, others)) for clip in clips]

    def _call(self, event: Event) -> Call:
        rate, count = self.locator.audio.sample_rate, len(event.sensors)
        if not self.detector.is_small:
            deployment = self.detector.deployment
            is_rough = deployment.position_std is not None and bool(deployment.position_std.median() > ROUGH_SURVEY)
            most = max(FEWEST_SENSORS, deployment.unknowns + SPARE) + 2 * is_rough
            count = int((np.isin(event.sensors, self.detector.nodes.first).cumsum() <= most).sum())
        best = event.at_best(count)
        onsets, levels = (values[: event.heard].tolist() for values in (event.onsets, event.levels))
        window = Window(
            -1,
            round(event.onset, 3),
            round(min(float(event.onsets[: event.heard].max()) + event.duration, event.end), 3),
            round(best.start * rate),
            round(best.end * rate),
            tuple(sorted(event.sensors[:count])),
            event.band,
            partial(best.isolate, sample_rate=rate),
            Heard(onsets, levels, event.duration, spectrum_of(event.pattern).tolist()),
            event.sensors[: event.heard],
        )
        return Call(window, not event.is_impulse, event.is_sure)

    def _band(self, spectrum: np.ndarray) -> Band:
        """The hertz that hold nearly all of a spectrum, and one more band on each side."""
        first, last = spectrum.cumsum().searchsorted(spectrum.sum() * np.array([LABEL_SHARE, 1 - LABEL_SHARE]))
        return self.detector.spectrogram.edges(max(0, first - 1), last + 1) if spectrum.any() else None

    def _unfound(self, detections: Detections, rows: np.ndarray) -> Window:
        """Detections that no sound reaches into. Their clip is searched in their label's band."""
        assert self.spectra is not None
        best = detections.best(rows)
        start, end = float(detections.starts[best]), float(detections.ends[best])
        recorders = detections.recorders(rows)
        near = np.union1d(recorders[:FEWEST_SENSORS], self.detector.nearest[recorders[0], :FEWEST_SENSORS])
        sensors = tuple(sorted(self.detector.nodes.whole(near).tolist()))
        band = self._band(self.spectra[detections.label[best]])
        window = marked_window(
            self.locator.audio, int(detections.index[best]), start, end, sensors, band, self.locator.travel
        )
        return replace(window, heard_by=recorders)


def _unless_shared(clip: Window, others: list[Window]) -> Window:
    """Silenced, if few recorders reported it, or if what is found in its band could as well be one of the others."""
    low, high = clip.band or (-math.inf, math.inf)
    is_shared = any(
        one.start < clip.end and one.end > clip.start and set(one.heard_by) & set(clip.sensors)
        for one in others
        if one is not clip and (one.band is None or (one.band[0] < high and one.band[1] > low))
    )
    return replace(clip, isolate=torch.zeros_like) if is_shared or len(clip.heard_by) < WITNESSES else clip


def locate_calls(
    signals: Array,
    sample_rate: float,
    sensors: Array | Deployment,
    *,
    window: float | None = None,
    spans: Array | None = None,
    detections: Detections | None = None,
    method: str | torch.nn.Module = "auto",
    band: Band = None,
    centre_frequency: float | None = None,
    max_offset: float | None = None,
    sources: int | None = None,
    **known: Unpack[Knowledge],
) -> Calls:
    """Find and locate each sound of one ``(sensors, samples)`` recording, as ``tdoanet locate --detect`` does.

    Args:
        window: instead, take an event every so many seconds.
        spans: or one for each of these ``(events, 2)`` starts and ends, in seconds.
        detections: or each call that a detector heard, once. The other arguments are those of `locate`.

    >>> from tdoanet.simulation.scene import simulate_scene
    >>> scene = simulate_scene()
    >>> calls = locate_calls(scene.signals, scene.sample_rate, scene.sensors, speed=scene.speed)
    >>> len(calls), bool((calls.position - scene.positions).norm(dim=1).max() < 0.5)
    (6, True)
    """
    if sum(given is not None for given in (window, spans, detections)) > 1:
        raise ValueError("Give only one of window, spans and detections.")
    deployment = Deployment.of(sensors, **known).at(None)
    audio, everyone = Audio.of(signals, sample_rate, deployment), range(deployment.count)
    estimator = Estimator(audio.sample_rate, method, band, centre_frequency, max_offset)
    locator = Locator(audio, deployment, estimator, checked_sources(sources))
    parts: Iterable[Calls]
    if window is not None:
        parts = map(locator, batches(steady_windows(audio, window, band, locator.travel)[0]))
    elif spans is not None:
        times = as_real(spans, "spans")
        if times.shape[1:] != (2,) or not ((times.diff() >= 0) & (times >= 0) & (times <= audio.spans[0][1])).all():
            raise ValueError(f"spans must be (events, 2) seconds within the recording, start first, got {spans!r:.80}.")
        marks = enumerate(times.tolist())
        windows = (marked_window(audio, row, start, end, everyone, band, locator.travel) for row, (start, end) in marks)
        parts = map(locator, batches(windows))
    else:
        if detections is not None and (detections.sensor >= deployment.count).any():
            raise ValueError(f"The detections must number their sensors from 0 to {deployment.count - 1}.")
        survey = Survey.of(locator, detections)
        parts = survey.named(map(survey, survey.stretches(detections)), detections)
    return Calls.join([Calls.none(deployment.dims), *map(History(deployment), parts)])
