from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
import torch

import tdoanet
from tdoanet.io.responses import read_sofa
from tdoanet.training.arrays import ArrayDataModule
from tdoanet.training.sites import ResponseDataModule, SiteDataModule, TruthDataModule
from tdoanet.training.verdict import verdict

SENSORS = np.array([[0, 0, 0.3], [4, 0, 2], [4, 5, 0.5], [0, 5, 2.2], [2, 2, 2.5]])
PLACES = np.random.default_rng(0).uniform(0.5, [3.5, 4.5, 2], (8, 3))
SMALL = "--data.samples 8 --data.validation_samples 4 --data.test_samples 4 --trainer.max_epochs 1"
SPEED = 330.0


def impulses(rate, sensors=SENSORS):
    lags = np.linalg.norm(PLACES[:, None] - sensors, axis=-1) / SPEED * rate
    return np.sinc(np.arange(1024) - 40 - lags[..., None])


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A take and a response from each of `PLACES`, at 24 kHz and in cold air."""
    monkeypatch.chdir(tmp_path)
    for name in ("takes", "responses"):
        Path(name).mkdir()
        truth = pl.DataFrame(PLACES, ["x", "y", "z"], orient="row").with_row_index("file")
        truth.with_columns(file=pl.format("{}.wav", "file")).write_csv(f"{name}/truth.csv")
        pl.DataFrame(SENSORS, ["x", "y", "z"], orient="row").with_columns(speed=SPEED).write_csv(f"{name}/sensors.csv")
    for index, filters in enumerate(impulses(24_000)):
        sound = np.random.default_rng(index).normal(0, 0.1, 24_000)
        soundfile.write(f"takes/{index}.wav", np.stack([np.convolve(sound, one) for one in filters], 1), 24_000)
        soundfile.write(f"responses/{index}.wav", filters.T / 2, 24_000)


MODULES = {
    "simulated": lambda: ArrayDataModule(sensors="takes/sensors.csv", sounds="takes"),
    "truth": lambda: TruthDataModule("takes/truth.csv", "takes/sensors.csv"),
    "responses": lambda: ResponseDataModule("responses", "takes"),
    "site": lambda: SiteDataModule("takes", "takes/sensors.csv"),
}


@pytest.mark.parametrize("name", MODULES)
def test_labels_are_true_for_either_kind_of_network(site, name, device):
    data, indices = MODULES[name](), torch.arange(8, device=device)
    data.fit_to({"sample_rate": 12_000})
    signals, sensors, sources, _ = data.generate("train", indices)
    assert signals.shape[-1] == round(12_000 * data.window)
    fix = tdoanet.locate(signals, 12_000, sensors, speed=343)
    assert (fix.position - sources[:, 0]).norm(dim=1).nanquantile(0.25 if name == "simulated" else 0.9) < 0.03
    for facts in (tdoanet.load("general").valid_input(), {"sample_rate": 16_000, "max_lag": 900, "samples": 4096}):
        data.fit_to(facts)
        signals, delays, limits, *_ = data.generate("train", indices)
        measured = tdoanet.estimate_delays(signals, 1, method="scot", max_delay=limits.view(8, -1)).delay
        assert ((measured - delays.view(8, -1)).abs() < 0.5).float().mean() > (0.1 if name == "simulated" else 0.7)


@pytest.mark.parametrize("name", ["truth", "responses", "site"])
def test_no_place_that_judges_is_trained_on(site, name):
    takes = MODULES[name]().takes
    trained, *judging = ({take.group for take in takes[split]} for split in ("train", "validation", "test"))
    assert all(groups and not groups & trained for groups in judging)


@pytest.mark.parametrize(
    "flags",
    [
        "positions --data.truth takes/truth.csv --data.sensors takes/sensors.csv",
        "positions --data.truth takes/truth.csv --data.sensors takes/sensors.csv --weights echoes",
        "responses --data.responses responses --data.sounds takes",
        "site --data.recordings takes --data.sensors takes/sensors.csv",
    ],
)
def test_each_route_runs_and_ends_with_a_verdict(site, train, flags):
    run = train(f"--config finetune_{flags} {SMALL}", small=False)
    start = tdoanet.load("echoes" if "echoes" in flags else "general").state_dict()
    assert (
        0
        < max(
            (values - start[name]).abs().max() for name, values in tdoanet.load(run / "best.ckpt").state_dict().items()
        )
        < 0.01
    )
    assert "with the starting weights" in train.lines[-4]
    assert train.lines[-3].startswith("Fine-tuning did not help")


def test_the_verdict_follows_the_misses(site):
    data, good, bad = (
        TruthDataModule("takes/truth.csv", "takes/sensors.csv", test_samples=16),
        *map(tdoanet.load, ["general"] * 2),
    )
    data.fit_to(good.valid_input())
    bad.head.odds.weight.zero_()
    assert verdict(bad, good, data).endswith("Fine-tuning helped.")
    assert "100.0% with the final ones" in (said := verdict(good, bad, data))
    assert "made it worse" in said


@pytest.mark.slow
def test_the_shipped_config_trains_the_ranker_alone_and_other_loggers_get_the_figures(train):
    logger = "{class_path:lightning.pytorch.loggers.CSVLogger,init_args:{save_dir:csv}}".replace(":", ": ")
    Path("more.yaml").write_text(f"trainer: {{logger: {logger}}}")
    run = train(f"--config echoes --config more.yaml {SMALL} --data.batch_size 4", small=False)
    trained, general = (tdoanet.load(name).long.state_dict() for name in (run / "best.ckpt", "general"))
    assert all(torch.equal(trained[name], general[name]) for name in general)
    assert pl.read_csv("csv/lightning_logs/version_0/metrics.csv")["validation/miss"].count() == 1
    assert list(Path("runs/echoes-1").glob("events.*"))
    train(f"--resume {run} --trainer.max_epochs 2", small=False)
    assert "Fine-tuning" in train.lines[-3]


def test_a_direction_teaches_the_delays_of_a_plane_wave(site):
    array, azimuths = SENSORS / 30, np.arange(4) * 70.0
    pl.DataFrame(array, ["x", "y", "z"], orient="row").write_csv("small.csv")
    pl.DataFrame({"file": [f"takes/{k}.wav" for k in range(4)], "azimuth": azimuths}).write_csv("angles.csv")
    (take,) = TruthDataModule("angles.csv", "small.csv").takes["test"]
    plane = -array @ [np.cos(np.radians(70)), np.sin(np.radians(70)), 0]
    assert np.ptp((take.sensors - take.sources).norm(dim=1).numpy() - plane) < 0.005


def test_a_sofa_file_gives_global_places_for_a_turned_array(tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "room.sofa"
    filters, listener = impulses(16_000), SENSORS.mean(0)
    east, north, up = (SENSORS - listener).T  # The array faces north, so its left is west.
    x, y, z = PLACES.T
    spherical = np.stack(
        [np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y))), np.linalg.norm(PLACES, axis=1)], 1
    )
    with h5py.File(path, "w") as file:
        file.update({"Data.IR": filters, "Data.SamplingRate": [16_000], "Data.Delay": [[0, 0, 3, 0, 0]]})
        file.update({"ListenerPosition": [listener], "ListenerView": [[0, 1, 0]], "ListenerUp": [[0, 0, 1]]})
        file.update({"ReceiverPosition": np.stack([north, -east, up], 1)[..., None], "SourcePosition": spherical})
        file["EmitterPosition"], file["SourcePosition"].attrs["Type"] = np.zeros((1, 3, 1)), np.bytes_("spherical")
    responses = read_sofa(path)
    assert np.allclose(responses[0].sensors, SENSORS)
    assert np.allclose([one.source for one in responses], PLACES)
    assert (responses[0].filters.argmax(1) - filters[0].argmax(1)).tolist() == [0, 0, 3, 0, 0]
    assert len(ResponseDataModule(str(path)).takes["train"]) == 6
    path.write_text("no SOFA")
    with pytest.raises(ValueError, match="not a SOFA file"):
        read_sofa(path)


def test_a_site_with_no_sure_fix_is_refused(site):
    for index in range(8):
        soundfile.write(f"takes/{index}.wav", np.random.default_rng(index).normal(0, 0.1, (12_000, 5)), 24_000)
    with pytest.raises(ValueError, match=r"Only 0 windows .*tdoanet check"):
        SiteDataModule("takes", "takes/sensors.csv")
