"""Training data from a user's own array: recordings with known sources, measured responses, or unlabelled sound."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from tdoanet import dsp
from tdoanet.inputs import positive
from tdoanet.io import AudioFile, Sensors, audio_files, read_recordings, read_sensors
from tdoanet.io.responses import read_sofa
from tdoanet.io.truth import Places, only_warnings, read_places, read_takes, unit_vectors
from tdoanet.localize import locate
from tdoanet.model import Deployment
from tdoanet.networks.base import LONGEST, RATE, resample
from tdoanet.networks.positions import SPEED, as_heard, open_room
from tdoanet.simulation.arrays import ArrayScenes
from tdoanet.simulation.draws import Draws, stream_key
from tdoanet.simulation.pairs import sensor_noise
from tdoanet.simulation.sources import CLIP, NEPERS, unit_power
from tdoanet.solvers import Status
from tdoanet.training.arrays import CLIPS, WINDOW, WholeArrayData
from tdoanet.training.recordings import SPLITS, dealt
from tdoanet.training.scenes import SoundBank

log = logging.getLogger(__name__)

MOST_SAMPLES = 2**29  # over all channels, which are held in 2 GB
FAR = (2.0, 10.0)  # A source of which only the direction is known is put so many metres or array widths away, if more.
TRIES = 4  # windows of a take, of which a loud one is likelier to be used
SITE_WINDOWS = 4000  # that are located at most, spread evenly over the recordings
QUIET = 0.25  # of a site's windows: the quietest of those with no sure fix, which stand for its background
SITE_SNR = (-10.0, 10.0)  # dB of a sure window over the background that is added to it


class Labelled(NamedTuple):
    """A recording, or an impulse response, with its sensors and sources in metres."""

    signals: Tensor  # (sensors, samples)
    sample_rate: float
    sensors: Tensor  # (sensors, 3)
    sources: Tensor  # (sources, 3)
    group: object  # what is held out together


class LabelledData(WholeArrayData):
    """Streams random windows of ``takes``. Whole groups are held out or, if those are under three, whole takes.

    Args:
        batch_size: Windows a step.
        samples: Windows an epoch.
        validation_samples: Windows that judge each epoch.
        test_samples: Windows that judge the best epoch at the end.
        seed: Chooses the windows.
    """

    moves_channels = True

    def __init__(
        self,
        takes: Sequence[Labelled],
        origin: object,
        speed: float,
        window: float,
        batch_size: int = 4,
        samples: int = 400,
        validation_samples: int = 200,
        test_samples: int = 400,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, samples, validation_samples, test_samples, seed, fresh=True)
        self.window, self.speed = positive(window, "window", "seconds"), speed
        if len(counts := {len(take.sensors) for take in takes}) > 1:
            raise ValueError(
                f"The recordings of {origin} hold from {min(counts)} to {max(counts)} sensors. Give each the same ones."
            )
        keys = [take.group for take in takes]
        splits = dealt(keys if len(set(keys)) > 2 else range(len(takes)), origin)
        self.takes = {
            split: [take for take, own in zip(takes, splits, strict=True) if own == split] for split in self.sizes
        }
        self._heard: dict[int, Tensor] = {}

    def fit_to(self, valid_input: dict[str, Any]) -> None:
        super().fit_to(valid_input)
        self._heard.clear()

    def groups(self, split: str) -> list[list[object]]:
        takes = self.takes[split]
        numbers = [index % len(takes) for index in range(self.sizes[split])]
        return [[str(takes[number].group) for number in numbers], list(numbers)]

    def scenes(self, split: str, indices: Tensor) -> ArrayScenes:
        takes = [self.takes[split][index % len(self.takes[split])] for index in indices.tolist()]
        draws = Draws(stream_key(self.seed, split, int(indices[0])))
        signals = torch.stack([self.window_of(take, split, draws) for take in takes])
        sensors = torch.stack([take.sensors for take in takes])
        sources = torch.nn.utils.rnn.pad_sequence([take.sources for take in takes], True, torch.nan)
        return ArrayScenes(*(part.to(indices.device) for part in (signals, sensors, sources, open_room(sensors))))

    def heard(self, take: Labelled) -> Tensor:
        """Its signals at the network's rate."""
        if id(take) not in self._heard:
            self._heard[id(take)] = as_heard(take.signals, take.sample_rate, self.speed, self.rate)
        return self._heard[id(take)]

    def window_of(self, take: Labelled, split: str, draws: Draws) -> Tensor:
        """``(sensors, samples)``."""
        return _loud_window(self.heard(take), self.samples, draws)


