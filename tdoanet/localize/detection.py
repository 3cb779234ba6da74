"""Finding the sounds in a stretch of recording, the loudest first, as in matching pursuit.

The model: a source emits a pattern in time and frequency. Each sensor hears it later by the travel time, weaker by
some gain, and followed by echoes that are weaker still. So round the loudest onset that is still unexplained, the seed,

1. its sensor's onsets are the template, which `template` finds at the nearest sensors, at the lags of one place;
2. the template's notes that those sensors confirm are that place's pattern, and the rest belong to other sounds;
3. `sounds` divides the pattern into songs and impulses;
4. each is taken out of every sensor that heard it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tdoanet.localize import sounds
from tdoanet.localize.cells import moving_sum, runs, spread
from tdoanet.localize.chance import beyond_chance
from tdoanet.localize.neighbours import NEAREST, Neighbourhoods, Neighbours, SmallNodes
from tdoanet.localize.sounds import BROAD, ECHO_TIME, FADED, FAINTEST, GAP, LONGEST, NOTE, STRONG, Sound
from tdoanet.localize.template import (
    HEARD_NATS,
    WITNESS_NATS,
    Match,
    confirmed,
    lags_from,
    match,
    matched_filter,
    rematch,
)
from tdoanet.model import Deployment
from tdoanet.spectrogram import Spectrogram

WITNESSES = 3  # sensors that must surely hear a sound; an array of two or three may do with one fewer
HELD = 2.0  # nats, 9 dB: a held note stays within this of its peak for as long as GAP
SONG_REACH = 2.0  # s either side of a song's seed. The rest of a longer one is found in its turn, and joined
LAG_DRIFT = 3  # frames by which a lag may change within a train, as its source moves
REPEATS, REPEATED = 4, 0.3  # An echo has this share of its match after the median of so many repeats of its impulse.
QUANTUM = 0.1  # nats: cells are stored in bytes


class Seed(NamedTuple):
    """An onset to be explained, and the frames round it."""

    near: Neighbours
    first: int
    frame: int  # counted from first
    level: np.ndarray  # (frames, bands) at its own sensor
    onset: np.ndarray

    @property
    def band(self) -> int:
        """The loudest in which it has an onset."""
        return int((self.level[self.frame] * (self.onset[self.frame] > 0)).argmax())


class Pursuit:
    """The cells of one stretch, from which `sounds` takes one sound after another."""

    def __init__(
        self,
        channels: Iterable[tuple[int, Tensor]],
        samples: int,
        spectrogram: Spectrogram,
        deployment: Deployment,
        nodes: SmallNodes,
        marked: np.ndarray | None = None,
    ) -> None:
        """``channels`` are sensors' indices with their signals. A sensor that is not among them heard nothing.

        The first sensor of each of the ``nodes`` gets the mean of their cells. With ``marked``, rows of a sensor, a
        first frame and a stop, sounds are sought only from there.
        """
        shape = deployment.count, -(-samples // spectrogram.hop) + 1, spectrogram.members.shape[1]
        self.level, self.onset = np.zeros((2, *shape), np.uint8)
        self.untried = np.zeros(shape[:2], np.float32)  # each frame's priority as a seed
        steps, read = QUANTUM * nodes.sizes, set()
        for sensor, channel in channels:
            level, _, onset = spectrogram.cells(channel)
            for stored, nats in ((self.level, level), (self.onset, onset)):
                stored[nodes.first[sensor]] += (nats / steps[sensor] + 0.5).byte().cpu().numpy()
            read.add(nodes.first[sensor])
        working = [sensor for sensor in sorted(read) if self.level[sensor].any()]
        for sensor in working:
            self.untried[sensor] = _priority(self.onset[sensor], self.level[sensor])
        self.allowed = np.full(shape[:2], marked is None)
        for sensor, first, stop in () if marked is None else marked.clip(0):
            self.allowed[sensor, first:stop] = True
        self.spectrogram = spectrogram
        self.network = Neighbourhoods(deployment, np.array(working, int), spectrogram.rate)
        self.witnesses = max(2, min(WITNESSES, len(working) - 1))
        self.found: list[Sound] = []

    def sounds(self) -> list[Sound]:
        highest, whole = (self.untried * self.allowed).max(1) * (len(self.network.working) > 1), self.onset.copy()
        while highest.any():
            sensor = int(highest.argmax())
            frame = int((self.untried[sensor] * self.allowed[sensor]).argmax())
            if self.untried[sensor, frame] == highest[sensor]:  # else it has fallen since, and another may lead
                self._explain(sensor, frame)
            highest[sensor] = (self.untried[sensor] * self.allowed[sensor]).max()
        found = beyond_chance(self.found, whole, QUANTUM, self.spectrogram)
        impulses = [one for one in found if one.is_impulse]
        return [
            replace(sound, is_sure=False)
            if any(sounds.is_under(sound, song, self.spectrogram) for song in found)
            else sound
            for sound in found
            if not any(self._is_echo(sound, one, impulses, whole) for one in impulses if one is not sound)
        ]

    def _is_echo(self, sound: Sound, impulse: Sound, impulses: list[Sound], onsets: np.ndarray) -> bool:
        """An echo also follows the impulse's repeats, at the same delay. A second source has a pace of its own."""
        if not sounds.is_echo(sound, impulse, self.network[impulse.sensors[0]].travel, self.spectrogram):
            return False
        if len(sounds.repeats(sound, impulses, self.spectrogram)) < 2:
            return True
        heard, slack, shares = slice(1, sound.heard), self.spectrogram.frames(NOTE / 2), []
        for later in sounds.repeats(impulse, impulses, self.spectrogram)[:REPEATS]:
            firsts = sound.first + sound.lags[heard] + later - slack
            cells = _cut(onsets, sound.sensors[heard], firsts, len(sound.onsets) + 2 * slack)
            shares.append(np.median(matched_filter(sound.onsets, cells).max(1) / sound.heights[heard]))
        return len(shares) < REPEATS - 1 or bool(np.median(shares) > REPEATED)

    def _explain(self, sensor: int, frame: int) -> None:
        """Find the sound that has an onset at this frame, and any impulses nearby from the same place."""
        seed, note = self._seed(sensor, frame), self.spectrogram.frames(NOTE)
        near, frames = seed.near, np.arange(len(seed.level))
        held = self._held_note(seed)
        template = self._notes(seed) if held is None else held
        reach, at_seed = int(near.reach.max()), np.abs(frames - seed.frame) <= note
        theirs = _cut(
            self.onset if held is None else self.level, near.sensors, seed.first - reach, len(frames) + 2 * reach
        )
        theirs = theirs if held is None else (theirs - 1).clip(0)
        tried = at_seed if held is None else at_seed | held.any(1)

        while template[at_seed].any():
            found = match(self._emphasis(seed, template) * template, theirs, near, self.witnesses, self.spectrogram)
            if found is None:
                tried = tried | template.any(1) & self._song(seed, template)
                break
            own = confirmed(template, found, self.witnesses, note, sounds.breadth(seed.onset)[seed.frame])
            if template[at_seed].sum(where=own[at_seed]) > template[at_seed].sum() / 4:
                for sound in self._divide(seed, template * own, found):
                    self._keep(sound)
                    self._remove(sound, found.place)
                break
            if template.sum(where=own) < STRONG:
                break
            template = template * ~own  # that was another sound, whose own turn will come
        self.untried[sensor, (frames[tried] + seed.first).clip(0, self.untried.shape[1] - 1)] = 0

    def _seed(self, sensor: int, frame: int) -> Seed:
        """The frames reach as far as onsets keep coming, so that a train of like clicks has only one way to fit."""
        frames = self.spectrogram.frames
        is_impulse = sounds.breadth(_cut(self.onset, np.array([sensor]), frame - 1, 3)[0])[1]
        reach = frames(LONGEST if is_impulse else SONG_REACH)
        start = max(0, frame - reach)
        active = runs(self.untried[sensor, start : frame + reach] > 0, frames(ECHO_TIME))
        first, stop = next((start + first, start + stop) for first, stop in active if start + stop > frame)
        first, count = first - frames(GAP / 2), stop - first + frames(GAP / 2 + ECHO_TIME / 2)
        level, onset = (_cut(cells, np.array([sensor]), first, count)[0] for cells in (self.level, self.onset))
        return Seed(self.network[sensor], first, frame - first, level, onset)

    def _notes(self, seed: Seed) -> np.ndarray:
        """The onsets round a seed, without specks of noise, and without held notes, which would fit at any lag."""
        half, level = self.spectrogram.frames(GAP / 2), spread(seed.level, 1, 1, -1)
        is_weak = level < np.maximum(spread(level, 2 * half, 2 * half), FADED) - HELD
        is_held = spread(spread(~spread(is_weak, half, half), 2 * half, 2 * half), 1, 1, -1)
        onsets = seed.onset * (moving_sum(moving_sum(seed.onset, 1), 1, -1) > STRONG / 4)
        return onsets if is_held[seed.frame, seed.band] else onsets * ~is_held

    def _held_note(self, seed: Seed) -> np.ndarray | None:
        """The levels of a long, steady note that starts at the seed. Its rise is too slow to serve as a template."""
        level = seed.level[:, max(0, seed.band - 1) : seed.band + 2].max(1)
        if level[seed.frame] < FADED:  # so near the noise, any frame is nearly as loud
            return None
        start, stop = next(run for run in runs(level >= level[seed.frame] - HELD, 1) if run[1] > seed.frame)
        spectrum = seed.level[start:stop].mean(0)
        is_broad = (spectrum > max(spectrum.max() - FADED, 1)).sum() >= BROAD
        is_rumble = len(spectrum) >= BROAD and spectrum[:2].max() > spectrum.max() - 1  # as a gust on a microphone is
        if stop - start < self.spectrogram.frames(GAP) or is_broad or is_rumble:
            return None
        begun = (seed.onset > 0) & (seed.level > level[start:stop].max() - FADED)
        begun[: max(0, start - self.spectrogram.frames(GAP / 2))] = begun[stop:] = False
        return (sounds.sustained(begun, seed.level, seed.onset, self.spectrogram) - 1).clip(0)

    def _song(self, seed: Seed, template: np.ndarray) -> np.ndarray:
        """Which frames are joined to the seed by notes with short pauses."""
        notes, reach = moving_sum(template.sum(1), 1, 0) > STRONG, self.spectrogram.frames(GAP / 2)
        notes[seed.frame] = True
        songs = np.cumsum(~spread(notes, reach, reach, 0))
        return songs == songs[seed.frame]

    def _emphasis(self, seed: Seed, template: np.ndarray) -> np.ndarray:
        """Weights for the cells. Only loud ones carry far, and those far from the seed may be another sound's."""
        away = np.abs(np.arange(len(template), dtype=np.float32) - seed.frame)[:, None]
        loudest = spread(seed.level.max(1, keepdims=True), *[self.spectrogram.frames(NOTE)] * 2)
        emphasis = np.exp((seed.level - loudest) / 4) / (1 + away / self.spectrogram.frames(GAP))
        mass, song = (emphasis * template).sum(1), self._song(seed, template)
        emphasis[~song] *= min(1, mass[song].sum() / 2 / (mass[~song].sum() + 1e-9))  # they only break ties
        return emphasis

    def _divide(self, seed: Seed, own: np.ndarray, found: Match) -> Iterator[Sound]:
        """The song at the seed, and the impulses, among the template's ``own`` cells."""
        note = self.spectrogram.frames(NOTE)
        pattern = sounds.sustained(own > 0, seed.level, seed.onset, self.spectrogram)
        loudest = spread(pattern.max(1, keepdims=True), note, note)
        pattern *= loudest > loudest[seed.frame] - FAINTEST
        for start, stop, is_impulse in sounds.divide(own, pattern, self.spectrogram):
            cells = own[start : min(stop, start + note) if is_impulse else stop]
            has_seed = start - note <= seed.frame < stop
            if not (cells.any() and pattern[start:stop].any() and (has_seed or is_impulse)):
                continue  # another song may be clearer at another sensor
            shifts, heights, strengths = rematch(cells, found, start, LAG_DRIFT * is_impulse)
            shares = heights[found.heights > WITNESS_NATS] / found.heights[found.heights > WITNESS_NATS]
            if not has_seed and np.quantile(shares, 0.25) < shares[0] / 2:
                continue  # an impulse from another place, which has some of the same lags
            heights[0], lags = np.inf, found.lags + shifts
            levels = _cut(self.level, seed.near.sensors, seed.first + start + lags, max(note, len(cells)))
            means = np.tensordot(levels[:, : len(cells)], cells / cells.sum(), 2)
            is_witness = heights > WITNESS_NATS
            is_allowed = self.allowed[seed.near.sensors, (seed.first + start + lags).clip(0, self.allowed.shape[1] - 1)]
            if (
                is_witness.sum() < self.witnesses
                or means.max(initial=0, where=is_witness & is_allowed) > means[0] + FADED
            ):
                continue  # too few heard it, or it is a remnant of a sound that was louder elsewhere
            order, near = np.argsort(-heights, kind="stable"), seed.near
            width = round(min(6 * math.hypot(near.tolerance, found.blur / 2), 2 * near.reach.max()))
            # Any lags at two other sensors are those of some place on the map.
            free = min(2, (heights[1:] > HEARD_NATS).sum())
            yield Sound(
                sensors=seed.near.sensors[order],
                lags=lags[order],
                blur=found.blur,
                levels=means[order],
                opening=moving_sum(levels[order, :note], 1, -1).max(1) / 3,
                heard=int((heights > HEARD_NATS).sum()),
                first=seed.first + start,
                pattern=pattern[start : start + len(np.trim_zeros(pattern[start:stop].max(1), "b"))].copy(),
                strength=float(strengths[heights > HEARD_NATS].sum()),
                is_impulse=is_impulse,
                onsets=cells,
                heights=heights[order],
                width=width,
                places=free * math.log(max(2 * np.median(near.reach[1:]) / width, 1)),
            )

    def _keep(self, sound: Sound) -> None:
        for index, other in enumerate(self.found):
            if song := sounds.joined(other, sound, self.spectrogram):
                self.found[index] = song
                return
        self.found.append(sound)

    def _remove(self, sound: Sound, place: np.ndarray) -> None:
        """Take away the onsets that a sound accounts for, ring after ring of sensors, as far as it carries."""
        self._erase(sound, sound.sensors[: sound.heard], sound.lags[: sound.heard], sound.levels[: sound.heard])
        further, heard = self.network.by_distance(sound.sensors[0]), sound.heard
        for index in range(NEAREST, len(further), NEAREST):
            if heard <= NEAREST / 2:
                break
            ring = further[index : index + NEAREST]
            deployment = self.network.deployment.take([sound.sensors[0], *ring])
            # The place is known only from the nearest sensors, and its error grows with the range.
            reach = sound.blur + round(3 * self.network[sound.sensors[0]].tolerance * np.sqrt(1 + index / NEAREST))
            lags = lags_from(place, deployment, self.spectrogram.rate)[1:].round().astype(int) - reach
            scores = matched_filter(
                sound.pattern, _cut(self.onset, ring, sound.first + lags, len(sound.pattern) + 2 * reach)
            )
            has = scores.max(1) > HEARD_NATS
            heard = int(has.sum())
            self._erase(
                sound, ring[has], (lags + scores.argmax(1))[has], np.full(heard, sound.levels[: sound.heard].min())
            )

    def _erase(self, sound: Sound, sensors: np.ndarray, lags: np.ndarray, levels: np.ndarray) -> None:
        """Erase the onsets in a sound's cells, but for those of a far louder one."""
        slack = max(self.spectrogram.frames(NOTE / 2), sound.blur)
        bound = spread(spread(np.pad(sound.pattern, ((slack, slack), (0, 0))), slack, slack), 1, 1, -1)
        bound = np.where(bound > 0, (bound - sound.levels[0] + FADED) / QUANTUM, -np.inf)
        for sensor, first, gain in zip(sensors, sound.first + lags - slack, levels / QUANTUM, strict=True):
            inside = slice(max(0, first), max(0, first + len(bound)))
            onset, level, untried = self.onset[sensor, inside], self.level[sensor, inside], self.untried[sensor, inside]
            explained = level < bound[inside.start - first :][: len(level)] + gain
            onset[explained] = 0
            np.minimum(untried, _priority(onset, level), out=untried)


def _cut(cells: np.ndarray, sensors: np.ndarray, firsts: np.ndarray | int, count: int) -> np.ndarray:
    """``count`` frames of some sensors' stored cells, in nats, with zeros outside the stretch."""
    parts = np.zeros((len(sensors), count, cells.shape[2]), np.float32)
    for part, sensor, first in zip(parts, sensors, np.broadcast_to(firsts, len(sensors)), strict=True):
        inside = cells[sensor, max(0, first) : max(0, first + count)]
        np.multiply(inside, np.float32(QUANTUM), out=part[max(0, -first) :][: len(inside)])
    return parts


def _priority(onset: np.ndarray, level: np.ndarray) -> np.ndarray:
    """For each stored frame with STRONG onsets, their amplitude, and else 0. The loudest make the best template."""
    priority = np.zeros(len(onset), np.float32)
    strong = np.flatnonzero(moving_sum(onset.sum(1, dtype=np.uint16), 1, 0) > STRONG / QUANTUM)
    priority[strong] = (onset[strong] * np.exp(level[strong] * np.float32(QUANTUM / 2))).sum(1)
    return priority
