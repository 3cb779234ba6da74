"""Finding the sounds in a stretch of recording, the strongest first, as in matching pursuit.

The model: a source emits a pattern in time and frequency. Each sensor hears it later by the travel time, weaker by
some gain, and followed by echoes that are weaker still. So round the strongest onset that is still unexplained,

1. its sensor's onsets are the template, which `template` finds at the nearest sensors, at the lags of one place;
2. the template's cells that those sensors confirm are that place's pattern, and the rest belong to other sounds;
3. the pattern's notes are joined into songs, and its impulses are each a sound;
4. each sound, and what its echoes can account for, is taken out of every sensor that heard it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.localize.geometry import Geometry
from tdoanet.localize.spectrogram import Analysis, moving_sum, spread
from tdoanet.localize.template import best_lags, matched_filter, saturated, weights
from tdoanet.model import Deployment

NEAREST = 12  # sensors at which a sound is sought: in a grid, the two rings round its source
WHOLE_ARRAY = 64  # sensors, or 2,016 pairs: the most that all serve one window
WITNESSES = 3  # sensors that must hear a sound; an array of two or three may do with one fewer
STRONG = 6.0  # nats of onset within three frames, for a search; Gaussian noise reaches about 4 in an hour
HEARD = 0.5  # nats out of the matched filter: about six standard deviations of Gaussian noise
SURE = 1.5  # nats out of it, for a witness: outdoor noise is far from Gaussian
NOTE = 0.03  # s: the shortest note, and so the scale at which sensors confirm a pattern, and impulses are told apart
GAP = 0.4  # s: notes closer than this are one song
LONGEST = 5.0  # s: a longer song is cut
FADED = math.log(20)  # nats, 13 dB: a note ends when it has fallen this far
FAINTEST = math.log(100)  # nats, 20 dB under a sound's loudest cell: fainter ones neither lengthen nor widen it
BROAD = 12  # bands that start at once in an impulse
ECHO_TIME = 1.5  # s for which echoes are expected, and in which reverberation falls by 60 dB
ECHO = math.log(1.5)  # nats, 2 dB: an echo is weaker than its sound by at least this
STEP = 0.1  # nats: cells are stored in bytes


@dataclass(frozen=True)
class Sound:
    """One sound, in frames. Its sensors come in order of how well they heard it, and ``lags`` count from the first."""

    sensors: np.ndarray
    lags: np.ndarray
    levels: np.ndarray  # (sensors,) nats over the noise in the pattern's cells
    heard: int  # how many of the sensors did
    first: int  # the frame at which it starts at the first sensor
    pattern: np.ndarray  # (frames, bands): its level at the first sensor, and 0 in the cells that are not its own
    strength: float  # nats of onset at all the sensors
    is_impulse: bool
    H: object = None
    blur: int = 0  # frames by which its lags may be off

    @property
    def stop(self) -> int:
        return self.first + len(self.pattern)


class Comparison(NamedTuple):
    ours: np.ndarray  # where the sensors that heard both stand among each sound's own
    theirs: np.ndarray
    later: int  # frames
    same_place: bool


class Neighbours(NamedTuple):
    sensors: np.ndarray  # every working sensor, the nearest first
    deployment: Deployment  # of the NEAREST, in three dimensions
    reach: np.ndarray  # the most frames by which each of those may lead or lag
    tolerance: np.ndarray  # frames: the standard deviation of a lag


def nearest_sensors(deployment: Deployment) -> np.ndarray:
    """``(sensors, NEAREST or fewer)``: each sensor and those nearest to it."""
    places = deployment.sensors.detach().cpu().double()
    distances = torch.cdist(places, places).fill_diagonal_(-1)
    return distances.argsort(dim=1, stable=True)[:, :NEAREST].contiguous().numpy()


def is_large(deployment: Deployment) -> bool:
    """Whether there are too many sensors for each sound to use them all."""
    return deployment.count > WHOLE_ARRAY


class Layout:
    """Which sensors are near which, worked out as it is needed."""

    def __init__(self, deployment: Deployment, working: np.ndarray, rate: float) -> None:
        # A source may be above or below sensors that have no heights, and outside the bounds.
        cpu = deployment.flatten((), torch.device("cpu"))
        tensors = {name: value.detach()[0] for name, value in cpu.tensors.items()}
        tensors["sensors"] = functional.pad(tensors["sensors"], (0, 3 - deployment.dims))
        self.deployment = replace(replace(cpu, **tensors), low=None, high=None, height=None)  # type: ignore[arg-type]
        self.working, self.rate = np.flatnonzero(working), rate
        self._known: dict[int, Neighbours] = {}

    def __getitem__(self, sensor: int) -> Neighbours:
        if sensor not in self._known:
            places = self.deployment.sensors.numpy()
            distances = np.linalg.norm(places[self.working] - places[sensor], axis=1)
            order = self.working[np.lexsort((self.working != sensor, distances))]
            near = self.deployment.take(order[:NEAREST].tolist())
            geometry = Geometry(near.flatten(()), 1)
            limits = np.r_[0, geometry.limits[0, : near.count - 1].numpy()]
            tolerance = np.full(near.count, math.hypot(1, math.sqrt(2) * float(geometry.tolerance) * self.rate))
            self._known[sensor] = Neighbours(order, near, np.ceil(limits * self.rate).astype(int) + 1, tolerance)
        return self._known[sensor]


class Pursuit:
    """The cells of one stretch, from which `sounds` takes one sound after another."""

    def __init__(
        self, channels: Iterable[tuple[int, Tensor]], samples: int, analysis: Analysis, deployment: Deployment
    ) -> None:
        self.analysis = analysis
        shape = deployment.count, -(-samples // analysis.hop) + 1, analysis.members.shape[1]
        self.level, self.onset = np.zeros((2, *shape), np.uint8)
        self.untried = np.zeros(shape[:2], np.float32)  # each frame's `_priority`
        for sensor, channel in channels:
            for stored, cells in zip((self.level, self.onset), analysis.cells(channel), strict=True):
                stored[sensor] = cells / STEP + 0.5
            self.untried[sensor] = _priority(self.onset[sensor], self.level[sensor])
        self.layout = Layout(deployment, self.level.any((1, 2)), analysis.rate)
        self.witnesses = max(2, min(WITNESSES, len(self.layout.working) - 1))
        self.found: list[Sound] = []

    def sounds(self) -> list[Sound]:
        if len(self.layout.working) < 2:
            return []
        strongest = self.untried.max(1)
        while strongest.any():
            sensor = int(strongest.argmax())
            if self.untried[sensor].max() == strongest[sensor]:  # else it has fallen since, and another may lead
                self._explain(sensor, int(self.untried[sensor].argmax()))
            strongest[sensor] = self.untried[sensor].max()
        return [sound for sound in self.found if not self.is_echo(sound)]

    def _explain(self, sensor: int, seed: int) -> None:
        """Find the sound that has an onset at this frame, and any others nearby from the same place."""
        frames, near = self.analysis.frames, self.layout[sensor]
        # The template reaches as far as onsets keep coming, so that a train of like clicks has only one way to fit.
        start = max(0, seed - frames(LONGEST))
        active = self.untried[sensor, start : seed + frames(LONGEST)] > 0
        (first, stop), song = (
            next(run for run in _runs(active, frames(gap)) if run[1] > seed - start) for gap in (ECHO_TIME, GAP)
        )
        first, stop = start + first - frames(NOTE), start + stop + frames(NOTE)
        reach = int(near.reach.max())
        onsets = self._cut(self.onset, near.sensors[:NEAREST], first - reach, stop + reach)
        template = onsets[0, reach:-reach]
        template = template * (moving_sum(moving_sum(template, 1), 1, -1) > STRONG / 4)
        away = np.abs(np.arange(first, stop, dtype=np.float32) - seed)
        is_apart = np.abs(np.arange(first, stop) - start - sum(song) / 2) > (song[1] - song[0]) / 2 + frames(GAP / 2)
        tried, is_near_seed = np.ones(stop - first, bool), away <= frames(NOTE)

        while template[is_near_seed].any():
            # Onsets far from the seed may be another sound's, so they count only to break ties.
            weighted = template / (1 + away[:, None] / frames(GAP))
            apart, mass = weighted[is_apart].sum(), weighted[~is_apart].sum()
            weighted[is_apart] *= min(1, mass / 2 / (apart + 1e-9))
            scores = matched_filter(weighted, onsets)
            scores -= np.quantile(scores, 0.25, axis=1, keepdims=True) * (reach > frames(2 * NOTE))
            blur = (scores[0] > 0.8 * scores[0, reach]).sum() / 2  # frames: a slow rise is timed poorly
            scores *= (np.abs(np.arange(-reach, reach + 1)) <= near.reach[:, None]) & (scores > HEARD)
            if (scores[1:].max(1) > SURE).sum() + 1 < self.witnesses:
                break
            tried = is_near_seed
            _, lags, heights = best_lags(
                scores, near.deployment, np.hypot(near.tolerance, blur / 2), self.analysis.rate
            )
            lags = np.r_[0, lags[1:].clip(-reach, reach)]
            aligned = np.stack([cells[reach + lag :][: stop - first] for cells, lag in zip(onsets, lags, strict=True)])
            own = self._confirmed(template, aligned[1:], heights[1:], round(blur))
            if template[own].sum() < STRONG:
                break
            if template[is_near_seed].sum(where=own[is_near_seed]) > template[is_near_seed].sum() / 4:
                for sound in self._divide(sensor, first, seed - first, template * own, aligned, lags, heights):
                    self._keep(replace(sound, blur=round(blur)))
                    self._remove(replace(sound, blur=round(blur)))
                break
            template = template * ~own  # that was another sound, whose own turn will come
        self.untried[sensor, (np.flatnonzero(tried) + first).clip(0, self.untried.shape[1] - 1)] = 0
        self.untried[sensor, seed] = 0

    def _confirmed(self, template: np.ndarray, aligned: np.ndarray, heights: np.ndarray, blur: int) -> np.ndarray:
        """The template's notes that the other sensors have too, at these lags and not at some a little off.

        Each sensor votes by how well it heard.
        """
        own, bands = np.zeros(template.shape, bool), np.flatnonzero(template.any(0))
        order = np.argsort(-heights, kind="stable")[: min(WITNESSES + 1, np.count_nonzero(heights))]
        if len(order) + 1 < self.witnesses:
            return own
        bands, reach = slice(bands[0], bands[-1] + 1), self.analysis.frames(NOTE)
        votes = np.minimum(heights[order], heights[order[self.witnesses - 2]])  # too few sensors must not outvote
        template, theirs = template[:, bands], saturated(aligned[order][..., bands])
        off = max(blur, reach // 2)
        shared = np.stack([template * np.roll(theirs, shift, 1) for shift in (0, -off, off, -2 * off, 2 * off)])
        local, weight = (moving_sum(moving_sum(x, reach), 2, -1) for x in (shared, template))
        usual = (shared[0] * shared[0]).sum((1, 2)) / (shared[0] * template).sum((1, 2)).clip(1e-9)
        agreed = (local[0] > usual[:, None, None] / 4 * weight) & (local[0] > 0.9 * local.max(0))
        agreed = (np.tensordot(votes, agreed, 1) > 0.501 * votes.sum()) & (template > 0)
        # An unbroken onset in one band is one note.
        notes = np.cumsum((template == 0).T).reshape(template.T.shape).T
        is_own = np.bincount(notes.ravel(), (template * (3 * agreed - 1)).ravel()) > 0
        own[:, bands] = is_own[notes] & (template > 0)
        return own

    def _divide(
        self,
        sensor: int,
        first: int,
        seed: int,
        onsets: np.ndarray,
        aligned: np.ndarray,
        lags: np.ndarray,
        expected: np.ndarray,
    ) -> Iterator[Sound]:
        """The songs and impulses among one place's ``onsets``, which begin at the frame ``first``."""
        frames, sensors = self.analysis.frames, self.layout[sensor].sensors[:NEAREST]
        level = self._cut(self.level, sensors[:1], first, first + len(onsets) + frames(ECHO_TIME))[0]
        onsets = np.pad(onsets, ((0, frames(ECHO_TIME)), (0, 0)))
        pattern = level * _sustained(
            onsets > 0, level, self._cut(self.onset, sensors[:1], first, first + len(level))[0] > SURE, frames(2 * NOTE)
        )
        pattern *= (
            spread(pattern.max(1, keepdims=True), frames(NOTE), frames(NOTE))
            > pattern[max(0, seed - frames(NOTE)) : seed + frames(NOTE)].max() - FAINTEST
        )
        strength = moving_sum(onsets.sum(1), 1, 0)
        # An impulse starts in many bands at once, and little else starts between impulses.
        breadth = (onsets > onsets.max(1, keepdims=True) / 3).sum(1)
        tops = (strength == spread(strength, frames(2 * NOTE), frames(2 * NOTE), 0)) & (strength > STRONG)
        tops &= spread(breadth, 1, 1, 0) >= min(BROAD, 0.75 * level.shape[1])
        in_impulses = strength * spread(tops, 2, frames(NOTE), 0)
        pieces: list[tuple[int, int, bool]] = []
        for start, stop in _runs(pattern.any(1), frames(GAP)):
            if in_impulses[start:stop].sum() > strength[start:stop].sum() / 2:
                cuts = [max(start, top - 2) for top, _ in _runs(tops, frames(NOTE)) if start <= top < stop]
                pieces += [(*cut, True) for cut in pairwise([*cuts, stop])]
            elif start - frames(NOTE) <= seed < stop + frames(NOTE):  # another song may be clearer elsewhere
                parts = math.ceil((stop - start) / frames(LONGEST))
                pieces += [(*cut, False) for cut in pairwise(np.linspace(start, stop, parts + 1).astype(int).tolist())]

        for start, stop, is_impulse in pieces:
            own = onsets[start : min(stop, aligned.shape[1], start + frames(NOTE) if is_impulse else stop)]
            if not (own.any() and pattern[start:stop].any()):
                continue
            theirs = saturated(aligned[:, start : start + len(own)])
            heights = np.tensordot(theirs, weights(own), 2)
            shares = heights[expected > SURE] / expected[expected > SURE]
            if not start - frames(NOTE) <= seed < stop and np.quantile(shares, 0.25) < shares[0] / 2:
                continue  # an impulse from another place, which has some of the same lags
            heights[0] = math.inf
            heard = int((heights > HEARD).sum())
            if (heights > SURE).sum() < self.witnesses:
                continue
            rows, bands = own.nonzero()
            cells = (first + start + rows + lags[:, None]).clip(0, self.level.shape[1] - 1)
            levels = self.level[sensors[:, None], cells, bands] @ own[rows, bands] * (STEP / own.sum())
            order = np.argsort(-heights, kind="stable")
            length = len(np.trim_zeros(pattern[start:stop].any(1), "b"))
            total = float(aligned[heights > HEARD, start : start + len(own)].sum(where=own > 0))
            if levels[heights > SURE].max() > levels[0] + FADED:  # a remnant of a sound that was louder there
                continue
            own = pattern[start : start + length]
            yield Sound(
                sensors[order],
                lags[order],
                levels[order],
                heard,
                first + start,
                own,
                total,
                bool(is_impulse),
                heights[order][1:heard].round(1),
            )

    def _keep(self, sound: Sound) -> None:
        """Add a sound, or join it to the song from the same place of which it is a part."""
        frames = self.analysis.frames
        for index, other in enumerate(self.found):
            if other.is_impulse or not (shared := self._compare(sound, other)) or not shared.same_place:
                continue
            start, stop = min(0, shared.later), max(len(other.pattern), shared.later + len(sound.pattern))
            if stop - start <= min(frames(LONGEST), len(sound.pattern) + len(other.pattern) + frames(GAP)):
                pattern = np.pad(other.pattern, ((-start, stop - len(other.pattern)), (0, 0)))
                part = pattern[shared.later - start :][: len(sound.pattern)]
                np.maximum(part, sound.pattern, out=part)
                self.found[index] = replace(other, first=other.first + start, pattern=pattern)
                return
        self.found.append(sound)

    def is_echo(self, sound: Sound) -> bool:
        """Whether it lies among an impulse's echoes, and is not loud and sharp enough to be told from them."""
        frames = self.analysis.frames
        for other in self.found:
            if other is sound or not other.is_impulse or not (shared := self._compare(sound, other)):
                continue
            travel = int(self.layout[other.sensors[0]].reach.max())
            if not -travel < shared.later < frames(ECHO_TIME) + 2 * travel or not _alike(sound, other):
                continue
            bands = sound.pattern[: frames(NOTE)].any(0)
            louder = self._loudness(sound, shared.ours, bands) - self._loudness(other, shared.theirs, bands)
            spreading = 1 + max(0, shared.later) / max(travel, frames(GAP))
            # A repeat from the same place is likely, so it takes a greater loss to call that an echo.
            is_repeat = shared.same_place and sound.is_impulse
            if sound.strength < other.strength / math.sqrt(spreading) / (4 if is_repeat else 2):
                return True
            if (
                shared.later > 0
                and sound.strength < 1.5 * other.strength
                and louder < -math.log(spreading) - (FADED / 2 if is_repeat else ECHO)
            ):
                return True
        return False

    def _loudness(self, sound: Sound, which: np.ndarray, bands: np.ndarray) -> float:
        """Nats over the noise as a sound starts, in these bands and at some of its sensors."""
        frames = sound.first + sound.lags[which, None] + np.arange(self.analysis.frames(NOTE))
        levels = self.level[sound.sensors[which, None], frames.clip(0, self.level.shape[1] - 1)]
        return STEP * float(levels[..., bands].mean(-1).max(-1).mean())

    def _compare(self, sound: Sound, other: Sound) -> Comparison | None:
        """At the sensors that heard both, if there are several and the two are not far apart in time."""
        if abs(sound.first - other.first) > self.analysis.frames(2 * LONGEST):
            return None
        _, ours, theirs = np.intersect1d(
            sound.sensors[: sound.heard], other.sensors[: other.heard], return_indices=True
        )
        if len(ours) < 2:
            return None
        later = sound.first + sound.lags[ours] - other.first - other.lags[theirs]
        typical = int(np.sort(later)[len(later) // 2])
        same_place = np.mean(np.abs(later - typical) <= self.analysis.frames(NOTE / 3)) > 2 / 3
        return Comparison(ours, theirs, typical, bool(same_place))

    def _remove(self, sound: Sound) -> None:
        """Take away the onsets that a sound accounts for."""
        lead = max(self.analysis.frames(NOTE / 2), sound.blur)
        bound = spread(spread(np.pad(sound.pattern, ((lead, lead), (0, 0))), lead, lead), 1, 1, -1)
        for sensor, lag, level in zip(sound.sensors, sound.lags, sound.levels, strict=True):
            first = sound.first + lag - lead
            inside = slice(max(0, first), max(0, first + len(bound)))
            cells = self.onset[sensor, inside]
            limit = bound[inside.start - first :][: len(cells)]
            cells[(self.level[sensor, inside] * STEP < limit + (level - sound.levels[0]) + FADED) & (limit > 0)] = 0
            np.minimum(
                self.untried[sensor, inside],
                _priority(cells, self.level[sensor, inside]),
                out=self.untried[sensor, inside],
            )

    def _cut(self, cells: np.ndarray, sensors: np.ndarray, first: int, stop: int) -> np.ndarray:
        """Some sensors' frames, in nats, with zeros outside the stretch."""
        part = np.zeros((len(sensors), stop - first, cells.shape[2]), np.float32)
        inside = cells[sensors, max(0, first) : max(0, stop)]
        np.multiply(inside, np.float32(STEP), out=part[:, max(0, -first) :][:, : inside.shape[1]])
        return part


def _alike(sound: Sound, other: Sound) -> bool:
    """Whether most of a sound lies in bands that the other has."""
    return bool(
        sound.pattern[:, spread(other.pattern.any(0), BROAD // 3, BROAD // 3, 0)].sum() > sound.pattern.sum() / 2
    )


def _priority(onset: np.ndarray, level: np.ndarray) -> np.ndarray:
    """For each stored frame with STRONG onsets, their level, and else 0. The loudest sensor has the best template."""
    strength = moving_sum(onset.sum(1, dtype=np.uint16), 1, 0)
    priority = np.zeros(len(onset), np.float32)
    strong = np.flatnonzero(strength > STRONG / STEP)
    priority[strong] = (onset[strong] * np.exp(level[strong] * np.float32(STEP / 2))).sum(1)
    return priority


def _runs(active: np.ndarray, gap: int) -> list[tuple[int, int]]:
    """The first frame and the stop of each run of ``active``, across pauses of up to ``gap``."""
    frames = np.flatnonzero(active)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > gap) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def _sustained(begun: np.ndarray, level: np.ndarray, is_sharp: np.ndarray, rise: int) -> np.ndarray:
    """The cells from each of ``begun`` until its band has faded, or is taken over by a louder sound."""
    frames = np.arange(len(level))[:, None]
    peak = spread(spread(level, rise, 0) * begun, 1, 1, -1)
    latest = np.maximum.accumulate(frames * (peak > 0))
    peak = np.take_along_axis(peak, latest, 0)
    over = (level < np.maximum(peak - FADED, 1)) | (is_sharp & (level > peak))
    return begun | (latest > np.maximum.accumulate(frames * over))
