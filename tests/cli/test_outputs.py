"""No command writes over a file that it reads, however it came to read it."""

import shutil
import sys
from pathlib import Path

import pytest

from tdoanet import pipeline
from tdoanet.cli.main import main
from tdoanet.networks import checkpoint

SCENE = "scene --sensors scene/sensors.csv"
GPX = '<gpx><wpt lat="1" lon="2"><name>A</name></wpt><wpt lat="1" lon="2.001"><name>B</name></wpt></gpx>'


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        (f"track {SCENE} --events marks", "marks/calls.csv"),
        (f"locate {SCENE} --events marks", "marks/calls.csv"),
        (f"locate {SCENE} --method chirp_mlp", "shipped/chirp_mlp.ckpt"),
        (f"delays {SCENE} --import own_module", "own_module.py"),
        (f"calibrate {SCENE} --known known.csv", "known.csv"),
        ("plan --sensors sensors.gpx --std 0.001 --speed 343", "link.csv"),
        ("export chirp_mlp --samples 704 --max-delay 0.005", "shipped/chirp_mlp.ckpt"),
        ("export chirp_mlp --samples 704 --max-delay 0.005 --import own_module", "own_module.py"),
        ("export chirp_mlp --samples 704 --max-delay 0.005", "linked.onnx"),
    ],
)
def test_an_input_is_refused_as_the_output_and_stays_whole(tmp_path, monkeypatch, capfd, command, victim):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "own_module", raising=False)
    pipeline.simulate("scene")
    for folder in ("marks", "shipped"):
        Path(folder).mkdir()
    shutil.copy(checkpoint.shipped_folder("checkpoints") / "chirp_mlp.ckpt", "shipped")
    monkeypatch.setattr(checkpoint, "shipped_folder", lambda _: tmp_path / "shipped")
    Path("marks/calls.csv").write_text("start,end\n0.5,1.5\n")
    Path("known.csv").write_text("start,end,x,y,z\n0.5,1.5,10,10,1\n")
    Path("own_module.py").write_text("WIDTH = 3\n")
    Path("sensors.gpx").write_text(GPX)
    Path("link.csv").symlink_to("sensors.gpx")
    Path("linked.onnx").hardlink_to("shipped/chirp_mlp.ckpt")

    before = Path(victim).read_bytes()
    assert main([*command.split(), "-o", victim]) == 2
    assert "is never overwritten" in capfd.readouterr().err
    assert Path(victim).read_bytes() == before
