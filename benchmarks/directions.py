"""A talker's direction at a ring of eight microphones, by ``locate`` and ``track``, beside NormMUSIC."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyroomacoustics
import torch
from scipy import fft, signal

import tdoanet
from benchmarks.scenes import RATE, RING, SPEED, in_rooms
from benchmarks.timing import Row, best_times

PEER = "pyroomacoustics' NormMUSIC"
FRAME, BAND, MISS = 512, [300, 4000], 10.0  # samples, Hz, degrees
TALKS, SECONDS = 4, 30


def run(device: torch.device) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for samples, count in ((3000, 128), (16_000, 64), (5000, 1)):
        signals, offsets = in_rooms(random, RING, count, samples)
        ours = partial(tdoanet.locate, torch.from_numpy(signals).to(device), RATE, RING, speed=SPEED)
        seconds = np.array(best_times(ours, partial(music, signals))) / count
        note = _scores(_azimuths(ours().direction.cpu().numpy()), music(signals), _azimuths(offsets))
        yield Row(f"locate, {count} window(s) of {samples / RATE:g} s, each", seconds[0], PEER, seconds[1], 2, note)

    talks, offsets = in_rooms(random, RING, TALKS, SECONDS * RATE)
    windows = talks.reshape(TALKS, len(RING), -1, RATE // 10).swapaxes(1, 2)

    def follow() -> list[tdoanet.Tracks]:
        return [tdoanet.track(RING, signals=talk, sample_rate=RATE, speed=SPEED) for talk in talks]

    seconds = np.array(best_times(follow, lambda: [music(some) for some in windows], seconds=0)) / TALKS / SECONDS
    turns = [
        (_azimuths(rows.direction[rows.spare > 0].numpy()) - true, music(some) - true)
        for rows, some, true in zip(follow(), windows, _azimuths(offsets), strict=True)
    ]
    followed, found = (np.concatenate(each) for each in zip(*turns, strict=True))
    note = f"{_scores(followed, found, 0.0)}; the peer answers in pauses too"
    yield Row("track, a second, ten rows", seconds[0], PEER, seconds[1], 2, note)


def music(windows: np.ndarray) -> np.ndarray:
    """Degrees of azimuth, on a level grid of 360. The finder is built once, and the frames are transformed together."""
    finder, taper = pyroomacoustics.doa.NormMUSIC(RING[:, :2].T, RATE, FRAME, c=SPEED), signal.windows.hann(FRAME)
    azimuths = []
    for window in windows:
        frames = np.lib.stride_tricks.sliding_window_view(window, FRAME, -1)[:, :: FRAME // 2]
        finder.locate_sources(fft.rfft(frames * taper.astype(np.float32)).swapaxes(1, 2), freq_range=BAND)
        azimuths.append(finder.azimuth_recon[0])
    return np.degrees(azimuths)


def _azimuths(vectors: np.ndarray) -> np.ndarray:
    return np.degrees(np.arctan2(vectors[:, 1], vectors[:, 0]))


def _scores(ours: np.ndarray, theirs: np.ndarray, true: np.ndarray | float) -> str:
    errors = (np.nan_to_num(abs((one - true + 180) % 360 - 180), nan=180) for one in (ours, theirs))
    return " against ".join(f"median {np.median(one):.1f}°, {np.mean(one > MISS):.1%} over {MISS:g}°" for one in errors)