class TruthDataModule(LabelledData):
    """Streams random windows of recordings whose sources are known.

    Args:
        truth: A table of ``file,start,end,x,y,z``, or ``azimuth,elevation``. Only the file and the place are needed.
        sensors: The sensor table.
        speed: Metres a second; by default the sensor table's, or else 343.
        window: Seconds, unless the network fixes its samples.
    """

    def __init__(
        self,
        truth: str,
        sensors: str,
        speed: float | None = None,
        window: float = WINDOW,
        **stream: Any,
    ) -> None:
        survey = read_sensors(sensors)
        speed = _speed(speed, survey)
        super().__init__(_labelled(read_places(truth, survey), survey, speed), truth, speed, window, **stream)


class ResponseDataModule(LabelledData):
    """Streams sounds played through measured room responses, with noise.

    Args:
        responses: A SOFA file, a folder of them, or a table of audio files and their sources' places, as for
            recordings. A folder with a ``truth.csv`` stands for that table.
        sounds: A folder of clean recordings of the sounds to locate. Without it they are synthesized.
        sensors: The sensor table for a table of responses; by default the ``sensors.csv`` beside it.
        speed: Metres a second; by default the sensor table's, or else 343.
        window: Seconds, unless the network fixes its samples.
    """

    def __init__(
        self,
        responses: str,
        sounds: str | None = None,
        sensors: str | None = None,
        speed: float | None = None,
        window: float = WINDOW,
        **stream: Any,
    ) -> None:
        if not (path := Path(responses)).exists():
            raise ValueError(
                f"There are no responses at {path}. Give --data.responses a SOFA file, a table or a folder."
            )
        files = sorted(file for file in (path.iterdir() if path.is_dir() else [path]) if file.suffix.lower() == ".sofa")
        if files:
            speed = _speed(speed, None)
            takes = [
                Labelled(
                    torch.tensor(filters),
                    float(rate),
                    torch.tensor(places),
                    torch.tensor(source)[None],
                    (file, *source),
                )
                for file in files
                for filters, rate, places, source in read_sofa(file)
            ]
        else:
            path = path / "truth.csv" if path.is_dir() else path
            if sensors is None and path.is_file() and not path.with_name("sensors.csv").is_file():
                raise ValueError(f"There is no sensors.csv beside {path}. Name the sensor table with --data.sensors.")
            survey = read_sensors(sensors or path.with_name("sensors.csv"))
            takes = _labelled(read_places(path, survey), survey, speed := _speed(speed, survey))
        super().__init__(takes, path, speed, window, **stream)
        self.bank = SoundBank(sounds, max(4, min(self.sizes["train"], CLIPS)), self.seed)

    def window_of(self, take: Labelled, split: str, draws: Draws) -> Tensor:
        clips, filters = self.bank.clips(split, 0, draws.device), self.heard(take)
        clip = resample(clips[draws.integers(len(clips))], round(CLIP * self.rate / RATE))
        size = dsp.fast_length(len(clip) + filters.shape[-1])
        # It starts with the direct sound, however late that is in the file, and ends before the clip's echoes do.
        first = int(filters.abs().argmax(-1).min())
        played = dsp.real_inverse_fft(torch.fft.rfft(clip, size) * torch.fft.rfft(filters, size), size)
        signals = _loud_window(played[:, first : first + len(clip)], self.samples, draws)
        return unit_power(signals.flatten()).view_as(signals) + sensor_noise(draws, 1, *signals.shape)[0]


class SiteDataModule(LabelledData):
    """Streams the windows of a site's recordings that `locate` is sure of, buried in the site's own background.

    A network learns nothing from what it already gets right. So each window keeps its sure fix as its label, and is
    made as hard as the site's doubtful ones are.

    Args:
        recordings: A folder or a file, as for ``tdoanet locate``; or a folder of separate multichannel takes.
        sensors: The sensor table.
        speed: Metres a second; by default the sensor table's, or else 343.
        window: Seconds, unless the network fixes its samples. The time to cross the array is added.
    """

    def __init__(
        self,
        recordings: str,
        sensors: str,
        speed: float | None = None,
        window: float = WINDOW,
        **stream: Any,
    ) -> None:
        survey = read_sensors(sensors)
        speed = _speed(speed, survey)
        window = positive(window, "window", "seconds") + float(np.linalg.norm(np.ptp(survey.positions, axis=0))) / speed
        if window * speed / SPEED > LONGEST / RATE * 2:
            raise ValueError(
                f"Sound takes too long to cross the array of {sensors}: a window would be {window:g} s. "
                "Keep the sensors of one part of it."
            )
        sure, others = _located_windows(Path(recordings), survey, speed, window)
        log.info(f"{len(sure)} of {len(sure) + len(others)} windows have a sure fix, which becomes their label.")
        if len(sure) < 3:
            raise ValueError(
                f"Only {len(sure)} windows of {recordings} have a sure fix, and 3 are needed. "
                "Give more recordings, or see why with `tdoanet check`."
            )
        super().__init__(sure, recordings, speed, window, **stream)
        others.sort(key=lambda take: float(take.signals.std()))
        self.backgrounds = others[: max(1, round(QUIET * (len(sure) + len(others))))]

    def window_of(self, take: Labelled, split: str, draws: Draws) -> Tensor:
        signals = super().window_of(take, split, draws)
        background = draws.normal(*signals.shape)
        if self.backgrounds:  # held-out windows get backgrounds of their own, if there are any to spare
            own = self.backgrounds[split != "train" :: 2] or self.backgrounds
            background = _loud_window(self.heard(own[int(draws.integers(len(own)))]), self.samples, draws)
        level = (-NEPERS * draws.uniform(*SITE_SNR)).exp() * signals.std()
        return signals + level * unit_power(background.flatten()).view_as(signals)


