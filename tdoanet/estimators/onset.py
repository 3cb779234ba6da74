"""The ``onset`` method: the plain correlation of envelopes that say when each channel suddenly grows louder.

Over hundreds of metres, or round buildings, two sensors hear different waveforms, but the sound still starts sharply
at both. The envelope is the root mean square, over bands, of the onsets of `tdoanet.spectrogram`.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators import gcc
from tdoanet.estimators.correlation import Correlation
from tdoanet.estimators.response import Job
from tdoanet.inputs import Band
from tdoanet.spectrogram import ONSET_FRAME, Spectrogram

FEWEST_FRAMES = 16  # a short recording gets shorter frames, so that it has a past to compare with
DELAY_FRAMES, FEWEST_SAMPLES = 32, 32  # A small array gets frames so many to its longest delay, and of so many samples.
BANDS = 20  # Fewer than the detector's, since each must show a faint onset by itself.


def onset_envelopes(
    signals: Tensor, sample_rate: float, band: Band, max_delay: float = math.inf
) -> tuple[Tensor, float]:
    """Envelopes ``(batch, sensors, frames)`` of ``(batch, sensors, samples)``, and their frame rate in hertz.

    They are 0 where the recorder was not running, and above 0 elsewhere.
    """
    tempo = max(min(1, max_delay / DELAY_FRAMES / ONSET_FRAME), FEWEST_SAMPLES / sample_rate / ONSET_FRAME)
    seconds = min(ONSET_FRAME * tempo, signals.shape[-1] / sample_rate / FEWEST_FRAMES)
    spectrogram = Spectrogram.lasting(seconds, sample_rate, band, signals.is_complex(), overlap=4, bands=BANDS)
    spectrogram = replace(spectrogram, tempo=tempo)
    envelopes = []
    for channels in dsp.cached_parts(signals.flatten(0, 1), 2 * signals.shape[-1]):
        _, rise, onset = spectrogram.cells(channels, swells=False)
        envelopes.append((onset.square().mean(-1) + 1e-12).sqrt() * rise.any(-1))
    return torch.cat(envelopes).unflatten(0, signals.shape[:2]), spectrogram.rate


def correlate_onsets(job: Job) -> Correlation:
    band = job.band and (job.band[0] * job.sample_rate, job.band[1] * job.sample_rate)
    envelopes, frame_rate = onset_envelopes(job.signals, job.sample_rate, band, job.max_lag / job.sample_rate)
    # Each loses its mean over the frames that were recorded, so that the recorders' hours do not correlate.
    recorded, step = envelopes > 0, job.sample_rate / frame_rate
    centred = (envelopes - envelopes.sum(-1, keepdim=True) / recorded.sum(-1, keepdim=True).clamp(min=1)) * recorded
    frames = Job(centred, frame_rate, job.pairs, job.limits / step, math.ceil(job.max_lag / step), None)
    return replace(gcc.correlate(frames, gcc.WEIGHTINGS["xcorr"]), step=step, invertible=False)
