import math

import pytest
import torch

import tdoanet
from tdoanet import Reason, Status
from tdoanet.estimators.export import export_onnx
from tdoanet.geometry import all_pairs
from tdoanet.localize import likelihood_map
from tdoanet.networks import PositionNetwork

RATE, SPEED = 16_000, 343.0


class Steered(PositionNetwork):
    """Steered power of the band below 1.5 kHz: right without any training."""

    def __init__(self, facts: dict | None = None):
        super().__init__()
        self.facts, self.gain = facts or {}, torch.nn.Parameter(torch.tensor(6.0))

    def valid_input(self):
        return {"sample_rate": RATE, **self.facts}

    def forward(self, signals, sensors, points):
        first, second = all_pairs(sensors.shape[1], sensors.device).T
        spectra = torch.fft.rfft(signals)[..., : signals.shape[-1] // 11].sgn()
        curves = torch.fft.irfft(spectra[:, first] * spectra[:, second].conj(), signals.shape[-1]) * 5.5
        ranges = (sensors[:, :, None] - points[:, None]).norm(dim=-1) * (RATE / SPEED)
        lags = (ranges[:, first] - ranges[:, second]).round().long() % signals.shape[-1]
        return self.gain * curves.gather(-1, lags).sum(1)


class Stubborn(PositionNetwork):
    """Always says the same."""

    def __init__(self, place=(1.0, 1.0, 1.0), std=0.05):
        super().__init__()
        self.place, self.std = torch.nn.Parameter(torch.tensor(place)), std

    def valid_input(self):
        return {"sample_rate": RATE}

    def forward(self, signals, sensors, points):
        return -((points - self.place) / self.std).square().sum(-1) / 2


def test_a_position_network_gives_the_fix(planted, record, device):
    sensors, sources = planted(3, 6)
    signals = record(sensors, sources).to(device)
    fix = tdoanet.locate(signals, RATE, sensors, speed=SPEED, method=Steered().requires_grad_(False).to(device))
    errors, plain = (fix.position.cpu() - sources).norm(dim=1), tdoanet.locate(signals, RATE, sensors, speed=SPEED)
    assert fix.ok.all()
    assert (errors < 3 * fix.covariance.cpu().diagonal(0, 1, 2).sum(1).sqrt()).all()
    assert errors.max() < 0.05
    assert (fix.time - plain.time).abs().max() < 1e-3


@pytest.mark.parametrize(
    "case", ["another rate and speed", "two dimensions", "a known height", "map coordinates", "a fixed window"]
)
def test_it_is_shown_every_deployment_as_it_was_trained(planted, record, case):
    sensors, sources = planted(1, 6, 2 if case == "two dimensions" else 3)
    signals, rate, known = record(sensors, sources), RATE, {"speed": SPEED}
    if case == "another rate and speed":
        rate, known = 70_000, {"speed": SPEED * 70_000 / RATE}
    if case == "a known height":
        known["height"] = sources[:, 2]
    shift = torch.tensor([512_345.0, 5_412_345, 0]).double() if case == "map coordinates" else 0
    network = Steered({"samples": 2048} if case == "a fixed window" else {})
    fix = tdoanet.locate(signals, rate, sensors + shift, method=network, **known)
    assert fix.ok
    assert (fix.position - shift - sources).norm() < 0.05


def test_two_sources_are_two_modes(planted, record):
    sensors, sources = planted(2)
    signals = record(sensors[0], sources).sum(0)
    fix = tdoanet.locate(signals, RATE, sensors[0], speed=SPEED, method=Steered(), sources=2)
    assert torch.cdist(sources, fix.position).amin(1).max() < 0.08


def test_a_network_is_not_believed_against_the_signals(planted, record):
    sensors, sources = planted(1)

    def located(signals, network):
        return tdoanet.locate(signals, RATE, sensors[0], speed=SPEED, method=network)

    wrong = located(signals := record(sensors, sources)[0], Stubborn())
    assert (wrong.reason, wrong.position.round().tolist()) == (Reason.OTHER_PEAKS, [1, 1, 1])
    assert (wrong.alternative - sources[0]).norm() < 0.01
    assert located(torch.randn_like(signals), Stubborn()).reason == Reason.NO_SIGNAL
    assert not located(signals, Stubborn(std=1e3)).ok
    assert located(signals, Stubborn(sources[0].tolist())).ok


def test_the_error_of_the_survey_widens_the_covariance(planted, record):
    sensors, sources = planted(1)
    fix = tdoanet.locate(record(sensors, sources), RATE, sensors, speed=SPEED, method=Steered(), position_std=0.2)
    assert fix.covariance[0].diagonal().sqrt().min() > 0.08


def test_a_small_array_gets_a_direction(planted, record):
    sensors, source = planted(1, size=0.3)[0][0], torch.tensor([20.0, 20, 0])
    fix = tdoanet.locate(record(sensors, source), RATE, sensors, speed=SPEED, method=Steered())
    assert fix.status == Status.DIRECTION_ONLY
    assert fix.direction @ source.double() / source.norm() > math.cos(math.radians(6))


def test_the_position_has_a_gradient_in_the_weights(planted, record):
    sensors, sources = planted(1)
    network = Stubborn(sources[0].tolist())
    tdoanet.locate(record(sensors, sources), RATE, sensors, speed=SPEED, method=network).position[0, 0].backward()
    assert network.place.grad.tolist() == pytest.approx([1, 0, 0], abs=0.25)


@pytest.mark.parametrize("method", ["auto", "phat", "neural"])
def test_the_likelihood_map_has_the_gradient_that_differences_give(planted, record, method):
    sensors, sources = planted(1, 5)
    signals, point = record(sensors, sources, noise=2.0)[0].requires_grad_(), sources + 0.02

    def score(signals, point):
        return likelihood_map(signals, RATE, sensors[0], point, speed=SPEED, method=method)[0]

    by_signals, by_point = torch.autograd.grad(score(signals, point.requires_grad_()), [signals, point])
    step = 3e-4 * by_point / by_point.norm()
    change = score(signals, point + step) - score(signals, point - step)
    assert change.item() == pytest.approx(2 * (by_point * step).sum().item(), rel=0.15)
    step = 0.05 * by_signals / by_signals.norm()
    change = score(signals + step, point) - score(signals - step, point)
    assert change.item() == pytest.approx(2 * (by_signals * step).sum().item(), rel=0.3)


def test_the_map_trains_either_kind_of_network(planted, record):
    sensors, sources = planted(1, 5)
    for network in (tdoanet.load("general").requires_grad_(), Steered()):
        likelihood_map(record(sensors, sources)[0], RATE, sensors[0], sources, speed=SPEED, method=network).backward()
        gradients = torch.cat([each.grad.flatten() for each in network.parameters()])
        assert gradients.isfinite().all()
        assert gradients.any()


def test_misuse_names_its_remedy(planted, record, tmp_path):
    sensors, sources = planted(1, 6)
    signals = record(sensors, sources)
    with pytest.raises(ValueError, match="PositionNetwork, which gives no delays"):
        tdoanet.estimate_delays(signals, RATE, method=Steered())
    with pytest.raises(ValueError, match="PositionNetwork, which gives no delays"):
        tdoanet.Tracker(sensors[0], RATE, speed=SPEED, method=Steered())
    with pytest.raises(ValueError, match="takes 4 sensors, got 6"):
        tdoanet.locate(signals, RATE, sensors, speed=SPEED, method=Steered({"sensors": 4}))
    for network in (Steered().half(), tdoanet.load("echoes").bfloat16()):
        with pytest.raises(ValueError, match=r"model\.float\(\)"):
            tdoanet.locate(signals, RATE, sensors, speed=SPEED, method=network)
    with pytest.raises(ValueError, match="NaN or infinity"):
        tdoanet.locate(signals, RATE, sensors, speed=SPEED, method=Stubborn(std=math.nan))
    pytest.importorskip("onnxruntime")
    with pytest.raises(ValueError, match="got 1000 samples"):
        export_onnx(Steered({"samples": 2048}), tmp_path / "never.onnx", samples=1000)
