"""``tdoanet simulate``: a small scene with known answers, as the files that a field team would bring."""

import io
import logging
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import soundfile

from tdoanet.atomic import replacing
from tdoanet.io.tables import FilePath
from tdoanet.simulation.moving import simulate_moving
from tdoanet.simulation.scene import Scene, simulate_scene

log = logging.getLogger(__name__)

SURVEY_PLACES = 1  # a good field survey gives decimetres, and that is what limits real positions
ROUGH_SURVEY = (1.5, 1.5, 0.2)  # m along each axis: a handheld GPS, and heights by tape
CALIBRATION_ROUNDS = 6  # of the scene's six sounds: a minute


def simulate(
    folder: FilePath, *, seed: int = 0, free_clocks: bool = False, rough_survey: bool = False, moving: bool = False
) -> pl.DataFrame:
    """Write the scene to ``folder``, and return its table of true positions.

    With ``free_clocks`` or a ``rough_survey`` it is long enough to calibrate, and true_sensors.csv holds the answer.
    With ``moving`` the sources move, and the table holds their paths.
    """
    folder, uncalibrated = Path(folder), free_clocks or rough_survey
    if moving and uncalibrated:
        raise ValueError("The moving scene is too short to calibrate. Leave out --free-clocks and --rough-survey.")
    rounds = CALIBRATION_ROUNDS if uncalibrated else 1
    scene = simulate_moving(seed) if moving else simulate_scene(seed, rounds=rounds, free_clocks=free_clocks)
    names = [f"R{number}" for number in range(1, len(scene.sensors) + 1)]
    errors = np.random.default_rng(seed % 2**64).normal(0, ROUGH_SURVEY, scene.sensors.shape) * rough_survey
    surveyed = (scene.sensors.numpy() + errors).round(SURVEY_PLACES)
    sensors = pl.DataFrame({"sensor": names, **dict(zip("xyz", surveyed.T, strict=True))})
    truth = pl.DataFrame(
        {
            "event": range(1, len(scene.times) + 1),
            "time": scene.times.tolist(),
            **dict(zip("xyz", scene.positions.T.tolist(), strict=True)),
            "label": scene.labels,
        }
    )
    truth = truth.drop("event") if moving else truth
    files = {
        folder / "sensors.csv": sensors.with_columns(temperature=scene.temperature).write_csv().encode(),
        folder / "truth.csv": truth.write_csv().encode(),
    }
    if uncalibrated:
        files[folder / "true_sensors.csv"] = _true_sensors(scene, names).write_csv().encode()
    for name, signal in zip(names, scene.signals.numpy(), strict=True):
        soundfile.write(content := io.BytesIO(), signal, scene.sample_rate, "PCM_16", format="WAV")
        files[folder / f"{name}_20240501_053000.wav"] = content.getvalue()

    for path, wanted in files.items():
        if path.exists() and path.read_bytes() != wanted:
            raise ValueError(f"{path} exists and is not this scene's, so nothing was written. Name another folder.")
    for path, wanted in files.items():
        with replacing(path) as partial:
            partial.write_bytes(wanted)
    table, commands = str(folder / "sensors.csv"), []
    if uncalibrated:
        commands.append(["calibrate", str(folder), "--sensors", table, "-o", table := str(folder / "calibrated.csv")])
    command, *flags = ("track", "--plot", "tracks.png") if moving else ("locate", "--detect", "--plot", "map.png")
    commands.append([command, str(folder), "--sensors", table, *flags])
    sources = f"{truth['label'].n_unique()} moving sources" if moving else f"{len(truth)} sounds"
    log.info(
        f"Wrote {len(names)} recordings of {sources}, sensors.csv and truth.csv to {folder}. {command.title()} them:"
        + "".join(f"\n  tdoanet {shlex.join(command)}" for command in commands)
    )
    return truth


def _true_sensors(scene: Scene, names: list[str]) -> pl.DataFrame:
    """What a perfect calibration would write."""
    rows = pl.DataFrame({"sensor": names, **dict(zip("xyz", scene.sensors.numpy().T, strict=True))})
    rows = rows.with_columns(speed=scene.speed)
    if scene.clocks is None:
        return rows
    offset, drift = scene.clocks.numpy().T
    ends = 0.0, scene.signals.shape[1] / scene.sample_rate
    knots = (rows.with_columns(time=time, clock_offset=offset + drift * time) for time in ends)
    return pl.concat(knots).sort("sensor", maintain_order=True)
