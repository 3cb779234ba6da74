"""A detector's tables, one for each recorder, and which of their rows belong to which call.

A row says that one recorder heard a label somewhere in a clip. A call of that label explains the row if it sounds in
the clip at that recorder. Three things tell a call's label: a detector fires at the recorders where a call is loudest;
every row wants a call to explain it; and a label's calls share a spectrum, which is learned from the recordings.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tdoanet.localize.cells import moving_sum, spectrum_of
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.events import Event
from tdoanet.localize.sounds import LONGEST, NOTE
from tdoanet.spectrogram import Spectrogram

EXAMPLES = 12  # clips from which each label's spectrum is learned
# Log odds that a recorder has a row, if a call of that label is loud enough there, against one that another call left.
# A detector finds about four in five of such calls, and a label fills about a tenth of the clips.
RECALL, OCCUPANCY = 0.8, 0.1
HIT, MISS = np.log(RECALL / OCCUPANCY), np.log((1 - RECALL) / (1 - OCCUPANCY))
MIXED = 0.15  # the chance that other calls set the confidences, so that they tell nothing of this one
SHARED = 0.7  # of a row's weight, lost if another call explains it; the rest is for birds that answer their own kind
PRIOR = np.log(1 / 20)  # the odds that a sound has one given label, before any evidence
RISING = 0.8  # the correlation over recorders between a call's level and the confidence of its own rows
USUAL_OVERLAP = 0.6  # of two spectra (Bhattacharyya's coefficient), at which they are as likely one label's as not
SPECTRUM_BANDS = 10.0  # A call has so many independent bands, which multiply the log of its overlap into log odds.


class Choice(NamedTuple):
    """A label for a call, in log odds against its having none."""

    fit: float  # of its spectrum, and of confidences that rise with its level
    hits: float  # of which recorders have rows, if no other call explains them
    rows: np.ndarray


@dataclass(frozen=True)
class Detections:
    """Rows in order of their start. Arrays are ``(rows,)``."""

    index: np.ndarray  # among the rows that were given
    sensor: np.ndarray
    starts: np.ndarray  # seconds
    ends: np.ndarray
    bands: np.ndarray  # (rows, 2) hertz; NaN where the table gives none
    label: np.ndarray  # numbered from 0
    confidence: np.ndarray

    @classmethod
    def of(
        cls,
        *,
        sensor: ArrayLike,
        start: ArrayLike,
        end: ArrayLike,
        label: ArrayLike = 0,
        confidence: ArrayLike = 0.0,
        band: ArrayLike = (np.nan, np.nan),
    ) -> "Detections":
        """From a row for each clip in which a detector heard a ``label``, a name or a number, at one sensor."""
        sensor, start, end, label, confidence = np.broadcast_arrays(np.ravel(sensor), start, end, label, confidence)
        if not (np.isfinite(end - start) & (start <= end) & (sensor >= 0) & (sensor % 1 == 0)).all():
            raise ValueError("Each detection needs a sensor's number from 0, and seconds with start <= end.")
        bands, label = np.broadcast_to(band, (len(start), 2)), np.unique(label, return_inverse=True)[1]
        rows = cls(np.arange(len(start)), sensor.astype(int), start, end, bands, label, confidence)
        return rows[np.lexsort((label, sensor, start))]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Detections":
        return Detections(**{name: values[rows] for name, values in vars(self).items()})

    def best(self, rows: np.ndarray) -> int:
        return int(rows[self.confidence[rows].argmax()])

    def spectra(self, audio: Audio, spectrogram: Spectrogram) -> np.ndarray:
        """``(labels, bands)``: the typical spectrum of each label's surest clips, of those with no other label."""
        if not len(self):
            return np.zeros((0, spectrogram.members.shape[1]))
        order = np.lexsort((self.starts, self.sensor))
        shared = (np.diff(self.sensor[order]) == 0) & (self.starts[order][1:] < self.ends[order][:-1])
        shared &= np.diff(self.label[order]) != 0
        is_mixed = np.zeros(len(self), bool)
        is_mixed[order] = np.r_[shared, False] | np.r_[False, shared]
        order = np.lexsort((-self.confidence, is_mixed, self.label))
        spectra = []
        for rows in np.split(order, np.flatnonzero(np.diff(self.label[order])) + 1):
            examples = []
            for row in rows[is_mixed[rows] == is_mixed[rows[0]]][:EXAMPLES]:
                # The second on each side shows the noise floor.
                tempo = spectrogram.tempo
                start, end = (
                    self.starts[row] - tempo,
                    min(self.ends[row], self.starts[row] + 2 * LONGEST * tempo) + tempo,
                )
                first, stop = (round(time * audio.sample_rate) for time in (start, end))
                signal = audio.samples(first, stop, [int(self.sensor[row])])[0].nan_to_num(0, 0, 0)
                level, _, onset = (nats.cpu().numpy() for nats in spectrogram.cells(signal))
                second = spectrogram.frames(1)
                cells = (level * (onset > 0))[second - 1 : 1 - second] * spectrogram.within(self.bands[row])
                examples.append(spectrum_of(cells))
            spectrum = moving_sum(np.mean(examples, 0), 1, 0)
            spectra.append(spectrum / (spectrum.sum() or 1))
        return np.array(spectra)

    def explain(self, calls: Sequence[Event], spectra: np.ndarray) -> list[np.ndarray]:
        """For each call, the rows of its likeliest label that it explains; none if it is none of the labels."""
        choices = [[Choice(0.0, 0.0, np.zeros(0, int)), *self._choices(call, spectra)] for call in calls]
        chosen = [max(options, key=lambda one: one.fit).rows for options in choices]
        for index, options in [*enumerate(choices)] * 2:  # each call in turn, given the labels of the others
            taken = np.concatenate([rows for other, rows in enumerate(chosen) if other != index] or [np.zeros(0, int)])
            fresh = [1 - SHARED * np.isin(one.rows, taken).sum() / max(1, len(one.rows)) for one in options]
            odds = [one.fit + min(one.hits, one.hits * share) for one, share in zip(options, fresh, strict=True)]
            chosen[index] = options[int(np.argmax(odds))].rows
        return chosen

    def _choices(self, call: Event, spectra: np.ndarray) -> Iterator[Choice]:
        loudest = np.argsort(-call.levels, kind="stable")
        mine = self.sensor[:, None] == np.array(call.sensors)[loudest]
        begins = call.onsets[loudest][mine.argmax(1)]
        inside = np.minimum(self.ends, begins + call.duration) - np.maximum(self.starts, begins) + NOTE
        touched = mine.any(1) & (inside > 0) & ~(self.bands[:, 0] > call.band[1]) & ~(self.bands[:, 1] < call.band[0])
        shares = inside / (np.minimum(call.duration, self.ends - self.starts) + NOTE)
        for label in np.unique(self.label[touched]):
            rows = np.flatnonzero(touched & (self.label == label))
            covered = (shares[rows] @ mine[rows]).clip(max=1)
            # The detector's threshold is unknown, so it is put where it explains the most.
            hits = np.cumsum(HIT * covered + MISS * (1 - covered)).max()
            overlap = np.sqrt(spectrum_of(call.pattern) * spectra[label]).sum() if spectra[label].any() else 1.0
            fit = PRIOR + SPECTRUM_BANDS * np.log(max(overlap, 1e-3) / USUAL_OVERLAP)
            confidences = np.where(mine[rows], self.confidence[rows, None], np.nan)
            confidences, levels = np.fmax.reduce(confidences)[covered > 0], call.levels[loudest][covered > 0]
            if np.ptp(confidences) > 0 and np.ptp(levels) > 0:
                correlation = np.corrcoef(confidences, levels)[0, 1]
                ratio = ((1 - RISING**2) / (1 - RISING * correlation) ** 2) ** ((len(levels) - 1) / 2)
                fit += np.log((ratio + MIXED) / (1 + MIXED * ratio))
            yield Choice(float(fit), float(hits), rows)

    def groups(self, rows: np.ndarray, nearest: np.ndarray) -> list[np.ndarray]:
        """These rows as calls: the surest, with those of its label that touch its clip at near sensors, and so on."""
        groups = []
        while len(rows):
            best = self.best(rows)
            same = (self.label[rows] == self.label[best]) & np.isin(self.sensor[rows], nearest[self.sensor[best]])
            same &= (self.starts[rows] <= self.ends[best]) & (self.ends[rows] >= self.starts[best])
            groups.append(rows[same])
            rows = rows[~same]
        return groups
