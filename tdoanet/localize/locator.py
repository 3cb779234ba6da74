"""From windows of a recording to `Calls`: a fix for each, with the arrivals that it rests on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdoanet.localize.conditioning import Audio
from tdoanet.localize.fit import Located, replaced
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.locate import locate_windows, map_window
from tdoanet.localize.measurement import Estimator
from tdoanet.localize.motion import with_motion
from tdoanet.localize.neighbours import SmallNodes, is_large, nearest_sensors
from tdoanet.localize.windows import Window, read_windows
from tdoanet.model import Deployment
from tdoanet.solvers import EventTable, Reason
from tdoanet.solvers.fix import unanswered
from tdoanet.spectrogram import ONSET_FRAME, Spectrogram

PATH_TIMES = 32  # at which sensors that move are measured for the longest delay between them


@dataclass(frozen=True)
class Calls(Located):
    """Rows of `Fix` on the CPU, each for one sound of a recording. Times count from the start of that.

    Fields that have a value for each sensor have one for each of the row's ``ids``.

    Attributes:
        arrivals, std: ``(rows, slots)`` seconds: when each sensor that was kept heard the sound, and the least error.
        ids: ``(rows, slots)``, the sensors that were searched, and then -1.
        heard_by: likewise, those at which a detected sound was seen, the loudest first.
        event: ``(rows,)``, the window, span or detection that it answers; -1 for a sound that was only found.
        source: ``(rows,)``, from 1, where several sources are asked for.
        span, samples: ``(rows, 2)``, the event's own start and end in seconds, and the samples that were read for it.
        band: ``(rows, 2)`` hertz; NaN for the whole spectrum.
        speed: ``(rows,)``.
        onsets, levels: when it starts at each of ``heard_by``, and its decibels over the noise there.
        duration, spectrum: its seconds, and ``(rows, bands)`` shares of its amplitude. They are 0 for a mere window.
        label_confidence: ``(rows,)``, the probability that the label of the detection ``event`` is this sound's.
        other_events: ``(rows, some)``, a detection of each label that it may have if that is in doubt, and then -1.
    """

    ids: Tensor
    heard_by: Tensor
    event: Tensor
    source: Tensor
    span: Tensor
    samples: Tensor
    band: Tensor
    speed: Tensor
    onsets: Tensor
    levels: Tensor
    duration: Tensor
    spectrum: Tensor
    label_confidence: Tensor
    other_events: Tensor

    @classmethod
    def of(cls, located: Located, windows: list[Window], speeds: list[float], sources: int) -> "Calls":
        """For windows that have the same sensors. There may be none."""
        some = (-1 if windows else 1,)
        facts = {
            "ids": ([one.sensors for one in windows], located.arrivals.shape[1:], torch.int64),
            "heard_by": ([one.heard_by or (-1,) for one in windows], some, torch.int64),
            "event": ([one.index for one in windows], (), torch.int64),
            "span": ([(one.start, one.end) for one in windows], (2,), torch.float64),
            "samples": ([(one.first, one.stop) for one in windows], (2,), torch.int64),
            "band": ([one.band or (math.nan, math.nan) for one in windows], (2,), torch.float64),
            "speed": (speeds, (), torch.float64),
            "onsets": ([one.heard.onsets for one in windows], some, torch.float64),
            "levels": ([one.heard.levels for one in windows], some, torch.float64),
            "duration": ([one.heard.duration for one in windows], (), torch.float64),
            "spectrum": ([one.heard.spectrum for one in windows], some, torch.float32),
            "label_confidence": ([math.nan] * len(windows), (), torch.float64),
            "other_events": ([-1] * len(windows), (1,), torch.int64),
        }
        rows = {
            name: torch.tensor(values, dtype=dtype).view(len(windows), *shape).repeat_interleave(sources, 0)
            for name, (values, shape, dtype) in facts.items()
        }
        return cls(**located.map(Tensor.cpu).tensors, **rows, source=torch.arange(sources).repeat(len(windows)) + 1)

    @classmethod
    def none(cls, dims: int, windows: Sequence[Window] = (), sources: int = 1) -> "Calls":
        """No rows, or unanswered ones for ``windows`` of two sensors."""
        fix = unanswered((len(windows) * sources,), dims, 2, 2, torch.device("cpu"))
        fix = replace(fix, reason=torch.full_like(fix.reason, Reason.NO_SIGNAL.value))
        located = Located(**fix.tensors, arrivals=fix.residuals, std=fix.residuals, node_std=fix.residuals)
        return cls.of(located, list(windows), [math.nan] * len(windows), sources)

    def events(self, deployment: Deployment) -> EventTable:
        """Their arrivals, for `solve`, `calibrate` and `track`. A fit that chance could give has none."""
        arrivals = self.arrivals.masked_fill((self.reason == Reason.CHANCE_FIT.value)[:, None], math.nan)
        times = arrivals.nan_to_num(math.inf).amin(1).fmin(self.span[:, 1])
        measured = {"arrivals": arrivals - times[:, None], "std": self.std, "ids": self.ids.clamp(min=0)}
        speed = self.speed if len(self.speed[self.speed.isfinite()].unique()) > 1 else None
        table = EventTable.of(deployment, **measured, std_dof=0, times=times, speed=speed)  # type: ignore[arg-type]
        return replace(table, deployment=table.deployment.with_shared_errors(self.node_std.nan_to_num()))


@dataclass(frozen=True)
class Locator:
    """Turns each batch of like windows into its `Calls`. ``deployment`` has the lowest speed of any window."""

    audio: Audio
    deployment: Deployment
    estimator: Estimator
    sources: int | None
    _travel: dict[tuple[int, ...], float] = field(default_factory=dict, init=False)

    def __call__(self, batch: list[Window]) -> Calls:
        if self._is_everyone(batch[0].sensors):
            return Calls.join([self([self._near_loudest(window)]) for window in batch])
        deployment, count, rate = self._deployment(batch), self.sources or 1, self.audio.sample_rate
        signals = read_windows(batch, self.audio).to(deployment.sensors.device)
        located = locate_windows(signals, replace(self.estimator, band=batch[0].band), deployment, count)[0]
        for row in located.ok.nonzero() if batch[0].is_one_sound and count == 1 and not self.audio.is_iq else ():
            own = deployment.flatten((len(batch),))[row]
            moved = with_motion(located[row], signals[int(row)], replace(self.estimator, band=batch[0].band), own)
            located = replaced(located, row, moved, torch.ones_like(row, dtype=torch.bool))
        later = located.time.new_tensor([window.first / rate for window in batch]).repeat_interleave(count)
        if batch[0].heard.duration:
            sensor, onset = batch[0].heard_by[0], batch[0].heard.onsets[0]
            slot, offsets = batch[0].sensors.index(sensor), deployment.sensors - deployment.centre.unsqueeze(-2)
            plane = -(located.direction * offsets[..., slot, :]).sum(-1) / deployment.speed
            travel = deployment.arrivals(located.position)[:, slot]
            shift = onset - travel.where(travel.isfinite(), plane) - located.time
            later = shift.where(shift.isfinite(), later)
        located = replace(located, time=located.time + later, arrivals=located.arrivals + later[:, None])
        return Calls.of(located, batch, deployment.speed.expand(len(batch)).tolist(), count)

    def likelihood(self, call: Calls, points: np.ndarray) -> np.ndarray:
        """`likelihood_map` for the window of one row."""
        (start, end), (first, stop), (low, high) = (one[0].tolist() for one in (call.span, call.samples, call.band))
        sensors, band = tuple(call.ids[call.ids >= 0].tolist()), None if math.isnan(low) else (low, high)
        window = Window(0, start, end, first, stop, sensors, band, speed=float(call.speed))
        deployment = self._deployment([window]).unbounded()
        signals = read_windows([window], self.audio).to(deployment.sensors.device)
        with torch.no_grad():
            return map_window(signals, replace(self.estimator, band=band), deployment, points).cpu().numpy()

    def travel(self, sensors: tuple[int, ...]) -> float:
        """The seconds by which a sound may reach one of these sensors, or of those that serve it, before another."""
        if sensors not in self._travel:
            if self._is_everyone(sensors):
                self._travel[sensors] = max(self.travel(tuple(near)) for near in self.nearest.tolist())
            else:
                first, last = self.audio.spans[0][0], self.audio.spans[-1][1]
                times = np.linspace(first, last, 1 if self.deployment.paths is None else PATH_TIMES)
                some = self.anywhere(times).take(sensors).flatten(times.shape)
                self._travel[sensors] = float(Geometry(some, len(times)).limits.max())
        return self._travel[sensors]

    def anywhere(self, seconds: float | np.ndarray) -> Deployment:
        """As it is at about this time, for sources outside the bounds too."""
        return self.audio.deployment_at(replace(self.deployment, low=None, high=None), seconds, strict=False)

    @cached_property
    def nodes(self) -> SmallNodes:
        return SmallNodes.of(self.anywhere(self.audio.spans[0][0]))

    @cached_property
    def nearest(self) -> np.ndarray:
        return nearest_sensors(self.deployment, self.nodes)

    def _deployment(self, batch: list[Window]) -> Deployment:
        """With the sensors of these windows, and each one's own speed and clock errors."""
        middles = np.array([(window.start + window.end) / 2 for window in batch])
        deployment = self.audio.deployment_at(self.deployment, middles).take(batch[0].sensors)
        if batch[0].speed is None:
            return deployment
        return replace(deployment, speed=deployment.speed.new_tensor([window.speed for window in batch]))

    def _is_everyone(self, sensors: tuple[int, ...]) -> bool:
        """Whether these are all of a large network, of which only some will be used."""
        return is_large(self.deployment) and len(sensors) == self.deployment.count

    def _near_loudest(self, window: Window) -> Window:
        """The window with only the sensors round the one on which it was marked, or else where it is loudest."""
        if (loudest := next(iter(window.heard_by), -1)) < 0:
            spectrogram = Spectrogram.lasting(ONSET_FRAME, self.audio.sample_rate, window.band, self.audio.is_iq)
            channels = read_windows([window], self.audio)[0].nan_to_num(0, 0, 0)
            powers = [spectrogram.powers(channel).sum() * channel.real.abs().max() ** 2 for channel in channels]
            loudest = int(torch.stack(powers).argmax())
        return replace(window, sensors=tuple(sorted(self.nodes.whole(self.nearest[loudest]).tolist())))
