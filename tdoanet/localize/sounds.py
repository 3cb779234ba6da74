"""What counts as one sound: notes join into a song, each impulse stands alone, and an echo is none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tdoanet.localize.cells import moving_sum, runs, spread
from tdoanet.spectrogram import SLOW_ONSET, Spectrogram

NOTE = 0.03  # s: the shortest note, and so the scale at which patterns are compared and impulses told apart
GAP = 0.4  # s: notes closer than this are one song
LONGEST = 5.0  # s: a longer song is cut
ECHO_TIME = 1.5  # s for which an impulse's echoes are expected, besides the time to cross the sensors and back
STRONG = 6.0  # nats of onset within three frames, from which there may be a sound; Gaussian noise has about 0.1
FADED = math.log(20)  # nats, 13 dB: a note ends when it has fallen this far
FAINTEST = math.log(100)  # nats, 20 dB under a sound's loudest cell: fainter ones neither lengthen nor widen it
REFLECTION = math.log(1.5)  # nats, 2 dB: the least that an echo loses where it is reflected
UNKNOWNS = 4  # of a place and a time: any onsets at so few sensors fit some place
BRIEF = (
    0.05  # s for which an impulse may stay within 6 dB of its peak. Shots do for 0.01 to 0.05 s, and most barks longer
)
BROAD = 12  # bands that start at once in an impulse


@dataclass(frozen=True, eq=False)
class Sound:
    """One sound, in frames. Its sensors come in order of how well they heard it, and ``lags`` count from the first."""

    sensors: np.ndarray
    lags: np.ndarray
    blur: int  # by which the lags may be off, as a slow rise is timed poorly
    levels: np.ndarray  # (sensors,) nats over the noise, where its onsets are
    opening: np.ndarray  # (sensors, bands) the same for each band, in its first moments
    heard: int  # how many of the sensors did
    first: int  # the frame at which it starts at the first sensor
    pattern: np.ndarray  # (frames, bands): its level at the first sensor, and 0 in the cells that are not its own
    strength: float  # nats of onset, over all the sensors that heard it
    is_impulse: bool
    onsets: np.ndarray  # (frames, bands): the template that was matched
    heights: np.ndarray  # (sensors,) nats out of the matched filter
    width: int  # frames within which each was the best
    places: float  # the log of how many places were tried that those widths tell apart
    is_sure: bool = True  # whether neither chance nor what is left of a stronger song would give it


class Comparison(NamedTuple):
    """Of a sound with another, at the sensors that heard both."""

    later: int  # frames
    louder: float  # nats, in the bands in which it starts
    same_place: bool


def sustained(begun: np.ndarray, level: np.ndarray, onset: np.ndarray, spectrogram: Spectrogram) -> np.ndarray:
    """The ``level`` from each of the ``begun`` cells until its band fades, or a louder sound starts there; else 0."""
    frames = np.arange(len(level))[:, None]
    peak = spread(spread(level, spectrogram.frames(2 * NOTE), 0) * begun, 1, 1, -1)
    latest = np.maximum.accumulate(frames * (peak > 0))
    peak = np.take_along_axis(peak, latest, 0)
    over = (level < np.maximum(peak - FADED, 1)) | ((onset > SLOW_ONSET + 0.5) & (level > peak))
    return level * (begun | (latest > np.maximum.accumulate(frames * over)))


def breadth(onsets: np.ndarray) -> np.ndarray:
    """Whether so many bands start at each frame, or the next to it, that it may be an impulse."""
    bands = (onsets > onsets.max(1, keepdims=True) / 3).sum(1)
    return spread(bands, 1, 1, 0) >= min(BROAD, 0.75 * onsets.shape[1])


def divide(onsets: np.ndarray, pattern: np.ndarray, spectrogram: Spectrogram) -> Iterator[tuple[int, int, bool]]:
    """The first frame and the stop of each sound in one place's pattern, and whether it is an impulse.

    An impulse starts in many bands at once and soon fades, and little else starts between the impulses of a train.
    """
    note, strength = spectrogram.frames(NOTE), moving_sum(onsets.sum(1), 1, 0)
    tops = (strength == spread(strength, 2 * note, 2 * note, 0)) & (strength > STRONG) & breadth(onsets)
    in_impulses = strength * spread(tops, 2, note, 0)
    for start, stop in runs(pattern.max(1) > 0, spectrogram.frames(GAP)):
        cuts = [*(max(start, top - 2) for top, _ in runs(tops, note) if start <= top < stop), stop]
        is_impulse = bool(in_impulses[start:stop].sum() > strength[start:stop].sum() / 2)
        if is_impulse and len(cuts) > 1:
            powers = (np.exp(pattern[first:last]).sum(1) for first, last in pairwise(cuts))
            is_impulse = bool(
                np.median([(own > own.max(initial=0) / 4).sum() for own in powers]) <= spectrogram.frames(BRIEF)
            )
        if not is_impulse:
            cuts = np.linspace(
                start, stop, math.ceil((stop - start) / spectrogram.frames(LONGEST)) + 1, dtype=int
            ).tolist()
        yield from ((first, last, is_impulse) for first, last in pairwise(cuts))


def joined(song: Sound, sound: Sound, spectrogram: Spectrogram) -> Sound | None:
    """The song with the sound in it, if that is one of its notes or overtones that was found on its own."""
    if song.is_impulse or not (shared := _compare(sound, song, spectrogram)) or not shared.same_place:
        return None
    if sound.sensors[0] not in song.sensors[: song.heard] or song.sensors[0] not in sound.sensors[: sound.heard]:
        return None
    start, stop = min(0, shared.later), max(len(song.pattern), shared.later + len(sound.pattern))
    if stop - start > min(
        spectrogram.frames(LONGEST), len(sound.pattern) + len(song.pattern) + spectrogram.frames(GAP)
    ):
        return None
    pattern = np.pad(song.pattern, ((-start, stop - len(song.pattern)), (0, 0)))
    part = pattern[shared.later - start :][: len(sound.pattern)]
    np.maximum(part, sound.pattern, out=part)
    return replace(song, first=song.first + start, pattern=pattern)


def is_under(sound: Sound, song: Sound, spectrogram: Spectrogram) -> bool:
    """Whether most of a sound lies within the time and the bands of a stronger song, at the sensor that heard it best.

    What is left of a song then matches other parts of that song by chance, at any lags.
    """
    lags = song.lags[: song.heard][song.sensors[: song.heard] == sound.sensors[0]]
    if song.is_impulse or song.strength <= sound.strength or not len(lags):
        return False
    gap, bands = spectrogram.frames(GAP), np.flatnonzero(song.pattern.any(0))
    first = song.first + lags[0] - sound.first
    frames = slice(max(first - gap, 0), max(first + len(song.pattern) + gap, 0))
    return bool(sound.pattern[frames, max(bands[0] - BROAD, 0) : bands[-1] + BROAD].sum() > sound.pattern.sum() / 2)


def is_echo(sound: Sound, impulse: Sound, travel: int, spectrogram: Spectrogram) -> bool:
    """Whether a sound lies among an impulse's echoes, and is neither loud nor sharp enough to be told from them.

    The later an echo, the further it has spread: at the least as a cylinder, between two walls or surface and floor.
    ``travel`` is the frames in which sound crosses the sensors. As far before the impulse, a sensor may have its echo
    while another awaits it.
    """
    shared = _compare(sound, impulse, spectrogram)
    if not shared or not -travel < shared.later < spectrogram.frames(ECHO_TIME) + 2 * travel:
        return False
    if sound.pattern[:, spread(impulse.pattern.max(0), BROAD, BROAD, 0) > 0].sum() < sound.pattern.sum() / 2:
        return False
    spreading = 1 + max(0, shared.later) / max(travel, spectrogram.frames(GAP))
    # A repeat from the same place is likely, so it takes a greater loss to call that an echo.
    is_repeat = shared.same_place and sound.is_impulse
    share = sound.strength / impulse.strength
    is_blunter = share * math.sqrt(spreading) < (1 / 4 if is_repeat else 1 / 2 if sound.heard > UNKNOWNS else 1)
    is_fainter = shared.louder + math.log(spreading) < -(FADED / 2 if is_repeat else REFLECTION)
    return is_blunter or (is_fainter and shared.later > 0 and share < 1.5)


def repeats(impulse: Sound, impulses: list[Sound], spectrogram: Spectrogram) -> list[int]:
    """The frames by which others from its place follow it, the nearest first, of those that are nearly as loud."""
    shared = (_compare(other, impulse, spectrogram) for other in impulses if other is not impulse)
    return sorted((one.later for one in shared if one and one.same_place and one.louder > -FADED / 2), key=abs)


def _compare(sound: Sound, other: Sound, spectrogram: Spectrogram) -> Comparison | None:
    """None unless several sensors heard both, and they are not far apart in time."""
    if abs(sound.first - other.first) > spectrogram.frames(2 * LONGEST):
        return None
    ours, theirs = (sound.sensors[: sound.heard, None] == other.sensors[: other.heard]).nonzero()
    if len(ours) < 2:
        return None
    later = sound.first + sound.lags[ours] - other.first - other.lags[theirs]
    typical = int(np.sort(later)[len(later) // 2])
    apart = int(np.sort(np.abs(later - typical))[2 * len(later) // 3])
    same_place = apart <= spectrogram.frames(NOTE / 3) + min(sound.blur, other.blur) // 2
    bands = sound.pattern[: spectrogram.frames(NOTE)].any(0)
    louder = (sound.opening[ours] - other.opening[theirs]).mean(0) @ bands / max(1, bands.sum())
    return Comparison(typical, float(louder), same_place)
