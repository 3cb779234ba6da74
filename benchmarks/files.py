"""Opening a season's files, and reading recordings that must be shifted, corrected or retuned on the way."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
from scipy.signal import resample

from benchmarks.timing import Row, best_times
from tdoanet.io import Recordings, read_events, read_recordings

RECORDERS, FILES_EACH = 20, 500
AUDIO_RATE, AUDIO_SECONDS, DRIFT = 32_000, 60, 30e-6
RADIO_RATE, RECEIVERS = 2_400_000, 4


def season(folder: Path, files_each: int) -> None:
    """A folder for each recorder with a short file an hour, and one table with an event in each file."""
    rows = ["start,end,file"]
    for recorder in range(RECORDERS):
        (folder / f"R{recorder}").mkdir(parents=True)
        for hour in range(files_each):
            name = f"R{recorder}/202405{1 + hour // 24:02}_{hour % 24:02}0000.WAV"
            soundfile.write(folder / name, np.zeros(100), 100)
            rows.append(f"0.2,0.4,{name}")
    (folder / "events.csv").write_text("\n".join(rows))
    (folder / "sensors.csv").write_text("name,x,y\n" + "".join(f"R{one},{one},0\n" for one in range(RECORDERS)))


def open_season(folder: Path) -> None:
    read_events(folder / "events.csv", read_recordings(folder, folder / "sensors.csv"))


def read_through(recordings: Recordings, seconds: float, window: float) -> None:
    for start in np.arange(0, seconds, window):
        recordings.read(start, start + window)


def run(device: torch.device) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        small, large, audio, radio = (Path(name) / part for part in ("small", "large", "audio", "radio"))
        season(small, FILES_EACH // 10)
        season(large, FILES_EACH)
        ours, theirs = best_times(partial(open_season, large), partial(open_season, small))
        yield Row(f"{RECORDERS * FILES_EACH:,} files, an event in each", ours, "a tenth, scaled", 10 * theirs, 0.8)

        audio.mkdir()
        table = ["sensor,x,y,time,clock_offset"]
        for sensor in "AB":
            soundfile.write(audio / f"{sensor}.wav", rng.normal(0, 0.1, AUDIO_RATE * AUDIO_SECONDS), AUDIO_RATE)
            table += [f"{sensor},0,0,{time},{0.01 + DRIFT * time}" for time in (0, AUDIO_SECONDS)]
        (audio / "sensors.csv").write_text("\n".join(table))

        def by_scipy() -> None:
            for sensor in "AB":
                signal = soundfile.read(audio / f"{sensor}.wav", dtype="float32")[0]
                resample(signal, round(len(signal) / (1 + DRIFT)))

        drifting = read_recordings(audio, audio / "sensors.csv")
        ours, theirs = best_times(partial(read_through, drifting, AUDIO_SECONDS, 10), by_scipy)
        yield Row("a minute at 32 kHz, corrected for drift", ours / 2, "scipy.signal.resample", theirs / 2, 2)

        radio.mkdir()
        table = ["sensor,x,y,start"]
        for receiver in range(RECEIVERS):
            path = radio / f"R{receiver}_{100_000 + 10 * receiver}kHz.cu8"
            rng.integers(0, 256, 2 * RADIO_RATE, np.uint8).tofile(path)
            table.append(f"R{receiver},0,0,{receiver * 1.23e-7}")
        (radio / "sensors.csv").write_text("\n".join(table))
        retuned = read_recordings(radio, radio / "sensors.csv", rate=RADIO_RATE)
        [ours] = best_times(partial(read_through, retuned, 1, 0.1))
        yield Row("a second of 4 receivers at 2.4 MHz, shifted and retuned", ours, "real time", 1.0, 4)
