"""What differs between devices and precisions."""

import pytest
import torch

import tdoanet
from tdoanet.networks.base import resample
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.pairs import random_scenes
from tdoanet.simulation.sources import synthesize


def general_odds():
    network = tdoanet.load("general").train()  # which reads all pairs at once, as a GPU does
    return network(Draws(0).normal(1, 2, 900), torch.tensor([[0, 1]]), torch.ones(1, 1), torch.tensor([[0, 0.5]]), 20)


def scenes(layout):
    return random_scenes(Draws(1), synthesize(Draws(0), 8, 16_384), 6, 2, 512, layout, strangers=False).signals


@pytest.mark.parametrize(
    "compute",
    [
        general_odds,
        lambda: scenes("compact"),
        lambda: scenes("woodland"),
        lambda: resample(Draws(0).normal(2, 90), 40),
        lambda: resample(Draws(0).normal(2, 90), 41),
        lambda: resample(Draws(0).normal(2, 91), 200),
    ],
    ids=["general", "room", "wood", "down to even", "down to odd", "up"],
)
def test_off_the_cpu_irfft_gets_real_edges_and_gives_the_cpus_answer(monkeypatch, compute):
    monkeypatch.setattr("tdoanet.networks.general_layers.HAS_BFLOAT16", False)
    expected, irfft = compute(), torch.fft.irfft

    def strict(spectra, n=None, **options):
        if spectra.is_complex() and n is not None:
            edges = spectra[..., : n // 2 + 1 : n // 2] if n % 2 == 0 else spectra[..., :1]
            assert edges.imag.abs().max() <= 1e-6 * spectra.abs().max()
        return irfft(spectra, n, **options)

    monkeypatch.setattr(torch.fft, "irfft", strict)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(compute(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_general_network_in_half_precision_names_the_remedy(dtype):
    with pytest.raises(ValueError, match=r"model\.float\(\)"):
        tdoanet.estimate_delays(Draws(0).normal(2, 2048), 16_000, method=tdoanet.load("general").to(dtype))


@pytest.mark.parametrize("moved", ["sensors", "sources"])
def test_the_bound_and_a_calibration_take_any_argument_on_the_device(device, moved):
    torch.manual_seed(0)
    given = {"sensors": 100 * torch.rand(7, 2).double(), "sources": 100 * torch.rand(40, 2).double()}
    arrivals, expected = (
        torch.cdist(*reversed(given.values())) / 343,
        tdoanet.cramer_rao_bound(*given.values(), speed=343, std=1e-4),
    )
    given[moved] = given[moved].to(device)
    torch.testing.assert_close(tdoanet.cramer_rao_bound(*given.values(), speed=343, std=1e-4).cpu(), expected)
    found = tdoanet.calibrate(given["sensors"], sources=given["sources"], arrivals=arrivals, speed=350, clock_std=0)
    assert float(found.deployment.speed) == pytest.approx(343, abs=0.1)
