"""Which of a detector's labels each sound has, decided from many sounds together.

In a chorus every clip holds several labels and several sounds. Three things tell which is whose.

1. A detector fires at the recorders where a call is loud, and is surer the louder it is. Each sound of a label draws a
   score about a line in its level, sounds that were not found draw one too, and a row holds the highest, if that passes
   the threshold. So the distribution of a row's score is the product of theirs. The line is fitted.
2. A row that another sound explains therefore says little of this one, and a low score near a loud sound rules it out.
3. Sounds that are alike share a label, the more so if they come from one spot. So each sound's prior is the mean of
   what the others like it are taken to be.

Each sound's probabilities are updated given those of the others, until they settle (the mean-field method).
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from tdoanet.localize.labels import Detections
from tdoanet.localize.locator import Calls
from tdoanet.localize.sounds import LONGEST
from tdoanet.localize.windows import Window
from tdoanet.solvers.noise import RISK

SURE_LABEL = 0.9  # the probability under which a label is withheld
AT_ONCE = 1500  # Sounds that are named together: enough to learn each spot and kind, and quick to compare in pairs.
RECALL = 0.85  # the share of loud calls that a detector finds
UNFOUND = 0.3  # the share of a label's clips that hold a sound of it which was not found
# First guesses of the detector's line, in dB: its threshold, the rise for one deviate of the scores, and the scatter.
FIRST_LINE = np.array([8.0, 12.0, 4.0])
CORRELATION = 0.35  # between what two recorders' rows say of one sound, since its level is misjudged alike at both
STEPS, SILENT = 32, 0.3  # The scores are ranked in so many steps, above this share that is under the threshold.
# Two sounds' likeness falls by e for each 1/25 that their spectra do not share, and is so many times more at one spot.
SPECTRUM_BANDS, SAME_SPOT = 25.0, 15.0
CONSENSUS = 1.25  # The prior is raised to this power, since like sounds that agree say more than their mean.
STRANGER = 0.05  # the likeness that stands for a sound's being like no other
ROUNDS, DAMPING, LINE_STEP = 48, 0.7, 1.2


class _Rows:
    """Pairs of a sound with a row that it reaches into, and with a label that one of its recorders did not give it."""

    def __init__(self, calls: Calls, detections: Detections) -> None:
        parts, is_listening = [np.zeros((4, 0))], np.isin(calls.heard_by.numpy(), detections.sensor)
        facts = (one.numpy() for one in (calls.heard_by, calls.onsets, calls.levels, calls.duration, calls.band))
        for sound, (used, sensors, onsets, levels, duration, band) in enumerate(zip(is_listening, *facts, strict=True)):
            if used.any():
                row, slot, share = detections.touched(sensors[used], onsets[used], duration, band)
                labels, label = np.unique(detections.label[row], return_inverse=True)
                left = np.ones((len(labels), used.sum()))
                np.subtract.at(left, (label, slot), share)
                without, at = (left > 0).nonzero()
                level = np.nan_to_num(levels[used])[np.r_[slot, at]] + 10 * np.log10(np.r_[share, left[without, at]])
                parts.append(
                    np.array([level, level * 0 + sound, labels[np.r_[label, without]], np.r_[row, at * 0 - 1]])
                )
        self.level, (self.sound, self.label, row) = (pairs := np.hstack(parts))[0], pairs[1:].astype(int)
        self.has_row, self.row = row >= 0, row[row >= 0]
        self.weights = 1 / (1 + CORRELATION * (is_listening.sum(1)[self.sound] - 1))

        # Only the order of the confidences is used. Each lies between two deviates above the threshold.
        ordered, count = np.sort(confidence := detections.confidence), len(detections)
        lower, upper = (STEPS * ordered.searchsorted(confidence, side) / count for side in ("left", "right"))
        ranks = np.array([np.floor(lower), np.ceil(upper)]) / STEPS
        deviates = torch.special.ndtri(torch.from_numpy(SILENT + (1 - SILENT) * ranks)).numpy()
        self.scores = (deviates - deviates.min()).clip(max=STEPS)
        seconds = max(detections.ends.max() - detections.starts.min(), 60) * len(np.unique(detections.sensor))
        filled = (np.bincount(detections.label, detections.ends - detections.starts) / seconds / RECALL).clip(RISK, 0.9)
        self.background = 1 - UNFOUND * filled[detections.label] * (1 - ranks)
        self.quiet = RECALL * (1 - filled[self.label[~self.has_row]])

    def ratios(self, line: np.ndarray, chances: np.ndarray) -> tuple[np.ndarray, float]:
        """Each pair's likelihood ratio for the sound's having the label, and the log-likelihood of all the rows."""
        (threshold, rise, scatter), has_row, own = line, self.has_row, chances[self.sound, self.label]
        below = _logistic((threshold + rise * self.scores[:, self.row] - self.level[has_row]) / scatter).clip(1e-9)
        each = 1 - own[has_row] * (1 - below)
        total = self.background * np.exp([np.bincount(self.row, side, self.scores.shape[1]) for side in np.log(each)])
        rest, stray = total[:, self.row] / each, 1e-4  # no score is quite impossible
        ratios, silent = np.empty(len(own)), _logistic((threshold - self.level[~has_row]) / scatter)
        ratios[has_row] = (np.diff(rest * below, axis=0)[0] + stray) / (rest[1] - rest[0] + stray)
        ratios[~has_row] = (1 - RECALL + self.quiet * silent) / (1 - RECALL + self.quiet)
        return ratios, np.log(total[1] - total[0] + stray).sum() + np.log1p(own * (ratios - 1))[~has_row].sum()

    def better_line(self, line: np.ndarray, chances: np.ndarray, which: int) -> np.ndarray:
        """One step of a coordinate search. A first guess is taken to be good to about half."""
        lines = line * LINE_STEP ** np.outer([0, -1, 1], np.arange(len(line)) == which)
        return max(lines, key=lambda one: self.ratios(one, chances)[1] - 2 * np.square(np.log(one / FIRST_LINE)).sum())

    def label_chances(self, alike: np.ndarray, labels: int) -> np.ndarray:
        """``(sounds, labels + 1)`` probabilities. The last is that of a sound which the detector did not report."""
        allowed, line = np.zeros((len(alike), labels + 1), bool), FIRST_LINE
        allowed[self.sound, self.label] = allowed[:, -1] = True
        chances = allowed / allowed.sum(1, keepdims=True)
        for turn in range(ROUNDS):
            line = line if turn < ROUNDS / 4 else self.better_line(line, chances, turn % len(line))
            prior = alike @ chances + STRANGER / labels * np.r_[np.ones(labels), UNFOUND]
            sharper = prior[:, :-1] ** CONSENSUS
            prior[:, :-1] = sharper * (prior[:, :-1].sum(1) / sharper.sum(1))[:, None]
            odds = np.where(allowed, np.log(prior), -np.inf)
            np.add.at(odds, (self.sound, self.label), self.weights * np.log(self.ratios(line, chances)[0]))
            chances += DAMPING * (torch.from_numpy(odds).softmax(1).numpy() - chances)
        return chances


def _logistic(values: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(values / 2)) / 2


def _likeness(calls: Calls) -> np.ndarray:
    """``(sounds, sounds)``, from their spectra, their lengths and their places."""
    roots, seconds = calls.spectrum.nan_to_num().numpy() ** 0.5, calls.duration.log().numpy()
    unlike, places = SPECTRUM_BANDS * (1 - roots @ roots.T), calls.position[:, :2].where(calls.ok[:, None], math.nan)
    variance = calls.covariance.diagonal(0, 1, 2)[:, :2].sum(1)
    apart = ((places[:, None] - places).square().sum(-1) / (variance[:, None] + variance)).nan_to_num(math.inf).numpy()
    alike = np.exp(-unlike) / (1 + 4 * np.subtract.outer(seconds, seconds) ** 2)
    return (alike + SAME_SPOT * np.exp(-unlike / 4 - apart / 2)) * (1 - np.eye(len(calls)))


def named(parts: Iterable[Calls], detections: Detections, nearest: np.ndarray) -> Iterator[Calls]:
    """The calls of a survey, in order of time, each with the detection that gives it its label.

    A sound that surely has none is left out, and detections that no sound explains get an unanswered row.
    ``nearest`` is each sensor's neighbours.
    """
    waiting, done = list[Calls](), -math.inf
    for calls in parts:
        if sum(map(len, waiting)) >= AT_ONCE and len(calls):
            yield _named(Calls.join(waiting), detections, nearest, done, done := float(calls.span[0, 0]))
            waiting = []
        waiting.append(calls)
    if len(detections):
        yield _named(Calls.join(waiting), detections, nearest, done, math.inf)


def _named(calls: Calls, detections: Detections, nearest: np.ndarray, start: float, end: float) -> Calls:
    """The detections that begin from ``start`` to ``end`` seconds are these calls' own."""
    detections = detections[(detections.ends >= start) & (detections.starts < end + LONGEST)]
    is_sound = (calls.duration > 0) & (calls.source == 1)
    sounds, is_explained = calls[is_sound], np.isin(detections.index, calls.event.numpy())
    event, chances = np.full((len(sounds), 1), -1), np.zeros((len(sounds), 1))
    if len(sounds):
        kinds, label = np.unique(detections.label, return_inverse=True)
        rows = _Rows(sounds, replace(detections, label=label))
        chances = rows.label_chances(_likeness(sounds), len(kinds))[:, :-1]
        cells, event = (rows.sound[rows.has_row], label[rows.row]), np.full(chances.shape, -1)
        order = np.lexsort((rows.level[rows.has_row], detections.confidence[rows.row]))
        event[cells[0][order], cells[1][order]] = detections.index[rows.row[order]]  # the surest is written last
        is_explained[rows.row[chances[cells] >= chances.max(1).clip(1 - SURE_LABEL)[cells[0]] / 2]] = True
    order = np.argsort(-chances, 1, kind="stable")
    events, odds = (torch.from_numpy(np.take_along_axis(one, order, 1)) for one in (event, chances))
    others = events.where((odds >= odds[:, :1] * RISK) & (odds[:, :1] < SURE_LABEL), -1)

    own, found = (is_sound.cumsum(0) - 1)[calls.duration > 0], calls[calls.duration > 0]
    confidence, others = (
        odds[own, 0] * (found.source == 1),
        others[own, : max(int((others >= 0).sum(0).count_nonzero()), 1)],
    )
    found = replace(found, event=events[own, 0], label_confidence=confidence, other_events=others)
    groups = detections.groups(np.arange(len(detections)), nearest)
    left = [group for group in groups if not is_explained[group].any()]
    windows = [window for group in left if start <= (window := _unheard(detections, group)).start < end]
    unheard = [
        Calls.none(calls.position.shape[1], [one], int(calls.source.max()) if len(calls) else 1) for one in windows
    ]
    clips = Calls.join([calls[calls.duration == 0], *unheard])
    clips = replace(clips, label_confidence=(clips.source == 1).double())
    calls = Calls.join([found[odds[own].sum(1) > 1 - SURE_LABEL], clips])
    return calls[calls.span[:, 0].argsort(stable=True)]


def _unheard(detections: Detections, rows: np.ndarray) -> Window:
    best = detections.best(rows)
    start, end = float(detections.starts[best]), float(detections.ends[best])
    return Window(int(detections.index[best]), start, end, 0, 0, (0, 1), None, heard_by=detections.recorders(rows))
