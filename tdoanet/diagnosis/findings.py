"""What a diagnosis may find, what each finding does to the rows, and its remedy."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from tdoanet.solvers.fix import Fix, decide

Fixes = TypeVar("Fixes", bound=Fix)

log = logging.getLogger(__name__)

UNITS = {
    "feet": 0.3048,
    "inches": 0.0254,
    "centimetres": 0.01,
    "millimetres": 0.001,
    "kilometres": 1e3,
}

# For each kind: what is wrong, and the remedy.
TEXTS = {
    "silent": ("{sensor} is silent.", "Check its microphone, its cable and its channel."),
    "clipped": ("{sensor} is clipped in {size:.2%} of its samples.", "Lower its gain."),
    "inverted": ("{sensor} has the opposite polarity to the others.", "Swap its wires, or negate its samples."),
    "unheard": (
        "{sensor} shares no sound with the others.",
        "Check that it recorded, at this time and place, and that its file or channel is the right one.",
    ),
    "copy": ("{sensor} is a copy of {other}.", "Give each sensor its own file or channel."),
    "swapped": ("{sensor} and {other} are swapped.", "Exchange their positions in the sensor table."),
    "misplaced": (
        "{sensor} is {size:.3g} m from its position in the table.",
        "Correct it, or run `tdoanet calibrate`.",
    ),
    "clock_offset": ("{sensor}'s clock is {size:+.3g} s off.", "Correct its start time, or run `tdoanet calibrate`."),
    "clock_jump": ("{sensor}'s clock jumps by {size:+.3g} s.", "Run `tdoanet calibrate`, which dates the jump."),
    "clock_drift": ("{sensor}'s clock drifts by {size:+.3g} ppm.", "Run `tdoanet calibrate`."),
    "interference": ("A signal reaches the channels by wire, and is cancelled.", "Check the grounding and the cables."),
    "speed": (
        "The events show a speed of {size:.4g} m/s, far from the one given.",
        "Correct --speed or --temperature.",
    ),
    "unit": ("The positions seem to be in {unit}.", "Head the columns with their unit, as in x (ft), or convert them."),
    "mirrored": (
        "The survey is a mirror image of the known sources.",
        "Check whether x and y, or a sign, are swapped.",
    ),
    "resolution": ("The times are rounded to {size:g} second(s), which limits every position.", "Export finer times."),
    "order": (
        "The channels are not in the order of the sensors: {sensor} has the sound of {other}, and so on round.",
        "Put the table's rows in the channels' order, or give it a channel column.",
    ),
    "heights": ("The sources are far from the plane of the sensors.", "Give the sensors heights, or add --dims 3."),
    "known": (
        "The known sources are {size:.3g} m from where the sensors hear them.",
        "Check both tables' coordinates.",
    ),
    "misfit": (
        "No positions explain the arrivals, which are {size:.2g} s off.",
        "If the clocks are free or the survey is rough, run `tdoanet calibrate`.",
    ),
}
HARMLESS = {"clipped", "inverted", "interference", "resolution"}  # The estimators and the error bars allow for these.
WHOLE = {"speed", "unit", "mirrored", "order", "heights", "known", "misfit"}  # Every row depends on these.


class Finding(NamedTuple):
    """``sensor`` and ``other`` count from 0, or are -1. ``size`` has the unit that its text shows."""

    kind: str
    sensor: int = -1
    size: float = math.nan
    other: int = -1

    @property
    def remedy(self) -> str:
        return TEXTS[self.kind][1]

    def describe(self, names: Sequence[str]) -> str:
        unit = min(UNITS, key=lambda name: abs(UNITS[name] - self.size))
        return TEXTS[self.kind][0].format(sensor=names[self.sensor], other=names[self.other], size=self.size, unit=unit)


def speed_finding(factor: float, speed: float) -> Finding:
    """For events that show ``factor`` times the ``speed``. A wrong unit of length looks the same."""
    unit = min(UNITS.values(), key=lambda one: abs(math.log(one * factor)))
    return Finding("unit", size=unit) if abs(math.log(unit * factor)) < 0.06 else Finding("speed", size=factor * speed)


@dataclass(frozen=True)
class Diagnosis:
    """The findings, and the evidence for them.

    Attributes:
        residuals: ``(events, sensors)`` seconds by which each heard each event late, as the trusted sensors place it.
        times: ``(events,)``.
        checked: ``(sensors,)``, whether enough events had a sensor to spare for each one to be judged.
    """

    findings: tuple[Finding, ...]
    residuals: np.ndarray
    times: np.ndarray
    checked: np.ndarray

    @classmethod
    def none(cls, sensors: int) -> "Diagnosis":
        return cls((), np.zeros((0, sensors)), np.zeros(0), np.zeros(sensors, bool))

    def without(self, *kinds: str) -> "Diagnosis":
        return replace(self, findings=tuple(one for one in self.findings if one.kind not in kinds))

    def judged(self, fix: Fixes) -> Fixes:
        """With the test of the whole deployment."""
        return replace(fix, reason=decide(fix.reason, deployment=torch.ones_like(fix.ok))) if self.is_void else fix

    @property
    def left_out(self) -> list[int]:
        """The sensors that no row should use."""
        return sorted({one.sensor for one in self.findings if one.kind not in HARMLESS | WHOLE})

    @property
    def is_void(self) -> bool:
        """Whether the deployment is wrong as a whole."""
        return any(one.kind in WHOLE for one in self.findings)

    def report(self, names: Sequence[str], outcome: bool = True) -> None:
        """One warning for them all. With ``outcome``, it says what was done about them."""
        findings = [one for one in self.findings if one.kind not in ("swapped", "copy") or one.sensor < one.other]
        done = "No row is ok." if self.is_void else f"Left out: {', '.join(names[one] for one in self.left_out)}."
        remedies = dict.fromkeys(one.remedy for one in findings)
        sentences = [*(one.describe(names) for one in findings), *remedies]
        if findings:
            log.warning(" ".join(sentences + [done] * (outcome and (self.is_void or bool(self.left_out)))))
