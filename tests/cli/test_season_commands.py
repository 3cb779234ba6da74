"""From the simulated season to song posts, clips and a figure."""

from pathlib import Path

import numpy as np
import polars as pl


def test_a_season_becomes_posts_clips_and_a_figure(tdoanet):
    tdoanet("simulate season --season")
    tdoanet("locate season/audio --sensors season/sensors.csv --events season/detections -o calls.csv")
    assert not tdoanet(
        "group calls.csv --sensors season/sensors.csv -o posts.csv --rows rows.csv --plot posts.pdf"
    ).status
    spots, truth = pl.read_csv("posts.csv"), pl.read_csv("season/truth.csv")
    apart = np.linalg.norm(spots["x", "y"].to_numpy()[:, None] - truth["x", "y"].to_numpy(), axis=-1)
    is_post = (apart < 1) & (spots["label"].to_numpy()[:, None] == truth["label"].to_numpy())
    assert is_post.any(1).all()
    assert is_post.any(0).mean() > 0.9
    assert Path("posts.pdf").read_bytes().startswith(b"%PDF")
    assert "calls.csv" in tdoanet("group calls.csv --rows calls.csv").error

    pl.read_csv("rows.csv").filter(pl.col("spot") == 1).write_csv("busiest.csv")
    assert not tdoanet("extract season/audio --sensors season/sensors.csv --rows busiest.csv -o clips").status
    index = pl.read_csv("clips/index.csv")
    assert sorted(index["file"]) == sorted(path.name for path in Path("clips").glob("*.wav"))
    assert (index["calls"].sum(), set(index["label"])) == (spots["calls"][0], {spots["label"][0]})
