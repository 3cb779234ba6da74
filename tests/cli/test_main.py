import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize("command", [[], ["locate"]])
def test_help_imports_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tdoanet", *command, "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "usage: tdoanet" in done.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "polars"}


@pytest.mark.parametrize(("command", "option"), [("train", "--config"), ("evaluate", "--checkpoint")])
def test_train_and_evaluate_get_their_own_options(tdoanet, command, option):
    assert option in tdoanet(command, "--help").output


def test_help_names_every_method(tdoanet):
    from tdoanet import estimators, solvers

    for command, methods in (("delays", estimators.METHODS), ("solve", solvers.METHODS)):
        assert set(methods) <= set(tdoanet(command, "--help").output.replace(",", " ").split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve t.csv --speed 0", "--speed: '0' must be above zero"),
        ("solve t.csv --speed nan", "--speed: 'nan' is not a number"),
        ("solve t.csv --speed 343 --temperature 20", "not allowed with"),
        ("solve t.csv --temperature 293", "--temperature 293 is no air temperature"),
        ("solve t.csv --speed 343 --device abacus", "--device abacus is not available"),
        ("solve t.csv --speed 343 --method guess", "Unknown --method 'guess'"),
        ("solve t.csv --speed 343 --plot map.doc", "Cannot draw map.doc"),
        ("solve t.csv --speed 343 -o out.xlsx", "Cannot write out.xlsx"),
        ("solve t.csv --speed 343", "Cannot read the table t.csv"),
        ("delays a.wav", "Cannot read the recording a.wav"),
        ("delays a.wav --method guess", "Unknown --method 'guess'"),
        ("delays a.wav --method lost.ckpt", "lost.ckpt"),
        ("locate a.wav --sensors s.csv --window 1 --detect", "not allowed with"),
        ("locate a.wav --sensors s.csv --sources 0", "whole number above 0"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(tdoanet, line, message):
    assert message in tdoanet(line).error


@pytest.mark.parametrize(
    ("name", "broken"),
    [("sigmf", "1.9.1"), ("tensorboard", "2.20.0")],
    ids=["no data_file in an archive", "needs pkg_resources"],
)
def test_the_requirements_leave_out_releases_that_fail(name, broken):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    allowed = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    assert broken not in allowed[name]
