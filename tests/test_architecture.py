import ast
import subprocess
import sys
from pathlib import Path

import tdoanet

PACKAGE = Path(tdoanet.__file__).parent
LAYERS = [
    {"cli", "__main__", "__init__"},
    {"pipeline"},
    {"evaluation", "training", "io", "plots"},
    {"tracking", "analysis"},
    {"diagnosis", "calibration"},
    {"localize"},
    {"estimators", "solvers", "simulation"},
    {"networks", "model"},
    {"dsp", "spectrogram", "geometry", "optim", "inputs", "atomic"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def imports():
    """Each (importing part, imported part) of the package."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tdoanet"):
                for alias in node.names:
                    yield (
                        path.relative_to(PACKAGE).parts[0].removesuffix(".py"),
                        f"{node.module}.{alias.name}".split(".")[1],
                    )


def test_imports_run_one_way():
    found = set(imports())
    assert ("localize", "solvers") in found
    assert [(user, used) for user, used in found if DEPTH[used] < DEPTH[user]] == []
    assert not found & {("estimators", "solvers"), ("solvers", "estimators")}


def test_inference_loads_no_heavy_library():
    script = """
import sys, torch, tdoanet
tdoanet.locate(torch.randn(4, 2048), 16000, torch.rand(4, 2), speed=343)
tdoanet.load("chirp_mlp")
print(*sorted({"lightning", "matplotlib", "scipy", "polars", "torch"} & set(sys.modules)))
"""
    assert subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split() == ["torch"]


def calls(*names):
    """The files that call a function of one of these names."""
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in names
    }


def test_one_module_makes_frames_for_every_listener():
    assert calls("stft", "istft", "hann_window") - {"networks/general_layers.py", "evaluation/room_sets.py"} == {
        "spectrogram.py"
    }


def test_the_pipeline_decides_no_status():
    assert "solvers/assessment.py" in (deciding := calls("decide"))
    assert not [path for path in deciding if path.startswith(("pipeline", "io", "cli"))]
