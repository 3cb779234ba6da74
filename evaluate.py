"""Run the studies: ``python evaluate.py [delays | solvers | rooms] [--checkpoint PATH] [-o FOLDER]``."""

import sys

from tdoanet.cli import evaluate
from tdoanet.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command(evaluate.main))
