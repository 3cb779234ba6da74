import polars as pl
import pytest
import torch

from tdoanet.evaluation import rooms


def test_the_study_scores_every_method_and_the_network_leads(data, tmp_path, capsys):
    pytest.importorskip("pyroomacoustics")
    rooms.run(data, tmp_path, torch.device("cpu"), windows=30)
    whole = pl.read_csv(tmp_path / "rooms.csv").filter(slice="all")
    shares = dict(whole.group_by("method").agg(pl.col("within_10_cm").mean()).iter_rows())
    assert shares["auto"] > shares["plain phat"] + 10 > 45
    assert whole["set"].n_unique() == 9
    assert (tmp_path / "rooms.png").stat().st_size > 10_000
    assert "measured speech" in capsys.readouterr().out


def test_a_folder_without_the_sounds_is_named(tmp_path):
    with pytest.raises(ValueError, match="sounds/speech"):
        rooms.run(tmp_path, tmp_path, torch.device("cpu"))
