import numpy as np
import polars as pl
import pytest
import torch

from tdoanet.evaluation import rooms
from tdoanet.evaluation.room_sets import outdoor_set


@pytest.mark.slow
def test_the_study_scores_every_method_and_the_network_leads(data, tmp_path, capsys):
    pytest.importorskip("pyroomacoustics")
    rooms.run(data, tmp_path, torch.device("cpu"), windows=20)
    whole = pl.read_csv(tmp_path / "rooms.csv").filter(slice="all")
    shares = dict(whole.group_by("method").agg(pl.col("within_10_cm").mean()).iter_rows())
    assert shares["auto"] > shares["plain phat"] + 10 > 45
    assert whole["set"].n_unique() == 11
    assert (tmp_path / "rooms.png").stat().st_size > 10_000
    assert "measured speech" in capsys.readouterr().out


def test_the_outdoor_sets_labels_are_the_delays_of_a_broadband_source():
    random = np.random.default_rng(0)
    windows = outdoor_set(random, [[("hiss", random.standard_normal(40_000, np.float32))]], 4)
    assert (np.abs(windows.delays) <= windows.limits + 1 / 16_000).all()
    assert np.abs(windows.delays).max() > 0.02
    assert rooms.plain_phat(windows).hits.mean() > 0.85


def test_a_folder_without_the_sounds_is_named(tmp_path):
    with pytest.raises(ValueError, match="sounds/speech"):
        rooms.run(tmp_path, tmp_path, torch.device("cpu"))
