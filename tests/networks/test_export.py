import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import tdoanet
from tdoanet.cli.main import main
from tdoanet.estimators.export import export_onnx
from tdoanet.simulation.chirps import ChirpRecipe, chirp_pairs
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.pairs import random_scenes
from tdoanet.simulation.sources import synthesize

onnxruntime = pytest.importorskip("onnxruntime")
MyNet = runpy.run_path(Path(__file__).with_name("my_net.py"))["MyNet"]


def scenes(samples):
    return random_scenes(Draws(5), synthesize(Draws(6), 8, 12_288), 16, 2, samples, "compact", False, 30).signals


def assert_agrees(path, model, signals, max_delay):
    session = onnxruntime.InferenceSession(path)
    assert session.get_modelmeta().custom_metadata_map["sample_rate"] == "16000"
    signals[1, 0] = 0
    # With gradients, general keeps to single precision on every CPU.
    expected = tdoanet.estimate_delays(signals.requires_grad_(), 16_000, method=model, max_delay=max_delay)
    for batch in (1, 7, len(signals)):
        delay, confidence = session.run(["delay", "confidence"], {"signals": signals[:batch].detach().numpy()})
        np.testing.assert_allclose(delay, expected.delay[:batch, 0].detach(), atol=0.01 / 16_000, rtol=0)
        np.testing.assert_allclose(confidence, expected.confidence[:batch, 0].detach(), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["general", "chirp_mlp", "chirp_tuned"])
def test_a_shipped_model_agrees_in_onnxruntime_at_any_batch_size(name, tmp_path):
    chirps = chirp_pairs(ChirpRecipe(), 8, "test", torch.arange(16), 3)[0]
    signals, max_delay = (1e-3 * scenes(1500), 0.002) if name == "general" else (chirps, 0.025)
    flags = f"--samples {signals.shape[-1]} --max-delay {max_delay} -o {tmp_path / 'model.onnx'}"
    assert main(["export", name, *flags.split()]) == 0
    assert_agrees(tmp_path / "model.onnx", tdoanet.load(name), signals, max_delay)


@pytest.mark.slow
def test_a_users_complex_arithmetic_is_exported_with_its_windows(tmp_path):
    export_onnx(network := MyNet(samples=1001), tmp_path / "model.onnx", samples=1500, max_delay=0.001)
    assert network.training
    assert_agrees(tmp_path / "model.onnx", network, scenes(1500), 0.001)


class Spectrogram(MyNet):
    """The same idea in as many other complex operations as it can hold."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ramp", torch.exp(0.01j * torch.arange(129))[:, None])
        self.turn = torch.nn.Parameter(torch.linspace(0, 0.3, 129))

    def forward(self, signals):
        spectra = torch.stft(
            signals.reshape(2 * len(signals), -1), 256, window=torch.hann_window(256), return_complex=True
        )
        first, second = spectra.view(len(signals), 2, 129, -1).unbind(1)
        cross = torch.einsum("bft,bft->bf", first.sgn() * self.ramp, torch.exp(-1j * second.angle()))
        cross = (cross + 0.1 - 0.2j) * torch.polar(torch.ones(129), self.turn) / (2 + self.ramp[:, 0] ** 2)
        cross = torch.complex(cross.real, cross.conj().imag.neg())
        return 20 * torch.fft.fftshift(torch.fft.irfft(cross), -1)[:, 96:161]


@pytest.mark.slow
def test_other_complex_operations_and_len_are_exported(tmp_path):
    export_onnx(Spectrogram(), tmp_path / "model.onnx", samples=1024, max_delay=0.002)
    assert_agrees(tmp_path / "model.onnx", Spectrogram(), scenes(1024), 0.002)


class Branching(MyNet):
    def forward(self, signals):
        return super().forward(signals if signals.sum() > 0 else -signals)


@pytest.mark.parametrize(
    ("model", "samples", "max_delay", "message"),
    [
        (MyNet(), 1024, 0.01, "up to 0.002 s"),
        (MyNet(), 0, 0.001, "samples must be"),
        (tdoanet.load("chirp_mlp"), 1024, 0.001, "704 samples"),
        (Branching(), 1024, 0.001, "(?s)Branching cannot be exported.*branch on values"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(tmp_path, model, samples, max_delay, message):
    with pytest.raises(ValueError, match=message):
        export_onnx(model, tmp_path / "model.onnx", samples=samples, max_delay=max_delay)
    assert not list(tmp_path.iterdir())
