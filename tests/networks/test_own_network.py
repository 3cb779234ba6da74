"""A user's network with only forward and valid_input, from its file to its delays."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import tdoanet
from tdoanet.cli.main import main
from tdoanet.networks import DelayNetwork, import_networks, save
from tdoanet.networks.base import resample
from tdoanet.networks.contract import check_forward

SMALL = "--data.samples 24 --data.validation_samples 12 --data.test_samples 12 --trainer.max_epochs 1"


@pytest.fixture
def my_net(tmp_path, monkeypatch):
    """The class, from a module in the working folder."""
    shutil.copy(Path(__file__).with_name("my_net.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    import_networks(["my_net.py"])
    yield sys.modules["my_net"].MyNet
    del sys.modules["my_net"]
    torch.set_flush_denormal(False)


def heard(arrivals, samples=2048, rate=16_000, seed=0):
    """Noise below 8 kHz that reaches each sensor ``arrivals`` samples at 16 kHz late."""
    spectrum = torch.fft.rfft(torch.randn(2 * samples, generator=torch.Generator().manual_seed(seed)))
    turn = -2j * torch.pi * torch.fft.rfftfreq(2 * samples) * torch.as_tensor(arrivals)[..., None]
    return resample(torch.fft.irfft(spectrum * turn.exp())[..., :samples], samples * rate // 16_000)


@pytest.mark.parametrize("settings", [{}, {"samples": 700}, {"samples": 3000}, {"sample_rate": 11_025}])
@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_the_toolkit_supplies_rates_windows_pairs_and_fractions(my_net, settings, rate):
    arrivals = torch.tensor([12.3, 0, -7.6])
    delays = tdoanet.estimate_delays(1e-4 * heard(arrivals, rate=rate) + 1, rate, method=my_net(**settings))
    assert (delays.delay * 16_000 + arrivals[delays.pairs].diff()[:, 0]).abs().max() < 0.25
    assert delays.valid.all()
    assert (delays.confidence > 0.95).all()
    assert ((delays.std > 0) & (delays.std < 1 / 16_000)).all()


def test_it_keeps_to_limits_and_bands(my_net):
    def lag(signals, **options):
        return round(tdoanet.estimate_delays(signals, 16_000, method=my_net(), **options).delay.item() * 16_000)

    weaker = heard([-5, 0], seed=1)
    assert lag(heard([20, 0]) + 0.7 * weaker) == 20
    assert lag(heard([20, 0]) + 0.7 * weaker, max_delay=10 / 16_000) == -5
    mixed = resample(heard([20, 0]), 2048, (0.15, 0.5)) + resample(weaker, 2048, (0, 0.15))
    assert (lag(mixed), lag(mixed, band=(0, 2400))) == (20, -5)


def test_noise_and_a_delay_past_its_reach_are_not_valid(my_net):
    noises = torch.randn(40, 2, 2048, generator=torch.Generator().manual_seed(0))
    assert not tdoanet.estimate_delays(noises, 16_000, method=my_net()).valid.any()
    with pytest.warns(UserWarning, match="up to 0.002 s"):
        delays = tdoanet.estimate_delays(heard([90, 0]), 16_000, method=my_net(), max_delay=0.01)
    assert not delays.valid.item()
    assert delays.confidence.item() < 0.1


def test_locate_takes_it(my_net):
    sensors, source = torch.tensor([[0.0, 0], [4, 0], [4, 3], [0, 3], [2, -1]]), torch.tensor([1.3, 2.2])
    signals = heard((sensors - source).norm(dim=-1) / 343 * 16_000)
    fix = tdoanet.locate(signals, 16_000, sensors, speed=343, method=my_net(max_lag=300))
    assert fix.status == tdoanet.Status.OK
    assert (fix.position - source).norm() < 0.02


def test_a_compiled_network_is_what_runs_and_can_be_saved(my_net):
    graphs = []
    compiled = torch.compile(my_net(24), backend=lambda graph, _: graphs.append(graph) or graph)
    delays = tdoanet.estimate_delays(heard([12, 0]), 16_000, method=compiled)
    assert graphs
    assert compiled.training
    assert delays.delay.item() * 16_000 == pytest.approx(12, abs=0.05)
    save(compiled, "model.ckpt")
    assert tdoanet.load("model.ckpt").settings == {"max_lag": 24, "sample_rate": 16_000, "samples": None}


@pytest.mark.parametrize("network", ["", "--network.sample_rate 8000 --network.samples 512"])
@pytest.mark.parametrize("data", ["", "--data tdoanet.training.scenes.SceneDataModule --data.clips 4"])
def test_it_trains_on_chirps_and_scenes(my_net, network, data):
    del sys.modules["my_net"]  # the command finds it in the working folder
    assert main(f"train --network my_net.MyNet {network} {data} {SMALL} --trainer.logger false".split()) == 0
    trained = tdoanet.load("checkpoints/chirp_mlp-1/best.ckpt")
    assert not torch.equal(trained.filter.weight, my_net().filter.weight)


def test_the_default_loss_is_least_at_the_true_fraction_and_skips_what_it_cannot_reach(my_net):
    signals, network = heard(torch.tensor([[10.0, 0]]).expand(4, 2)), my_net()
    losses = [network.loss_terms([signals, torch.full((4,), delay)])["cross_entropy"] for delay in (10, 10.3, -10, 40)]
    assert losses[3] == 0 < losses[0] < losses[1] < losses[2]
    assert not network.assess([signals, torch.full((4,), 10)]).errors.any()


@pytest.mark.parametrize(
    ("facts", "forward", "message"),
    [
        ({"max_lag": 4}, None, "sample_rate as a positive"),
        ({"sample_rate": 8000, "max_lag": 4.5}, None, "max_lag as a positive whole"),
        ({"sample_rate": 8000, "max_lag": 4}, torch.nn.Module.forward, "needs a forward"),
        ({"sample_rate": 8000, "max_lag": 4}, lambda _, x: x[:, 0, :5], r"\(3, 9\), got .*\(3, 5\)"),
        ({"sample_rate": 8000, "max_lag": 4}, lambda _, x: x[:, 0, :9].squeeze(), r"\(1, 9\), got .*\(9,\)"),
        ({"sample_rate": 8000, "max_lag": 4}, lambda _, x: x[:, 0, :9].log(), "NaN"),
        ({"sample_rate": 8000, "max_lag": 4}, lambda _, x: x[:, 0] @ torch.ones(2048, 9), "give that as samples"),
    ],
)
def test_a_broken_contract_is_named(facts, forward, message):
    broken = type("Broken", (DelayNetwork,), {"valid_input": lambda _: facts, "forward": forward})
    with pytest.raises(ValueError, match=f"Broken.*{message}"):
        check_forward(broken())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def valid_input", "def valid", "valid_input"),
        ("2 * self.max_lag + 1]", "self.max_lag]", "logits over the lags"),
        ("**self.facts}", '**self.facts, "kind": torch.nn.ReLU}', "plain values"),
    ],
)
def test_training_does_not_start_on_a_broken_network(my_net, capsys, old, new, message):
    Path("broken_net.py").write_text(Path("my_net.py").read_text().replace(old, new))
    assert main(["train", "--network", "broken_net.MyNet"]) == 2
    sys.modules.pop("broken_net", None)
    assert message in capsys.readouterr().err
    assert not Path("checkpoints").exists()


def test_a_module_that_is_not_there_is_named(my_net):
    before = list(sys.path)
    with pytest.raises(ValueError, match=r"no_net.*working folder"):
        import_networks(["no_net"])
    assert sys.path == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision_a_network_runs_at_any_rate_or_is_told_the_remedy(my_net, dtype):
    class Direct(my_net):
        def forward(self, signals):
            shifted = [signals[:, 1].roll(lag, -1) for lag in range(-self.max_lag, self.max_lag + 1)]
            return self.filter((signals[:, :1] * torch.stack(shifted, 1)).mean(-1)[:, None])[:, 0]

    signals = heard([12.0, 0], rate=44_100)
    delay = tdoanet.estimate_delays(signals, 44_100, method=Direct().to(dtype)).delay
    assert delay.item() * 16_000 == pytest.approx(12, abs=0.25)
    with pytest.raises(ValueError, match=r"model\.float\(\)"):
        tdoanet.estimate_delays(signals, 44_100, method=my_net().to(dtype))
