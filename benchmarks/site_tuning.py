"""Three cases that need the three ways to fine-tune on an array: ``python -m benchmarks.site_tuning [CASE ...]``.

Each is one pyroomacoustics room with six microphones, and the readers of ``TDOANET_DATA``. After its training run,
``evaluate positions`` compares the starting and the final weights on other readers at other places.

positions: a machine in the room is louder than the talkers.
responses: screens let through a third of the direct sound, so that echoes are stronger.
site: each microphone hears a chatter of its own, which comes and goes. No recording has a label.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import soundfile

from tdoanet.evaluation.position_sets import heard, with_noise
from tdoanet.evaluation.room_sets import RATE, SPEED, read_sounds, shoebox_responses

BOX, REVERBERATION, SNR = np.array([6.0, 5.0, 3.0]), 0.4, 20.0
PLACES, TEST_PLACES, SECONDS = 48, 100, 3
MACHINE, SCREENED, CHATTER = 1.5, 1 / 3, 1.0  # amplitudes against the talker's, or against the free direct sound's
FLAGS = {
    "positions": "--data.truth train/truth.csv --data.sensors sensors.csv",
    "responses": "--data.responses train/truth.csv --data.sensors sensors.csv --data.sounds sounds",
    "site": "--data.recordings train --data.sensors sensors.csv",
}


def main() -> None:
    data = Path(os.environ["TDOANET_DATA"])
    for case in sys.argv[1:] or FLAGS:
        with tempfile.TemporaryDirectory() as folder:
            write_case(case, Path(folder), data)
            print(f"\n{case}", flush=True)
            *lines, tuned = _run(folder, f"train --config finetune_{case} {FLAGS[case]}")
            flags = f"--truth test/truth.csv --sensors sensors.csv --method neural --method {tuned}"
            print(*lines, *_run(folder, f"evaluate positions {flags}"), sep="\n", flush=True)


def write_case(case: str, folder: Path, data: Path) -> None:
    random, speech = np.random.default_rng(0), [clip for _, clip in read_sounds(data, "speech")]
    sensors, machine = random.uniform(0.3, BOX - 0.3, (6, 3)), random.uniform(0.5, BOX - 0.5, (1, 3))
    pl.DataFrame(sensors, ["x", "y", "z"], orient="row").write_csv(folder / "sensors.csv")
    (from_machine,) = shoebox_responses(BOX, sensors, machine, REVERBERATION)
    (folder / "sounds").mkdir()
    for index, clip in enumerate(speech[::2]):
        soundfile.write(folder / "sounds" / f"{index}.wav", clip, RATE)
    for split, count, readers in (("train", PLACES, speech[::2]), ("test", TEST_PLACES, speech[1::2])):
        (folder / split).mkdir()
        points, samples = random.uniform(0.5, BOX - 0.5, (count, 3)), SECONDS * RATE if split == "train" else RATE // 2
        for index, response in enumerate(shoebox_responses(BOX, sensors, points, REVERBERATION)):
            if case == "responses":
                response = _screened(response, np.linalg.norm(sensors - points[index], axis=1))
            signals = heard(random, readers[index % len(readers)], response, samples)
            if case == "positions":
                signals += MACHINE * heard(random, random.normal(size=2 * samples), from_machine, samples)
            if case == "site" and (split == "test" or index % 2):
                signals = _in_chatter(random, signals * (split == "test" or index % 4 == 1), readers)
            signals = response if (case, split) == ("responses", "train") else with_noise(random, signals, SNR)
            soundfile.write(folder / split / f"{index}.wav", signals.T / 100, RATE, "FLOAT")
        truth = pl.DataFrame(points, ["x", "y", "z"], orient="row").with_row_index("file")
        if (case, split) != ("site", "train"):
            truth.with_columns(file=pl.format("{}.wav", "file")).write_csv(folder / split / "truth.csv")


def _screened(response: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    direct = ranges[:, None] / SPEED * RATE + 40  # pyroomacoustics centres each arrival in a filter of 81 taps
    return response * np.where(np.arange(response.shape[1]) < direct + 4, SCREENED, 1)


def _in_chatter(random: np.random.Generator, signals: np.ndarray, readers: list[np.ndarray]) -> np.ndarray:
    own = [readers[one] for one in random.choice(len(readers), len(signals), replace=False)]
    return signals + CHATTER * np.vstack([heard(random, clip, np.ones((1, 1)), signals.shape[1]) for clip in own])


def _run(folder: str, command: str) -> list[str]:
    arguments = [sys.executable, "-m", "tdoanet", *command.split()]
    return subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


if __name__ == "__main__":
    main()
