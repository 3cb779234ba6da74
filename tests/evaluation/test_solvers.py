import polars as pl
import pytest
import torch

from tdoanet.evaluation.solvers import run, scenarios
from tdoanet.geometry import range_differences
from tdoanet.solvers import OPTIMIZERS


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    run(folder, torch.device("cpu"), draws=200, iterations=60)
    return folder, pl.read_csv(folder / "solvers.csv")


def test_the_study_writes_every_curve_and_figure(study):
    folder, rows = study
    assert rows.columns == ["scenario", "method", "iteration", "median_error", "rmse", "bound"]
    for method in [*OPTIMIZERS, "auto", "adam_tuned", "sgd_unweighted"]:
        assert len(rows.filter(method=method)) == 4 * 61
    assert len(list(folder.glob("*.png"))) == 3


def test_the_papers_figure_for_rmsprop_af_reproduces_and_a_longer_buffer_helps(study):
    early = dict(study[1].filter(scenario=1, iteration=50).select("method", "median_error").iter_rows())
    assert 2 < early["rmsprop_af"] < 3.5 < early["rmsprop"] < early["adam"]
    by_length = [early[f"rmsprop_af_window_{length}"] for length in (4, 10, 20, 50)]
    assert by_length == sorted(by_length, reverse=True)


def test_tuning_helps_and_the_default_solver_is_at_the_bound(study):
    last = study[1].filter(iteration=60)
    for method in ("sgd_momentum", "rmsprop", "adam"):
        assert last.filter(scenario=1, method=f"{method}_tuned")["rmse"].item() < 5
    auto = last.filter(method="auto")
    assert (auto["rmse"] / auto["bound"]).is_between(0.85, 1.15).all()


def test_every_scenario_has_the_noise_that_it_states(device):
    for case in scenarios(1000, device):
        errors = case.measured - range_differences(case.transmitter, case.receivers, case.pairs)
        assert errors.mean(0).abs().max() < 0.1
        torch.testing.assert_close(errors.T.cov(), case.covariance, atol=0.2 * case.covariance.max().item(), rtol=0)
