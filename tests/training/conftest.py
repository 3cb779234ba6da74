from pathlib import Path

import pytest
import torch

from tdoanet.cli.train import main


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Run the train command in an empty folder. It gives the run's folder, and keeps the lines in ``.lines``."""
    monkeypatch.chdir(tmp_path)

    def run(flags="", small=True):
        sizes = "--data.samples 500 --data.validation_samples 100 --data.test_samples 100 --trainer.max_epochs 1"
        main(f"{sizes} --trainer.logger false {flags}".split() if small else flags.split())
        run.lines = capsys.readouterr().out.splitlines()
        return Path(run.lines[-1]).parent

    yield run
    torch.set_flush_denormal(False)