def _located_windows(path: Path, survey: Sensors, speed: float, window: float) -> tuple[list[Labelled], list[Labelled]]:
    """Those with a sure fix, and the others."""
    files = audio_files(path) if path.is_dir() and "file" not in survey.table else []
    with only_warnings():
        whole = [file for file in files if AudioFile(file).channels >= len(survey.names)]
        opened = [read_recordings(one, survey) for one in whole or [path]]
    starts = [
        (recordings, start)
        for recordings in opened
        for first, last in recordings.spans
        for start in np.arange(first, last - window / 2, window).tolist()
    ]
    most = (
        min(SITE_WINDOWS, MOST_SAMPLES // round(len(survey.names) * window * starts[0][0].sample_rate)) if starts else 1
    )
    starts, sure, others = starts[:: -(-len(starts) // most) or 1], list[Labelled](), list[Labelled]()
    for index, (recordings, start) in enumerate(tqdm(starts, "locating", leave=False, disable=None)):
        signals, rate = torch.from_numpy(recordings.read(start, start + window)), recordings.sample_rate
        deployment = Deployment.of(recordings.positions, speed=speed, on_ground=survey.frame.is_map)
        fix, places = locate(signals, rate, deployment), deployment.in_three_dimensions().sensors
        is_pointed = fix.status == Status.DIRECTION_ONLY and fix.alternative_azimuth.isnan() and fix.spare > 0
        far = deployment.centre + fix.direction * _far(places, index)
        source = functional.pad(far if is_pointed else fix.position, (0, 3 - deployment.dims))
        # Moved along its ray by its residual, each sensor has the delay that was measured, whatever the survey's error.
        places = places + functional.normalize(places - source, dim=-1) * (fix.residuals.nan_to_num() * speed)[:, None]
        is_sure = (fix.ok or is_pointed) and fix.inliers.all()
        # Neighbouring windows hold the same sound, so the recordings are held out in long stretches.
        stretch = index * 2 * len(SPLITS) // len(starts)
        (sure if is_sure else others).append(Labelled(signals, rate, places, source[None], stretch))
    return sure, others


def _labelled(truth: Places, survey: Sensors, speed: float) -> list[Labelled]:
    takes, labelled = read_takes(truth, survey, speed), []
    if sum((take.end - take.start) * take.recordings.sample_rate for take in takes) * len(survey.names) > MOST_SAMPLES:
        raise ValueError(f"{truth.table.path} labels over {MOST_SAMPLES:,} samples. Use fewer rows, or start and end.")
    for take in tqdm(takes, "reading recordings", leave=False, disable=None):
        row, signals = int(take.rows[0]), torch.from_numpy(take.read())
        if signals.is_complex() or not (signals.isfinite().all() and signals.any()):
            raise ValueError(f"{truth.table.place(row)}: its recording is silent, not finite or IQ. Remove the row.")
        places = Deployment.of(take.recordings.positions, speed=speed).in_three_dimensions().sensors
        points = torch.from_numpy(truth.points[take.rows])
        if survey.positions.shape[1] == 3 and (points[:, 0].isfinite() & points[:, 2].isnan()).any():
            raise truth.table.lacks("no heights, which the sensors have. Add a column z", "height")
        far = places.mean(0) + torch.from_numpy(unit_vectors(truth.angles[take.rows])) * _far(places, row)
        sources = points.nan_to_num().where(points[:, :1].isfinite(), far)
        group = truth.files[row] if truth.files else row
        labelled.append(Labelled(signals, take.recordings.sample_rate, places, sources, group))
    return labelled


def _far(sensors: Tensor, index: int) -> float:
    """A range at which the wave is nearly flat. It differs from take to take, so that no network learns it."""
    return max(FAR[0], FAR[1] * float(torch.pdist(sensors).max())) * (0.5 + float(dsp.evenly(index + 1)[-1]))


def _loud_window(signals: Tensor, samples: int, draws: Draws) -> Tensor:
    windows = functional.pad(signals, (0, max(0, samples - signals.shape[-1]))).unfold(-1, samples, 1)
    tried = windows[:, draws.integers(windows.shape[1], TRIES)]
    return tried[:, int(draws.pick(tried.var(-1).mean(0) + 1e-30))]


def _speed(stated: float | None, survey: Sensors | None) -> float:
    return positive(stated, "speed", "metres a second") if stated is not None else (survey and survey.speed) or SPEED
