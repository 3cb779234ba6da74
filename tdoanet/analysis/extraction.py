"""Steering recordings at rows of results, a block at a time, so that a sound of any length takes the same memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from tdoanet import dsp
from tdoanet.analysis.blocks import FAR_RECORDERS, MARGIN, SMALL_ARRAY, Aim, Block, Heard, Scale, is_during, separate
from tdoanet.analysis.levels import absorption, active_level, source_level
from tdoanet.localize.conditioning import Audio
from tdoanet.model import Deployment
from tdoanet.spectrogram import ONSET_FRAME, tempo_of

COHERENT = 0.025  # s of travel, at the tempo of audible sound, within which a room or a node lies
MOST_SAMPLES = 2**22  # of a block over all its channels. With its context it then takes under a gigabyte.


@dataclass
class Extractor:
    """``usable`` is false for each dead sensor, and ``sensitivity`` is the decibels of its full scale."""

    audio: Audio
    deployment: Deployment
    heard: Heard
    usable: np.ndarray
    sensitivity: np.ndarray
    salinity: float | None = None
    _latest: Block | None = field(default=None, init=False)

    def sound(self, rows: np.ndarray, levels: list[float]) -> Iterator[np.ndarray]:
        """The sound of these rows in pieces, from their first start to their last end.

        ``levels`` then gets its received and its source level. Rows of one source are fastest taken in turn.
        """
        heard, rate = self.heard, self.audio.sample_rate
        tempo = tempo_of(rate, (np.nan_to_num(heard.band[rows, 0]).min(), math.inf))
        frame, tail = max(1, round(ONSET_FRAME * tempo * rate)), np.zeros(0, np.float32)
        starts, powers = heard.span[rows, 0], []
        for first, stop in pairwise(self._cuts(rows, tempo)):
            own = np.intersect1d(rows, heard.during(first / rate, stop / rate), assume_unique=True)
            block = self._block(
                own if len(own) else rows[[max(starts.searchsorted(first / rate) - 1, 0)]], first, stop, tempo
            )
            piece, after = np.split(block.sound[first - block.aim.first :].copy(), [stop - first])
            seam = min(len(tail), len(piece))
            piece[:seam] += (tail[:seam] - piece[:seam]) * np.linspace(1, 0, seam)
            tail = after[:frame]
            yield piece

            power = functional.avg_pool1d(torch.from_numpy(piece).double()[None] ** 2, frame, ceil_mode=True)[0].numpy()
            spans = heard.span[own].clip(first / rate, stop / rate)
            power *= is_during((first + (np.arange(len(power)) + 0.5) * frame) / rate, spans, frame / rate / 2)
            powers.append(np.outer(self._gains(block, spans, power.sum() * frame), power))
        levels += [active_level(one, round(MARGIN / ONSET_FRAME)) for one in np.concatenate(powers, 1)]

    def _cuts(self, rows: np.ndarray, tempo: float) -> list[int]:
        """The samples between blocks. Among far recorders each call has its own, as its beam and its rivals differ."""
        rate, (starts, ends), points = self.audio.sample_rate, self.heard.span[rows].T, self.heard.point[rows]
        (sensors, scale), cuts, latest = self._sensors(starts[0], points[0], tempo), [0], np.maximum.accumulate(ends)
        for row in range(1, len(rows)) if scale == FAR_RECORDERS else ():
            moved = np.linalg.norm(points[row] - points[cuts[-1]]) * self.heard.is_placed[rows[row]]
            is_elsewhere = moved > scale.frame * tempo * float(self.deployment.speed.min())
            if is_elsewhere or starts[row] > latest[row - 1] + MARGIN * tempo:
                cuts.append(row)
        edges = np.unique(np.round(np.append(starts[cuts], max(latest[-1], starts[-1] + 2 / rate)) * rate))
        longest = min(scale.block * tempo * rate, MOST_SAMPLES / len(sensors))
        parts = [np.linspace(first, stop, math.ceil((stop - first) / longest) + 1) for first, stop in pairwise(edges)]
        return np.unique(np.concatenate(parts).round().astype(int)).tolist()

    def _at(self, seconds: float) -> Deployment:
        return self.audio.deployment_at(self.deployment, seconds, strict=False).on_cpu()

    def _sensors(self, seconds: float, point: np.ndarray, tempo: float) -> tuple[np.ndarray, Scale]:
        """The small array that is nearest to a point, or else the nearest recorders; the first to hear it first."""
        deployment = self._at(seconds)
        sensors = deployment.travel_times(torch.from_numpy(point)).argsort().numpy()
        places = deployment.sensors.numpy()[sensors := sensors[self.usable[sensors]]]
        is_near = np.linalg.norm(places - places[0], axis=1) < COHERENT * tempo * float(deployment.speed)
        if is_near.sum() <= 2 and not is_near.all():
            return sensors[: FAR_RECORDERS.sensors], FAR_RECORDERS
        spread = dsp.evenly(int(is_near.sum())).argsort()[: SMALL_ARRAY.sensors].sort().values.numpy()
        return sensors[is_near][spread], SMALL_ARRAY

    def _block(self, rows: np.ndarray, first: int, stop: int, tempo: float) -> Block:
        """One that holds these samples of the source that most of ``rows`` are of."""
        heard, rate, latest = self.heard, self.audio.sample_rate, self._latest
        sources, counts = np.unique(heard.source[rows], return_counts=True)
        source = int(sources[counts.argmax()])
        if latest and latest.aim.source == source and latest.aim.first <= first and stop <= latest.aim.stop:
            return latest
        is_still, middle = source in heard.still and 2 * counts.max() > len(rows), (first + stop) / 2 / rate
        point = heard.still[source] if is_still else heard.point[rows[len(rows) // 2]]
        sensors, scale = self._sensors(middle, point, tempo)
        most = MOST_SAMPLES // len(sensors)
        if is_still and scale == SMALL_ARRAY:  # the same block then serves its next rows
            limit = first + min(round(scale.block * tempo * rate), most)
            coming = heard.during(first / rate, limit / rate)
            last = heard.span[coming[heard.source[coming] == source], 1].max(initial=0)
            stop = max(stop, min(limit, round(last * rate)))
        context = min(round(scale.context * tempo * rate), most // 2)
        aim = Aim(source, rows, point, is_still, first, stop, context, scale, tempo)
        self._latest = separate(self.audio, self._at(middle), sensors, heard, aim, self.deployment.sensors.device)
        return self._latest

    def _gains(self, block: Block, spans: np.ndarray, energy: float) -> tuple[float, float]:
        """The factors from the power of a piece of this ``energy`` to that at its reference sensor, and at 1 m."""
        frames = is_during(block.times, spans, 2 * (block.times[1] - block.times[0]))
        own, recorded = block.energies[..., frames].sum(-1)
        if not (energy and own.all()):
            return 0.0, 0.0
        levels = 10 * np.log10(own / energy) + self.sensitivity[block.sensors]
        ranges = np.average(block.ranges[:, frames], 1, block.energies[0, block.reference, frames]).clip(1e-3)
        weights, per_metre = (own / np.maximum(own, recorded)) ** 2, absorption(block.hertz, block.speed, self.salinity)
        emitted = source_level(levels, ranges, weights, per_metre) if block.is_placed else -math.inf
        return 10 ** (levels[block.reference] / 10), 10 ** (emitted / 10) if emitted < 1e3 else 0.0
