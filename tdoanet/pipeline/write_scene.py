"""``tdoanet simulate``: a small scene with known answers, as the files that a field team would bring."""

import io
import logging
import shlex
from pathlib import Path

import polars as pl
import soundfile

from tdoanet.atomic import replacing
from tdoanet.io.tables import FilePath
from tdoanet.simulation.scene import simulate_scene

log = logging.getLogger(__name__)

SURVEY_PLACES = 1  # a good field survey gives decimetres, and that is what limits real positions


def simulate(folder: FilePath, *, seed: int = 0) -> pl.DataFrame:
    """Write the scene to ``folder``, and return its table of true positions."""
    scene, folder = simulate_scene(seed), Path(folder)
    names = [f"R{number}" for number in range(1, len(scene.sensors) + 1)]
    surveyed = scene.sensors.numpy().round(SURVEY_PLACES)
    sensors = pl.DataFrame({"sensor": names, **dict(zip("xyz", surveyed.T, strict=True))})
    truth = pl.DataFrame(
        {
            "event": range(1, len(scene.times) + 1),
            "time": scene.times.tolist(),
            **dict(zip("xyz", scene.positions.T.tolist(), strict=True)),
            "label": scene.labels,
        }
    )
    files = {
        folder / "sensors.csv": sensors.with_columns(temperature=scene.temperature).write_csv().encode(),
        folder / "truth.csv": truth.write_csv().encode(),
    }
    for name, signal in zip(names, scene.signals.numpy(), strict=True):
        soundfile.write(content := io.BytesIO(), signal, scene.sample_rate, "PCM_16", format="WAV")
        files[folder / f"{name}_20240501_053000.wav"] = content.getvalue()

    for path, wanted in files.items():
        if path.exists() and path.read_bytes() != wanted:
            raise ValueError(f"{path} exists and is not this scene's, so nothing was written. Name another folder.")
    for path, wanted in files.items():
        with replacing(path) as partial:
            partial.write_bytes(wanted)
    command = ["tdoanet", "locate", str(folder), "--sensors", str(folder / "sensors.csv"), "--detect"]
    log.info(
        f"Wrote {len(names)} recordings of {len(truth)} sounds, sensors.csv and truth.csv to {folder}. Locate them:\n"
        f"  {shlex.join(command)} --plot map.png"
    )
    return truth
