"""The manual's examples run, each guide ends at its planted truth, and the links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from tdoanet.cli.main import main

ROOT = Path(__file__).parents[1]
GUIDES, TOPICS = sorted(ROOT.glob("docs/guides/*.md")), sorted(ROOT.glob("docs/*.md"))
# These two define a network in a module of its own, and tests/networks/test_manual.py follows them.
TOPICS_WITH_MODULES = ("own-network.md", "position-networks.md")
SMALLER = {
    "train": "--data.samples 100000 --data.test_samples 200 --trainer.max_epochs 1",
    "evaluate": "--samples 8",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    return re.findall(r"^(?:tdoanet |python (?=\w+\.py))(.*)", "".join(blocks(page, "sh")), re.MULTILINE)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Do what a page says in an empty folder, and return the names that its Python defines."""
    monkeypatch.chdir(tmp_path)

    def run(page):
        for command, *flags in map(shlex.split, commands(page)):
            command = command.removesuffix(".py")
            assert main([command, *flags, *SMALLER.get(command, "").split()]) == 0
        exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names := {"__name__": "example"})
        torch.set_flush_denormal(False)
        return names

    return run


def apart(result, truth, axes="xy"):
    """``(rows, true rows)`` metres."""
    rows, true = (pl.read_csv(name, infer_schema_length=None).select(*axes).to_numpy() for name in (result, truth))
    return np.linalg.norm(rows[:, None] - true, axis=-1)


def birds(_):
    posts, truth = pl.read_csv("posts.csv"), pl.read_csv("season/truth.csv")
    is_post = (apart("posts.csv", "season/truth.csv") < 1) & (
        posts["label"].to_numpy()[:, None] == truth["label"].to_numpy()
    )
    assert is_post.any(1).all()
    assert is_post.any(0).mean() > 0.9
    index = pl.read_csv("clips/index.csv")
    assert sorted(index["file"]) == sorted(path.name for path in Path("clips").glob("*.wav"))
    assert index["calls"].sum() >= posts["calls"].sum()
    assert main(["group", "calls.csv", "--rows", "calls.csv"]) == 2


def far_calls(_):
    assert apart("howls.csv", "howls/truth.csv").diagonal().max() < 1


def bats(_):
    assert apart("flight.csv", "bats/truth.csv", "xyz").diagonal().max() < 0.1
    assert pl.read_csv("calls/index.csv")["calls"].to_list() == [20]


def room(_):
    assert np.sort(apart("talkers.csv", "room/truth.csv", "xyz"), None)[2] < 0.02
    assert (len(pl.read_csv("turns.csv")), len(pl.read_csv("voices/index.csv"))) == (6, 3)


def small_arrays(_):
    rough, fine = (apart(name, "nodes/truth.csv").diagonal() for name in ("rough.csv", "calls.csv"))
    assert np.median(fine) < min(0.2, np.median(rough) / 3)
    for name, errors in (("rough.csv", rough), ("calls.csv", fine)):
        assert (errors < pl.read_csv(name)["ellipse_major"].to_numpy()).mean() > 0.9
    knots = (
        pl.read_csv("calibrated.csv").group_by("node", "time").agg(pl.col("clock_offset", "heading", "x").n_unique())
    )
    assert knots["clock_offset", "heading", "x"].max().row(0) == (1, 1, 1)


def tags(_):
    pl.read_csv("fish.csv", infer_schema_length=None).filter(track="pike").write_csv("pike.csv")
    assert apart("pike.csv", "lake/truth.csv").diagonal().max() < 1


def towed_array(_):
    assert pl.read_csv("whales.csv")["status"].to_list() == ["ambiguous", "ok"]
    assert apart("whales.csv", "ship/truth.csv").diagonal().max() < 15


def radio(_):
    assert apart("station.csv", "iq/truth.csv").max() < 5
    assert pl.read_csv("pairs.csv")["valid"].all()


def training(names):
    assert (names["delays"].delay[:, 0] * 16_000 - names["true"]).abs().median() < 50  # guessing gives 120
    assert "checkpoints/mine-1/best.ckpt" in pl.read_csv("results/delays.csv")["method"]


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_leads_to_the_truth(page, follow, capfd):
    globals()[page.stem.replace("-", "_")](follow(page))
    assert "polarity" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "page", [page for page in TOPICS if page.name not in TOPICS_WITH_MODULES], ids=lambda page: page.stem
)
def test_examples_run(page, follow):
    if not commands(page) + blocks(page, "python"):
        pytest.skip("no examples on this page")
    follow(page)


def test_the_readme_shows_only_commands_that_a_guide_runs():
    assert set() < set(commands(ROOT / "README.md")) <= {line for page in GUIDES for line in commands(page)}


@pytest.mark.parametrize("page", [ROOT / "README.md", *TOPICS, *GUIDES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
