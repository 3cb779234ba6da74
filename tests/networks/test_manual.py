import re
import sys
from pathlib import Path

import polars as pl
import pytest
import torch

from tdoanet.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs" / "own-network.md").read_text(encoding="utf-8")
SMALLER = {
    "train": "--data.samples 3000 --data.validation_samples 100 --data.test_samples 100",
    "evaluate": "--samples 8",
}


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]


def test_the_page_leads_from_an_empty_folder_to_a_compared_and_exported_model(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    Path("my_net.py").write_text(block("python"))
    try:
        for line in block("sh").splitlines():
            sys.modules.pop("my_net", None)
            _, command, *flags = line.split()
            assert main([command, *flags, *SMALLER.get(command, "").split()]) == 0
        exec(block("py"), {})
    finally:
        sys.modules.pop("my_net", None)
        torch.set_flush_denormal(False)
    errors = pl.read_csv("results/delays.csv").filter(dataset=2)
    assert errors.filter(method="checkpoints/mine-1/best.ckpt")["mean"].item() < 30  # guessing gives 130
