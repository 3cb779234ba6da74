import re
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tdoanet.cli.main import main

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Do what a page says, with ``smaller`` flags added to its commands."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)

    def run(page, module, **smaller):
        def block(language):
            return re.search(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.S | re.M)[1]

        Path(f"{module}.py").write_text(block("python"))
        try:
            for line in block("sh").splitlines():
                sys.modules.pop(module, None)
                _, command, *flags = line.split()
                assert main([command, *flags, *smaller.get(command, "").split()]) == 0
            exec(block("py"), {})
        finally:
            sys.modules.pop(module, None)
            torch.set_flush_denormal(False)

    return run


@pytest.mark.slow
def test_the_page_leads_from_an_empty_folder_to_a_compared_and_exported_model(follow):
    train = "--data.samples 3000 --data.validation_samples 100 --data.test_samples 100"
    follow("own-network.md", "my_net", train=train, evaluate="--samples 8")
    errors = pl.read_csv("results/delays.csv").filter(dataset=2)
    assert errors.filter(method="checkpoints/mine-1/best.ckpt")["mean"].item() < 30  # guessing gives 130


@pytest.mark.slow
def test_the_page_leads_from_an_empty_folder_to_a_compared_and_exported_position_network(follow):
    train = "--data.samples 400 --data.validation_samples 8 --data.test_samples 8 --data.clips 32"
    follow("position-networks.md", "my_map", train=train, evaluate="--windows 24")
    rows = pl.read_csv("results/positions.csv")
    assert rows.filter(method="checkpoints/map-1/best.ckpt")["missed"].item() < 0.7  # guessing misses all
    assert EventAccumulator("runs/map-1").Reload().Tags()["images"] == ["validation/maps"]
