import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tdoanet
from tdoanet.networks import ChirpFilterBank, ChirpMLP, save

RELEASED = Path(__file__).with_name("format1.ckpt")
SAVE_FOR_EVER = """
import pathlib, sys, tdoanet
from tdoanet.networks import save
network = tdoanet.load(sys.argv[1])
assert not {"lightning", "matplotlib"} & set(sys.modules)
def stall(path, contents):
    path.write_text("PK half a checkpoint")
    print("saving", flush=True)
    sys.stdin.read()
pathlib.Path.write_bytes = stall
save(network, sys.argv[1])
"""


class UsersOwn(ChirpMLP):
    pass


@pytest.fixture
def path(tmp_path):
    save(ChirpMLP(hidden_units=4), tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


def rewrite(path, **entries):
    contents = torch.load(path, weights_only=True)
    torch.save({"tdoanet": contents["tdoanet"] | entries}, path)


@pytest.mark.parametrize("network", [ChirpMLP(5, "dct"), ChirpFilterBank(filters=2), UsersOwn(3)], ids=type)
def test_a_saved_network_comes_back_the_same_and_in_evaluation_mode(network, tmp_path):
    for weights in network.parameters():
        torch.nn.init.normal_(weights, std=0.1)
    save(network, tmp_path / "model.ckpt")
    signals, state = torch.randn(3, 2, 704), torch.get_rng_state()
    loaded = tdoanet.load(tmp_path / "model.ckpt")
    assert type(loaded) is type(network)
    assert not loaded.training
    assert torch.equal(loaded(signals), network(signals))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_checkpoint_states_its_format_architecture_and_input(path):
    entry = torch.load(path, weights_only=True)["tdoanet"]
    assert (entry["format"], entry["architecture"]) == (1, "mlp")
    assert (entry["input"]["samples"], entry["input"]["sample_rate"]) == (704, 16000)


def test_the_first_released_format_still_opens():
    # Written by train.py 0.1.0, for chirps of 8 samples in frames of 16 with no noise. Never write it again.
    chirp = torch.cos(torch.pi * 500 * torch.arange(8) ** 2 / (16000 * 8))
    reference = torch.nn.functional.pad(chirp, (0, 8))
    signals = torch.stack([torch.stack([reference.roll(delay), reference]) for delay in range(5)])
    assert tdoanet.load(RELEASED)(signals).argmax(-1).tolist() == [0, 1, 2, 3, 4]


def flip_a_weight(path):
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.write_bytes(raw)


def poison(path):
    weights = torch.load(path, weights_only=True)["tdoanet"]["weights"]
    rewrite(path, weights=weights | {"hidden.bias": torch.full((4,), torch.nan)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "There is no checkpoint"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (flip_a_weight, "damaged"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a tdoanet checkpoint"),
        (lambda path: torch.save(torch.zeros(3), path), "not a tdoanet checkpoint"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "not a tdoanet checkpoint"),
        (lambda path: rewrite(path, format=2), "newer.*Upgrade"),
        (lambda path: rewrite(path, architecture="this.s"), "unknown architecture"),
        (lambda path: rewrite(path, settings={"hidden_units": 5}), "does not fit"),
        (poison, "not finite"),
    ],
)
def test_a_bad_checkpoint_gets_one_error_that_names_it(path, spoil, message):
    spoil(path)
    with pytest.raises(ValueError, match=message) as error:
        tdoanet.load(path)
    assert str(path) in str(error.value)
    assert "this" not in sys.modules


def test_loading_needs_no_lightning_and_a_kill_while_saving_loses_nothing(path):
    before = tdoanet.load(path).hidden.weight
    command = [sys.executable, "-c", SAVE_FOR_EVER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as saver:
        said = saver.stdout.readline()
        saver.kill()
    assert said == "saving\n"
    assert torch.equal(tdoanet.load(path).hidden.weight, before)
