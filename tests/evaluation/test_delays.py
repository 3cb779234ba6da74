import numpy as np
import polars as pl
import pytest
import torch
from matplotlib import cbook
from scipy.signal import correlate

from tdoanet.cli.evaluate import main
from tdoanet.evaluation.delays_methods import RECIPE, limit
from tdoanet.evaluation.report import Tally, q_kl
from tdoanet.networks import ChirpMLP, save
from tdoanet.plots.studies import _box
from tdoanet.simulation.chirps import chirp_family, chirp_pairs, noise_variances


def test_the_study_writes_every_set_and_method_beside_the_published_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(ChirpMLP(), "=$a$.ckpt")  # untrained, so it always answers 0
    save(ChirpMLP(), "run/nets/net.ckpt")
    (tmp_path / "run" / "sweep.csv").write_text("dataset,picks,checkpoint\n8,MLPA MLPC,nets/net.ckpt\n8,,\n")
    main(["delays", "--samples", "20", "--checkpoint", "=$a$.ckpt", "--sweep", "run", "-o", "out"])
    rows = pl.read_csv("out/delays.csv").rows_by_key(["dataset", "method"], named=True, unique=True)
    methods = ["chirp_mlp", "chirp_tuned", "'=$a$.ckpt", "scot", "phat", "unbiased", "xcorr", "aed", "limit"]
    assert set(rows) == {(dataset, name) for dataset in range(1, 9) for name in methods} | {(8, "MLPA"), (8, "MLPC")}
    assert [rows[1, name]["mean"] for name in ("scot", "phat", "unbiased", "xcorr", "limit")] == [0] * 5

    signals, delays = (part.numpy() for part in chirp_pairs(RECIPE, 8, "test", torch.arange(20)))
    assert (rows[8, "MLPA"]["mean"], rows[8, "MLPA"]["std"]) == pytest.approx((delays.mean(), delays.std()))
    assert (rows[8, "MLPA"]["published_mean"], rows[8, "xcorr"]["published_mean"]) == (8.84, None)
    peaks = np.array([correlate(*(pair - pair.mean(-1, keepdims=True)))[703:1104].argmax() for pair in signals])
    assert rows[8, "xcorr"]["mean"] == pytest.approx(np.abs(peaks - delays).mean(), abs=0.2)

    conditions = pl.read_csv("out/delays_conditions.csv").rows_by_key(["condition", "method"], named=True, unique=True)
    assert conditions["onset moved", "chirp_mlp"]["mean"] > 20 > conditions["onset moved", "chirp_tuned"]["mean"]
    assert {("reverberant", "mlp, sum"), ("as trained", "mlp, dct")} <= set(conditions)
    assert len(list(tmp_path.glob("out/*.png"))) == 3
    assert "published MLPA" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("delays --checkpoint missing.ckpt", "no checkpoint at missing.ckpt"),
        ("delays --sweep nowhere", "not the folder of a finished sweep"),
        ("solvers --samples 5", "--samples belongs to the study delays"),
        ("rooms", "needs --data"),
    ],
)
def test_a_mistake_is_named(argv, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TDOANET_DATA", raising=False)
    with pytest.raises(ValueError, match=message):
        main(argv.split())


def test_the_limit_is_the_posterior_from_the_squared_misfits():
    index = torch.tensor([3])
    (signals, _), variance = chirp_pairs(RECIPE, 7, "test", index), noise_variances(7, "test", index)
    (delayed, reference), family = signals[0].double(), chirp_family(RECIPE).double()
    misfits = torch.stack([(delayed.roll(-lag) - family).square().sum(-1) for lag in range(401)])
    misfits += (reference - family).square().sum(-1)
    posterior = (-misfits / (2 * variance)).logsumexp(-1).softmax(0)
    answer = limit(signals, variance)
    torch.testing.assert_close(answer.response[0].double(), posterior, atol=1e-3, rtol=0)
    lags = torch.arange(401)
    assert answer.lag == ((lags[:, None] - lags).abs() * posterior).sum(-1).argmin()


def test_q_kl_follows_the_papers_equations():
    response, target = torch.tensor([0.2, -0.3, 0.5]), torch.tensor([0.0, 0.0, 1.0])
    assert q_kl(response, target).item() == pytest.approx(abs(-0.5 * np.log(2) + 0.2 * np.log(1.2) + 0.5 * np.log(1.5)))


def test_a_tally_of_uneven_batches_equals_the_whole():
    errors, tally = torch.arange(10.0) ** 2, Tally()
    for part in errors.split(7):
        tally.add(part, {})
    means = {name: value.item() for name, value in tally.means().items()}
    assert means == pytest.approx({"error_mean": errors.numpy().mean(), "error_std": errors.numpy().std()})


def test_a_box_from_counts_equals_matplotlibs_from_the_errors():
    errors = np.random.default_rng(0).geometric(0.2, 1001)
    (expected,), ours = cbook.boxplot_stats(errors), _box("", np.bincount(errors))
    for name in ("q1", "med", "q3", "whislo", "whishi", "mean"):
        assert ours[name] == pytest.approx(expected[name])
