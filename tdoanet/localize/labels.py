"""A detector's tables, one for each recorder: a row says that one recorder heard a label somewhere in a clip."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tdoanet.localize.cells import moving_sum, spectrum_of
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.sounds import LONGEST
from tdoanet.spectrogram import Spectrogram

EXAMPLES = 12  # clips from which each label's spectrum is learned


class Touches(NamedTuple):
    row: np.ndarray
    slot: np.ndarray  # among the sound's sensors
    share: np.ndarray  # of the sound that is in the row's clip, or of the clip if that is shorter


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
        return Detections(**{name: values[rows] for name, values in vars(self).items() if name[0] != "_"})

    def best(self, rows: np.ndarray) -> int:
        return int(rows[self.confidence[rows].argmax()])

    def recorders(self, rows: np.ndarray) -> tuple[int, ...]:
        """The surest first."""
        return tuple(dict.fromkeys(self.sensor[rows[np.argsort(-self.confidence[rows], kind="stable")]].tolist()))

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

    def touched(self, sensors: np.ndarray, onsets: np.ndarray, duration: float, band: ArrayLike) -> Touches:
        """The rows that a sound reaches into, which starts at these ``onsets`` at its ``sensors``."""
        low, high = np.asarray(band)
        rows = np.arange(self._reached.searchsorted(onsets.min()), self.starts.searchsorted(onsets.max() + duration))
        row, slot = (self.sensor[rows, None] == sensors).nonzero()
        starts, ends, bands = self.starts[row := rows[row]], self.ends[row], self.bands[row]
        inside = np.minimum(ends, onsets[slot] + duration) - np.maximum(starts, onsets[slot])
        share = (inside + 1e-9) / (np.minimum(duration, ends - starts) + 1e-9)
        kept = (inside >= 0) & ~(bands[:, 0] > high) & ~(bands[:, 1] < low)
        return Touches(row[kept], slot[kept], share[kept])

    @cached_property
    def _reached(self) -> np.ndarray:
        return np.maximum.accumulate(self.ends)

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
