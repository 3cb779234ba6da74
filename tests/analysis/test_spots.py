"""`group` on planted spots."""

import json

import numpy as np
import polars as pl
import pytest

from tdoanet import pipeline

ELLIPSE = 5.991**0.5


def rows_at(places, std, rng, **columns):
    """Rows that scatter round `places` as their error bars say."""
    x, y = (np.asarray(places) + np.reshape(std, (-1, 1)) * rng.standard_normal(np.shape(places))).T
    axis = ELLIPSE * np.broadcast_to(std, len(x))
    rows = {"time": rng.uniform(0, 1000, len(x)), "x": x, "y": y, "ellipse_major": axis, "ellipse_minor": axis}
    return pl.DataFrame(rows | {"ellipse_azimuth": 0.0, "status": "ok"} | columns)


@pytest.fixture
def group(tmp_path):
    """The spots, and the rows with theirs."""

    def run(rows, **flags):
        rows.write_csv(tmp_path / "calls.csv")
        spots = pipeline.group(tmp_path / "calls.csv", rows=tmp_path / "rows.csv", **flags)
        return spots, pl.read_csv(tmp_path / "rows.csv")

    return run


@pytest.mark.parametrize(("seed", "scale"), [(0, 1e-2), (1, 1), (2, 1e4)])
def test_spots_are_found_among_strays_at_any_scale(group, seed, scale):
    rng = np.random.default_rng(seed)
    posts = np.mgrid[:5, :4].reshape(2, -1).T * 40 + rng.uniform(0, 20, (20, 2))
    post = np.arange(20).repeat(rng.integers(5, 60, 20))
    places = np.concatenate([posts[post], rng.uniform(0, 200, (60, 2))])
    spots, rows = group(rows_at(scale * places, scale * rng.uniform(0.2, 1, len(places)), rng))
    apart = np.linalg.norm(spots.select("x", "y").to_numpy()[:, None] / scale - posts, axis=-1)
    assert (apart.min(0) < 1).all()
    assert len(spots) <= 21
    assert (rows["spot"][: len(post)].fill_null(0).to_numpy() == apart.argmin(0)[post] + 1).mean() > 0.97
    assert spots["calls"].is_sorted(descending=True)
    assert spots["calls"].sum() == rows["spot"].count()


def test_error_bars_and_labels_tell_neighbours_apart(group):
    rng, places = np.random.default_rng(0), np.repeat([[0, 0], [3, 0]], 30, 0)
    assert [len(group(rows_at(places, std, rng))[0]) for std in (0.2, 3)] == [2, 1]
    spots, _ = group(rows_at(places, 3, rng, species=["wren"] * 30 + ["Robin"] * 20 + ["robin"] * 10))
    assert sorted(spots["label"].str.to_lowercase()) == ["robin", "wren"]


def test_the_order_of_the_rows_does_not_matter(group):
    rng = np.random.default_rng(0)
    rows = rows_at(rng.uniform(0, 100, (6, 2)).repeat(range(4, 10), 0), 0.3, rng)
    first, second = (group(one)[0].select("calls", "x", "y", "first_time") for one in (rows, rows[::-1]))
    np.testing.assert_allclose(first, second)


def test_scattered_rows_and_a_passing_track_make_no_spot(group):
    rng, time = np.random.default_rng(0), np.arange(400) / 10
    assert len(group(rows_at(rng.uniform(0, 500, (300, 2)), 0.5, rng))[0]) == 0
    path = np.column_stack([2 * time, 0 * time])
    assert (
        len(group(rows_at(path, 0.02, rng, time=time, track=1).with_columns(ellipse_major=1, ellipse_minor=1))[0]) == 0
    )


def test_talkers_get_a_direction_each_and_their_turns(group, tmp_path):
    rng, start = np.random.default_rng(0), np.arange(60) / 2
    azimuth = np.repeat([359.0, 120, 359], 20) + rng.normal(0, 2, 60)
    rows = {"start": start, "end": start + 0.5, "azimuth": azimuth % 360, "azimuth_std": 2, "status": "direction_only"}
    spots, _ = group(pl.DataFrame(rows), turns=tmp_path / "turns.csv", plot=tmp_path / "spots.png")
    assert spots["azimuth"].to_list() == pytest.approx([359, 120], abs=0.9)
    assert spots.select("status", "turns", "duration").rows() == [("direction_only", 2, 20), ("direction_only", 1, 10)]
    turns = pl.read_csv(tmp_path / "turns.csv").select("spot", "start", "end")
    assert turns.rows() == [(1, 0, 10), (2, 10, 20), (1, 20, 30)]


def test_reviews_overrule_the_rows(group):
    reviews = {
        "review": ["wrong", "Right", "relabelled", "relabelled", None],
        "review_label": [None, None, "owl", "owl", None],
    }
    rows = rows_at(np.zeros((5, 2)), 1, np.random.default_rng(0), species="wren", **reviews)
    spots, rows = group(rows.with_columns(status=pl.Series(["ok", "inconsistent", "ok", "ok", "ok"])))
    assert sorted(spots.select("label", "calls").rows()) == [("owl", 2), ("wren", 2)]
    assert rows["spot"].is_null().to_list() == [True, False, False, False, False]


def test_spots_on_the_globe_come_back_from_geojson(group, tmp_path):
    rng = np.random.default_rng(0)
    rows = rows_at(np.repeat([[0, 0], [500, 0]], [9, 5], 0), 2, rng)
    rows = rows.with_columns(
        latitude=-17 + pl.col("y") / 110_700, longitude=(359.998 + pl.col("x") / 106_500) % 360 - 180
    )
    group(rows.drop("x", "y"), output=tmp_path / "spots.geojson")
    features = json.loads((tmp_path / "spots.geojson").read_text())["features"]
    points = [one["geometry"]["coordinates"][:2] for one in features if one["geometry"]["type"] == "Point"]
    np.testing.assert_allclose(points, [[179.998, -17], [-179.9973, -17]], atol=3e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop("x", "y"), "no positions or directions"),
        (lambda rows: rows.drop("^ellipse.*$"), "no error bars"),
        (lambda rows: rows.with_columns(review=pl.lit("maybe")), "right, wrong, relabelled"),
        (lambda rows: rows.with_columns(status=pl.lit("fine")), "is none of: ok"),
    ],
)
def test_a_table_that_cannot_be_grouped_is_refused(group, change, message):
    with pytest.raises(ValueError, match=message):
        group(change(rows_at(np.zeros((5, 2)), 1, np.random.default_rng(0))))
