"""A detector's tables, one for each recorder, and which of their rows belong to which call.

A row says that one recorder heard a label somewhere in a clip. A call of that label explains the row if it sounds in
the clip at that recorder. Three things tell a call's label: a detector fires at the recorders where a call is loudest;
every row wants a call to explain it; and a label's calls share a spectrum, which is learned from the recordings.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import torch

from tdoanet.io import Events, Recordings
from tdoanet.io.tables import FilePath, as_paths
from tdoanet.localize.events import Event
from tdoanet.localize.sounds import NOTE
from tdoanet.localize.spectrogram import Analysis, moving_sum, spectrum_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# What lies beside a detector's tables: BirdNET's settings, an AudioMoth's, and a Song Meter's log.
NO_TABLES = re.compile(r"(?i)BirdNET_analysis_params\.csv|CONFIG\.TXT|.*_Summary\.txt")
COMBINED = re.compile(r"(?i)BirdNET_(CombinedTable|SelectionTable|AudacityLabels|Kaleidoscope)\.\w+")  # of the others
LABELS = (
    "commonname",
    "species",
    "label",
    "scientificname",
    "speciescode",
    "annotation",
    "class",
    "autoid",
    "manualid",
)
CONFIDENCES = ("confidence", "score", "probability")
EXAMPLES = 12  # clips from which each label's spectrum is learned
LONGEST_EXAMPLE = 10.0  # s
# Log odds that a recorder has a row, if a call of that label is loud enough there, against one that another call left.
# A detector finds about four in five of such calls, and a label fills about a tenth of the clips.
HIT, MISS = np.log(0.8 / 0.1), np.log(0.2 / 0.9)
MIXED = 0.15  # the chance that other calls set the confidences, so that they tell nothing of this one
SHARED = 0.7  # of a row's weight, lost if another call explains it; the rest is for birds that answer their own kind
PRIOR = np.log(1 / 20)  # the odds that a sound has one given label, before any evidence
RISING = 0.8  # the correlation over recorders between a call's level and the confidence of its own rows
USUAL_OVERLAP = 0.6  # of two spectra (Bhattacharyya's coefficient), at which they are as likely one label's as not
SPECTRUM_WEIGHT = (
    10.0  # independent bands in a call: the log odds of its spectrum are this times the log of its overlap
)


class Choice(NamedTuple):
    """A label for a call, in log odds against its having none."""

    fit: float  # of its spectrum, and of confidences that rise with its level
    hits: float  # of which recorders have rows, if no other call explains them
    rows: np.ndarray


@dataclass(frozen=True)
class Detections:
    """Rows in order of their start. Arrays are ``(rows,)``."""

    index: np.ndarray  # among the tables' rows
    sensor: np.ndarray
    starts: np.ndarray  # seconds
    ends: np.ndarray
    bands: np.ndarray  # (rows, 2) hertz; NaN where the table gives none
    label: np.ndarray  # numbered from 0
    confidence: np.ndarray
    columns: pl.DataFrame  # the tables' other columns, as text

    @classmethod
    def of(cls, events: Events, recordings: Recordings) -> "Detections":
        index, columns = {name: sensor for sensor, name in enumerate(recordings.names)}, events.columns
        label, confidence = np.zeros(len(events.starts), int), np.zeros(len(events.starts))
        if heading := label_heading(columns):
            label = columns[heading].fill_null("").rank("dense").to_numpy().astype(int) - 1
        if heading := _heading(columns, CONFIDENCES):
            confidence = columns[heading].str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0).to_numpy()
        sensor = np.array([index[name or ""] for name in events.recorder], int)
        rows = cls(np.arange(len(sensor)), sensor, events.starts, events.ends, events.bands, label, confidence, columns)
        return rows[np.lexsort((label, sensor, events.starts))]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Detections":
        return Detections(**{name: values[rows] if values.shape[-1] else values for name, values in vars(self).items()})

    def best(self, rows: np.ndarray) -> int:
        return int(rows[self.confidence[rows].argmax()])

    def spectra(self, recordings: Recordings, analysis: Analysis) -> np.ndarray:
        """``(labels, bands)``: the typical spectrum of each label's surest clips, of those with no other label."""
        if not len(self):
            return np.zeros((0, analysis.members.shape[1]))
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
                start, end = self.starts[row] - 1, min(self.ends[row], self.starts[row] + LONGEST_EXAMPLE) + 1
                first, stop = (round(time * recordings.sample_rate) for time in (start, end))
                level, onset = analysis.cells(
                    torch.from_numpy(recordings.read_samples(first, stop, [self.sensor[row]]))[0]
                )
                second = analysis.frames(1)
                cells = (level * (onset > 0))[second - 1 : 1 - second] * analysis.within(self.bands[row])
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
            fit = PRIOR + SPECTRUM_WEIGHT * np.log(max(overlap, 1e-3) / USUAL_OVERLAP)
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


