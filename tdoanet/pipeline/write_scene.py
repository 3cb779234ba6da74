"""``tdoanet simulate``: a small scene with known answers, as the files that a field team would bring."""

import io
import logging
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
import soundfile

from tdoanet.atomic import replacing
from tdoanet.inputs import choose
from tdoanet.io.nodes import OFFSETS
from tdoanet.io.tables import FilePath
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.examples import EXAMPLES
from tdoanet.simulation.moving import simulate_moving
from tdoanet.simulation.scene import NODES, TETRAHEDRON, Scene, simulate_scene
from tdoanet.simulation.survey import write_survey

log = logging.getLogger(__name__)

SURVEY_PLACES = 1  # a good field survey gives decimetres, and that is what limits real positions
ROUGH_SURVEY = (1.5, 1.5, 0.2)  # m along each axis: a handheld GPS, and heights by tape
COMPASS = 2.0  # degrees of error in a heading
CALIBRATION_ROUNDS = 6  # of the scene's six sounds: a minute
SEASON: dict[str, Any] = {"seconds": 90, "grid": (3, 3), "sample_rate": 16_000, "calls": 4, "posts": 8}
GRID, ORIGIN = 32633, (412_000, 5_870_000)  # the EPSG code of the season's map, and its corner in metres


def simulate(
    folder: FilePath,
    *,
    seed: int = 0,
    free_clocks: bool = False,
    rough_survey: bool = False,
    moving: bool = False,
    nodes: bool = False,
    season: bool = False,
    example: str | None = None,
) -> pl.DataFrame:
    """Write the scene to ``folder``, and return its table of true positions.

    With ``free_clocks`` or a ``rough_survey`` it is long enough to calibrate, and true_sensors.csv holds the answer.
    With ``moving`` the sources move, and the table holds their paths. With ``nodes`` there are three small
    arrays, each with a file, a clock and a compass heading of its own. A ``season`` is a bird survey in brief:
    singers that keep to their posts in a wood, with a detector's tables. An ``example`` is the job of one of the
    manual's guides: "howls", "bats", "room", "tags", "towed" or "radio".
    """
    if season or example:
        if free_clocks or rough_survey or moving or nodes or (season and example):
            raise ValueError("--season and --example are scenes of their own. Leave out the options for other scenes.")
        return _example(Path(folder), example, seed) if example else _season(Path(folder), seed)
    folder, free_clocks = Path(folder), free_clocks or nodes
    uncalibrated = free_clocks or rough_survey
    if moving and uncalibrated:
        raise ValueError(
            "The moving scene is too short to calibrate. Leave out --free-clocks, --rough-survey and --nodes."
        )
    rounds, random = CALIBRATION_ROUNDS if uncalibrated else 1, np.random.default_rng(seed % 2**64)
    scene = (
        simulate_moving(seed) if moving else simulate_scene(seed, rounds=rounds, free_clocks=free_clocks, nodes=nodes)
    )
    places = np.array(NODES) if nodes else scene.sensors.numpy()
    surveyed = (places + random.normal(0, ROUGH_SURVEY, places.shape) * rough_survey).round(SURVEY_PLACES)
    recorders = [f"R{number}" for number in range(1, len(places) + 1)]
    sensors = pl.DataFrame({"sensor": recorders, **dict(zip("xyz", surveyed.T, strict=True))})
    if scene.headings is not None:
        sensors = _as_nodes(sensors, scene.headings.numpy() + random.normal(0, COMPASS, len(places)))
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
        files[folder / "true_sensors.csv"] = _true_sensors(scene, sensors["sensor"].to_list()).write_csv().encode()
    for name, channels in zip(recorders, scene.signals.unflatten(0, (len(recorders), -1)).numpy(), strict=True):
        files[folder / f"{name}_20240501_053000.wav"] = _wave(channels, scene.sample_rate)

    _write(files)
    table, commands = str(folder / "sensors.csv"), []
    if uncalibrated:
        commands.append(["calibrate", str(folder), "--sensors", table, "-o", table := str(folder / "calibrated.csv")])
    command, *flags = ("track", "--plot", "tracks.png") if moving else ("locate", "--detect", "--plot", "map.png")
    commands.append([command, str(folder), "--sensors", table, *flags])
    sources = f"{truth['label'].n_unique()} moving sources" if moving else f"{len(truth)} sounds"
    log.info(
        f"Wrote {len(places)} recordings of {sources}, sensors.csv and truth.csv to {folder}. {command.title()} them:"
        + "".join(f"\n  tdoanet {shlex.join(command)}" for command in commands)
    )
    return truth


def _season(folder: Path, seed: int) -> pl.DataFrame:
    with TemporaryDirectory() as scratch:
        made, places = Path(scratch), [(pl.col(axis) + zero).round(3) for axis, zero in zip("xy", ORIGIN, strict=True)]
        truth = write_survey(made, seed=seed % 2**64, **SEASON).with_columns(places)
        sensors = pl.read_csv(made / "sensors.csv").with_columns(*places, epsg=GRID)
        sensors.rename({"x": "easting", "y": "northing"}).write_csv(made / "sensors.csv")
        truth.write_csv(made / "truth.csv")
        _write({folder / path.relative_to(made): path.read_bytes() for path in made.rglob("*.*")})
    audio, table, detections = (str(folder / name) for name in ("audio", "sensors.csv", "detections"))
    command = ["locate", audio, "--sensors", table, "--events", detections, "-o", "calls.csv", "--plot", "map.html"]
    log.info(
        f"Wrote {len(sensors)} recordings of {len(truth)} calls, a detector's tables, sensors.csv and truth.csv to "
        f"{folder}. Locate them:\n  tdoanet {shlex.join(command)}"
    )
    return truth


def _example(folder: Path, name: str, seed: int) -> pl.DataFrame:
    made, files = choose(EXAMPLES, name, "example")(Draws(seed)), {}
    for file, content in made.items():
        content = content.write_csv().encode() if isinstance(content, pl.DataFrame) else content
        files[folder / file] = content if isinstance(content, bytes) else _wave(*content)
    _write(files)
    log.info(f"Wrote {', '.join(made)} to {folder}.")
    return pl.read_csv(files[folder / "truth.csv"])


def _wave(channels: np.ndarray, sample_rate: int) -> bytes:
    soundfile.write(content := io.BytesIO(), channels.T, sample_rate, "PCM_16", format="WAV")
    return content.getvalue()


def _write(files: dict[Path, bytes]) -> None:
    for path, wanted in files.items():
        if path.exists() and path.read_bytes() != wanted:
            raise ValueError(f"{path} exists and is not this scene's, so nothing was written. Name another folder.")
    for path, wanted in files.items():
        with replacing(path) as partial:
            partial.write_bytes(wanted)


def _as_nodes(places: pl.DataFrame, headings: np.ndarray) -> pl.DataFrame:
    """A row for each microphone of the recorders at these places."""
    offsets = pl.DataFrame(TETRAHEDRON, dict.fromkeys(OFFSETS, pl.Float64), orient="row").with_row_index("channel", 1)
    nodes = places.rename({"sensor": "node"}).with_columns(heading=headings.round() % 360)
    rows = nodes.join(offsets, how="cross", maintain_order="left_right")
    return rows.select(pl.format("{}-{}", "node", "channel").alias("sensor"), pl.all())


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
