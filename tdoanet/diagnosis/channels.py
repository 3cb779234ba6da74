"""What is wrong with recordings: from each channel on its own, and from sounds that are timed without any geometry."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdoanet.calibration.recordings import TRAVEL_MARGIN, free_arrivals
from tdoanet.diagnosis.events import FEWEST_EVENTS, diagnose
from tdoanet.diagnosis.findings import Diagnosis, Finding
from tdoanet.estimators import estimate_delays
from tdoanet.estimators.common_mode import copied_pairs
from tdoanet.localize.conditioning import READ_SAMPLES, Audio, condition_channels
from tdoanet.localize.directions import for_directions
from tdoanet.localize.events import SMALL_CROSSING
from tdoanet.localize.fit import HANDHELD
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.measurement import COMPACT_ERROR
from tdoanet.localize.neighbours import NEAREST
from tdoanet.model import Deployment
from tdoanet.solvers import EventTable
from tdoanet.spectrogram import tempo_of

QUIET = 1e-3  # of the median channel's power, for the power of a silent one's loudest moments
CLIPPED = 1e-3  # the share of the samples that sit at a clipped channel's highest level
EXCERPT, BLOCK = 20.0, 0.05  # seconds of each stretch in which the channels are judged, and of a moment
WINDOWS = 60  # of a small array's recordings, which are timed
CLOSURE = 2.0  # samples within which the delays round three sensors add up, if they are one sound's
UNHEARD = 0.1  # of the median sensor's share of the sounds that were looked for
INVERTED = 0.8  # the share of its delays in which an inverted channel has the opposite sign


def diagnose_audio(
    audio: Audio, deployment: Deployment, stretches: Sequence[tuple[float, float]], search: float
) -> Diagnosis:
    """From these ``stretches`` of seconds. A clock may be off by up to ``search`` seconds."""
    findings, count = channel_findings(audio, deployment, stretches), deployment.count
    dead = [one.sensor for one in findings if one.kind in ("silent", "copy")]
    if audio.is_iq or count - len(dead) < 2:
        return replace(Diagnosis.none(count), findings=tuple(findings))
    silenced = deployment.with_clock_errors(np.where(np.isin(np.arange(count), dead), math.inf, 0) if dead else None)
    silenced = for_directions(silenced) if torch.pdist(deployment.sensors).max() < HANDHELD else silenced
    crossing = float(torch.pdist(deployment.sensors).max() / deployment.speed)
    if (
        len(set(audio.recorders)) == 1
        and count <= NEAREST + 4
        and crossing < SMALL_CROSSING * 2
        and not deployment.changes
    ):
        table, polarities = _closed_arrivals(audio, silenced, stretches, crossing)
    else:
        table, polarities = free_arrivals(audio, silenced, stretches, search)
    found = diagnose(table).without("resolution")
    heard = (table.heard & (table.heard.sum(1, keepdim=True) > min(2, count - 1))).sum(0)
    tried = torch.from_numpy(np.isfinite(polarities).sum(0))  # a large array measures each sound at some sensors only
    expected = tried * (heard / tried).nanmedian()
    # The Doppler shift of a caller in flight turns ultrasound's phase at each sensor by any amount.
    has_polarity = count > 2 and tempo_of(audio.sample_rate) >= 1
    for sensor in sorted(set(range(count)) - set(dead)):
        signs = polarities[abs(polarities[:, sensor]) > 0, sensor]
        if heard[sensor] < UNHEARD * expected[sensor] and expected[sensor] > 2 * FEWEST_EVENTS:
            findings.append(Finding("unheard", sensor))
        elif has_polarity and len(signs) >= FEWEST_EVENTS and (signs < 0).mean() > INVERTED:
            findings.append(Finding("inverted", sensor))
    return replace(found, findings=(*findings, *found.findings))


def _closed_arrivals(
    audio: Audio, deployment: Deployment, stretches: Sequence[tuple[float, float]], crossing: float
) -> tuple[EventTable, np.ndarray]:
    """For a small array: the loudest short windows, and the arrivals in each whose delays add up round loops."""
    rate, count, reach, parts, starts = audio.sample_rate, deployment.count, TRAVEL_MARGIN * crossing, [], []
    length = round(max(BLOCK * tempo_of(rate), TRAVEL_MARGIN * reach) * rate)
    for start, end in stretches:
        samples = min(round((end - start) * rate), READ_SAMPLES // count) // length * length
        channels = audio.channels(deployment, range(count), round(start * rate), max(samples, length))
        windows = torch.stack([signal for _, signal in channels]).cpu().unflatten(1, (-1, length)).transpose(0, 1)
        loudest = windows.diff().square().sum((1, 2)).argsort(descending=True)[: WINDOWS // len(stretches)]
        parts.append(windows[loudest])
        starts.append(start + loudest * (length / rate))
    found = estimate_delays(torch.cat(parts), rate, method="phat", max_delay=reach + 1 / rate, strict=False)
    delays, signs = (torch.zeros(len(found.delay), count, count, dtype=torch.float64) for _ in range(2))
    delays[:, *found.pairs.T], signs[:, *found.pairs.T] = found.delay, (found.polarity * found.valid).double()
    delays, signs = delays - delays.mT, signs + signs.mT
    loops = ((delays[..., None] + delays[:, None] - delays[:, :, None]).abs() < CLOSURE / rate).sum(2) - 2
    is_closed = (loops >= max(1, (count - 2) // 3)) & (signs.abs().sum(2, keepdim=True) > 0)
    anchor = (loops * is_closed * signs.abs()).sum(2).argmax(1)[:, None, None]
    arrivals = delays.where(is_closed, math.nan).take_along_dim(anchor, 2)[..., 0]
    table = EventTable.of(deployment, arrivals=arrivals, std=COMPACT_ERROR / rate, std_dof=0, times=torch.cat(starts))
    return table, signs.sum(2).sign().numpy()


def channel_findings(audio: Audio, deployment: Deployment, stretches: Sequence[tuple[float, float]]) -> list[Finding]:
    """Those that need no sound in common."""
    rate, count, levels, clipped, findings = audio.sample_rate, deployment.count, [], [], dict[Finding, None]()
    for start, end in stretches:
        samples = min(round(min(end - start, EXCERPT) * rate), READ_SAMPLES // count)
        signals = audio.samples(round(start * rate), round(start * rate) + samples, range(count)).nan_to_num(0, 0, 0)
        signals = signals.real if audio.is_iq else signals.float()
        block = max(min(round(BLOCK * rate), samples - 1), 1)
        levels.append(signals.diff().square().unfold(1, block, block).mean(2).amax(1))
        clipped.append(_clipped(signals))
        for first, second in copied_pairs(signals[:, : READ_SAMPLES // 16 // count]).tolist():
            findings |= dict.fromkeys([Finding("copy", first, other=second), Finding("copy", second, other=first)])
        if (
            len(set(audio.recorders)) == 1
            and count > 2
            and not any(one.kind in ("copy", "interference") for one in findings)
        ):
            geometry = Geometry(audio.deployment_at(deployment, start, strict=False).on_cpu().flatten(()), 1)
            if condition_channels(signals[None, :, : round(rate)].cpu(), rate, geometry)[2] is not None:
                findings[Finding("interference")] = None
    level, share = torch.stack(levels).amax(0), torch.stack(clipped).mean(0)
    silent = (level <= QUIET * level.quantile(0.5)) | (level == 0)
    findings |= {Finding("silent", sensor): None for sensor in silent.nonzero()[:, 0].tolist()}
    return [
        *findings,
        *(Finding("clipped", one, float(share[one])) for one in (share > CLIPPED).nonzero()[:, 0].tolist()),
    ]


def _clipped(signals: Tensor) -> Tensor:
    """The share of each channel's samples that repeat its highest or lowest value, more often than the next below."""
    low, high = signals.amin(1, keepdim=True), signals.amax(1, keepdim=True)
    depth = torch.minimum(high - signals, signals - low) / (high - low)
    at_rail, near = ((depth < share).sum(1) for share in (1e-4, 0.1))
    return at_rail / signals.shape[1] * (at_rail > near / 5)