def event_tables(events: FilePath | Iterable[FilePath] | None, sensors: FilePath | None) -> list[Path]:
    """The tables that ``--events`` names, with those of each folder and its subfolders in order of name."""
    tables: dict[Path, Path] = {}
    survey = None if sensors is None else Path(sensors).resolve()
    for path in as_paths(events):
        found = [path]
        if path.is_dir():
            found = [one for one in sorted(path.rglob("*")) if one.suffix.lower() in TABLE_SUFFIXES and one.is_file()]
            found = [one for one in found if not any(part.startswith(".") for part in one.relative_to(path).parts)]
            found = [one for one in found if not NO_TABLES.fullmatch(one.name) and one.resolve() != survey]
            found = [one for one in found if not COMBINED.fullmatch(one.name)] or found
        if not found:
            raise ValueError(f"{path} holds no event tables: no name in it ends in {', '.join(TABLE_SUFFIXES)}.")
        tables |= {one.resolve(): one for one in found}
    return list(tables.values())


def join_events(tables: list[Events]) -> Events:
    """Several tables as one. A name that two of them share gets its table's name before it."""
    if len(tables) == 1:
        return tables[0]
    names = [name for table in tables for name in table.names]
    if len(set(names)) < len(names):
        names = [f"{table.table.path.name}:{name}" for table in tables for name in table.names]
    # The unnamed column gives a table that has no other columns its number of rows.
    columns = [pl.DataFrame({"": table.starts, **table.columns.to_dict()}) for table in tables]
    return replace(
        tables[0],
        names=names,
        starts=np.concatenate([table.starts for table in tables]),
        ends=np.concatenate([table.ends for table in tables]),
        bands=np.concatenate([table.bands for table in tables]),
        sensors=[listed for table in tables for listed in table.sensors],
        columns=pl.concat(columns, how="diagonal").drop(""),
        recorder=[name for table in tables for name in table.recorder],
    )


def are_detections(tables: list[Events]) -> bool:
    """Whether rows are what each recorder heard on its own, so that several may be one call."""
    recorders = {name for table in tables for name in table.recorder}
    if any(any(table.sensors) for table in tables) or (len(tables) == 1 and len(recorders - {None}) < 2):
        return False
    if None in recorders and len(recorders) > 1:
        table = next(table for table in tables if None in table.recorder)
        raise ValueError(
            f"{table.table.place(table.recorder.index(None))}: it is not known which recorder heard this, as it is of "
            "other rows. Name the table after its recording, or give it a File column."
        )
    return bool(recorders) and None not in recorders


def label_heading(columns: pl.DataFrame) -> str | None:
    return _heading(columns, LABELS)


def _heading(columns: pl.DataFrame, names: Sequence[str]) -> str | None:
    headings = {re.sub(r"\W|_", "", heading.lower()): heading for heading in reversed(columns.columns)}
    return next((headings[name] for name in names if name in headings and columns[headings[name]].count()), None)
