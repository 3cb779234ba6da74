"""Events: the sounds in a recording of any length, found piece by piece."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor

from tdoanet.estimators.checks import as_signals, relative_band
from tdoanet.inputs import Array, Band, as_tensor, positive
from tdoanet.localize.detection import CONTEXT, ECHO_TIME, GAP, LONGEST, MARGIN, find_spans
from tdoanet.localize.geometry import Geometry
from tdoanet.model import Deployment, Knowledge

PIECE = 30.0  # s examined at once, besides the overlap; noise floors follow the recording at this pace
FADE = 0.005  # s over which `Event.isolate` opens and closes a channel


@dataclass(frozen=True)
class Event:
    """One sound. ``spans`` is ``(sensors, 2)``: the seconds between which each sensor hears it."""

    spans: Tensor

    @property
    def start(self) -> float:
        return float(self.spans.min())

    @property
    def end(self) -> float:
        return float(self.spans.max())

    def isolate(self, signals: Array, sample_rate: float) -> Tensor:
        """Silence each channel outside its span. ``signals`` is ``(sensors, samples)`` and begins at ``start``."""
        signals = as_tensor(signals, "signals")
        if not (signals.is_floating_point() or signals.is_complex()):
            signals = signals.float()
        first, last = (self.spans.to(signals.device) - self.start).float().T[..., None]
        time = torch.arange(signals.shape[-1], device=signals.device) / sample_rate
        gate = (torch.minimum(time - first, last - time) / FADE).clamp(0, 1)
        # The gate would turn an offset into a step.
        offset = (signals * gate).sum(-1, keepdim=True) / (gate * (signals != 0)).sum(-1, keepdim=True).clamp(min=1)
        return (signals - offset) * gate * (signals != 0)


def detect_events(
    signals: Array,
    sample_rate: float,
    sensors: Array | Deployment,
    *,
    band: Band = None,
    **known: Unpack[Knowledge],
) -> list[Event]:
    """The sounds in one ``(sensors, samples)`` recording, in order of time. The arguments are those of `locate`.

    >>> from tdoanet.simulation.scene import simulate_scene
    >>> scene = simulate_scene()
    >>> len(detect_events(scene.signals, scene.sample_rate, scene.sensors, speed=scene.speed))
    6
    """
    recording = as_signals(signals)
    samples = recording.shape[-1]
    return list(
        scan_events(lambda first, stop: recording[..., first:stop], samples, sample_rate, sensors, band=band, **known)
    )


def scan_events(
    read: Callable[[int, int], Array],
    samples: int,
    sample_rate: float,
    sensors: Array | Deployment,
    *,
    band: Band = None,
    **known: Unpack[Knowledge],
) -> Iterator[Event]:
    """`detect_events` for any length of recording, of which ``read(first, stop)`` gives a stretch of samples."""
    sample_rate = positive(sample_rate, "sample_rate", "hertz")
    geometry, batch = Geometry.of(Deployment.of(sensors, **known), as_signals(read(0, min(samples, 2048))))
    if batch:
        raise ValueError(
            f"Events are detected in one recording at a time, got a batch of {tuple(batch)}. Loop over it."
        )
    travel = float(geometry.limits.max())
    core = round(max(PIECE, 4 * travel) * sample_rate)
    before, after = (round((2 * travel + seconds) * sample_rate) for seconds in (ECHO_TIME + CONTEXT, LONGEST))
    previous: list[Tensor] = []
    for start in range(0, samples, core):
        first, stop = max(0, start - before), min(samples, start + core + after)
        signals = as_signals(read(first, stop))
        relative_band(band, sample_rate, signals.is_complex())
        found = [spans + first / sample_rate for spans in find_spans(signals, sample_rate, geometry, band)]
        # Two pieces may time one sound a little differently, so they overlap by GAP and compare.
        own = [
            spans for spans in found if start - GAP * sample_rate <= (spans.min() + MARGIN) * sample_rate < start + core
        ]
        for spans in sorted(own, key=torch.min):
            if not any((spans - other)[:, 0].abs().median() < GAP / 2 for other in previous):
                yield Event(spans.clamp(0, samples / sample_rate))
        previous = own
