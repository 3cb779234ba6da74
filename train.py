"""Train a delay network: ``python train.py [--config configs/NAME.yaml] [--trainer.max_epochs 3 ...]``."""

import sys

from tdoanet.cli import train
from tdoanet.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command(train.main))
