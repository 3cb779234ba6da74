"""The ``onset`` method: the plain correlation of the channels' onset envelopes."""

import math
from dataclasses import replace

from tdoanet.estimators import gcc
from tdoanet.estimators.correlation import Correlation
from tdoanet.estimators.onset import onset_envelopes
from tdoanet.estimators.response import Job


def correlate_onsets(job: Job) -> Correlation:
    band = job.band and (job.band[0] * job.sample_rate, job.band[1] * job.sample_rate)
    envelopes, frame_rate = onset_envelopes(job.signals, job.sample_rate, band)
    step = job.sample_rate / frame_rate
    frames = Job(
        envelopes - envelopes.mean(-1, keepdim=True),
        frame_rate,
        job.pairs,
        job.limits / step,
        math.ceil(job.max_lag / step),
        None,
    )
    return replace(gcc.correlate(frames, gcc.WEIGHTINGS["xcorr"]), step=step, invertible=False)
