"""The ``onset`` method: the plain correlation of the channels' onset envelopes."""

import math
from dataclasses import replace

from torch import Tensor

from tdoanet.estimators import gcc
from tdoanet.estimators.correlation import Correlation
from tdoanet.estimators.onset import onset_envelopes
from tdoanet.estimators.response import Job


def correlate_onsets(job: Job) -> Correlation:
    band = job.band and (job.band[0] * job.sample_rate, job.band[1] * job.sample_rate)
    envelopes, frame_rate = onset_envelopes(job.signals, job.sample_rate, band)
    step = job.sample_rate / frame_rate
    frames = Job(
        _centred(envelopes),
        frame_rate,
        job.pairs,
        job.limits / step,
        math.ceil(job.max_lag / step),
        None,
    )
    return replace(gcc.correlate(frames, gcc.WEIGHTINGS["xcorr"]), step=step, invertible=False)


def _centred(envelopes: Tensor) -> Tensor:
    """Less their mean over the frames that were recorded, so that the recorders' hours do not correlate."""
    recorded = envelopes > 0
    return (envelopes - envelopes.sum(-1, keepdim=True) / recorded.sum(-1, keepdim=True).clamp(min=1)) * recorded
