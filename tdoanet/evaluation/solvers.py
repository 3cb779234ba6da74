"""The study of Abanto-Leon, Koppelaar and Heemstra de Groot: five optimizers on one cost, from the receivers' centroid.

The optimizers work in metres, as in the paper. `solve` would rescale the problem for them.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import estimate_delays
from tdoanet.evaluation.report import print_table, write_csv
from tdoanet.geometry import SPEED_OF_LIGHT, all_pairs, range_differences
from tdoanet.plots.studies import plot_buffer_lengths, plot_convergence, plot_trajectories
from tdoanet.solvers import OPTIMIZERS, cramer_rao_bound, solve
from tdoanet.solvers.descent import take_step, tdoa_cost

RECEIVERS = ((0.0, 0.0), (10.0, 60.0), (70.0, 70.0), (60.0, 10.0))
# The paper calls its first transmitter inside the receivers' hull. It is not, so the third is added.
TRANSMITTERS = {1: (40.0, 80.0), 2: (75.0, 65.0), 3: (40.0, 30.0)}
VARIANCE, COVARIANCE = 0.4, 0.1  # m²: the diagonal of the paper's C, and the rest

# Scenario 4 is scenario 1 measured from signals, whose form the paper leaves open.
SAMPLE_RATE = 40e6  # Hz
BANDWIDTH = 20e6  # Hz
SAMPLES = 256
SNR = 10.0  # dB, at a receiver of unit gain
GAIN_RANGE = 6.0  # dB, over which the receivers' gains are spread
DRAWS = 1000
ITERATIONS = 300
EARLY = 50  # the iteration at which the paper compares errors
TUNING_DRAWS = 40  # further draws, on which learning rates are chosen
RATES = tuple(10 ** (step / 4) for step in range(-18, 7))
NEAR = 1.1  # times the bound, within which an optimizer counts as having reached it
BUFFER_LENGTHS = (4, 10, 20, 50)
PUBLISHED = {
    (1, "rmsprop_af"): "about 3 m after 50",
    (1, "sgd_momentum"): "as much after 100",
    (1, "rmsprop"): "as much after 300",
    (1, "sgd"): "slow",
    (1, "adam"): "slowest",
    (2, "rmsprop_af"): "about 6 m at the end",
    (2, "rmsprop"): "9 m at the end",
    **dict.fromkeys([(2, "sgd"), (2, "sgd_momentum"), (2, "adam")], "very slow"),
}


class Scenario(NamedTuple):
    number: int
    receivers: Tensor  # (receivers, 2)
    pairs: Tensor
    transmitter: Tensor  # (2,)
    measured: Tensor  # (draws, pairs) range differences
    covariance: Tensor  # (pairs, pairs)

    def bound(self) -> float:
        """The Cramér-Rao bound on the root-mean-square error."""
        bound = cramer_rao_bound(
            self.receivers, self.transmitter, speed=1.0, pairs=self.pairs, covariance=self.covariance
        )
        return math.sqrt(bound.trace())


def scenarios(draws: int, device: torch.device) -> list[Scenario]:
    """Drawn on the CPU from a fixed seed, so that every device sees the same noise."""
    generator = torch.Generator().manual_seed(0)
    receivers, pairs = torch.tensor(RECEIVERS, dtype=torch.float64), all_pairs(len(RECEIVERS))
    covariance = COVARIANCE + (VARIANCE - COVARIANCE) * torch.eye(len(pairs), dtype=torch.float64)
    made = []
    for number, place in TRANSMITTERS.items():
        transmitter = receivers.new_tensor(place)
        noise = torch.randn(draws, len(pairs), generator=generator, dtype=torch.float64)
        measured = range_differences(transmitter, receivers, pairs) + noise @ torch.linalg.cholesky(covariance).T
        made.append(Scenario(number, receivers, pairs, transmitter, measured, covariance))

    first = made[0]
    # The chain's covariance is measured on beacons of its own, as it would be in a calibration.
    measured, calibration = (_from_signals(first, draws, generator) for _ in range(2))
    made.append(first._replace(number=len(made) + 1, measured=measured, covariance=calibration.T.cov()))
    return [Scenario(scenario.number, *(field.to(device) for field in scenario[1:])) for scenario in made]


def _from_signals(scenario: Scenario, draws: int, generator: torch.Generator) -> Tensor:
    """The paper's chain: zᵢ = hᵢ s(t − τᵢ) + ηᵢ → normalised cross-correlation → range differences."""
    count, frequencies = len(scenario.receivers), torch.fft.fftfreq(2 * SAMPLES, 1 / SAMPLE_RATE, dtype=torch.float64)
    occupied = frequencies.abs() < BANDWIDTH / 2
    # A multicarrier beacon of unit power with random QPSK symbols. The receivers see half of its period.
    symbols = torch.randint(4, (draws, 1, 2 * SAMPLES), generator=generator)
    beacon = torch.exp(0.5j * math.pi * symbols) * occupied / occupied.sum().sqrt()
    travel = (scenario.transmitter - scenario.receivers).norm(dim=1, keepdim=True) / SPEED_OF_LIGHT
    received = torch.fft.ifft(beacon * torch.exp(-2j * math.pi * frequencies * travel), norm="forward")[..., :SAMPLES]

    level, phase = torch.rand(2, draws, count, 1, generator=generator, dtype=torch.float64)
    gains = torch.polar(10 ** ((level - 0.5) * GAIN_RANGE / 20), 2 * math.pi * phase)
    noise = torch.randn(received.shape, generator=generator, dtype=received.dtype) * 10 ** (-SNR / 20)
    longest = torch.pdist(scenario.receivers).max() / SPEED_OF_LIGHT
    delays = estimate_delays(gains * received + noise, SAMPLE_RATE, method="ncc", max_delay=1.1 * float(longest))
    return delays.delay.double() * SPEED_OF_LIGHT


def run(output: Path, device: torch.device, draws: int = DRAWS, iterations: int = ITERATIONS) -> None:
    """Print the study's tables, and write ``solvers.csv`` and three figures to ``output``."""
    drawn = scenarios(draws + TUNING_DRAWS, device)
    cases = [case._replace(measured=case.measured[:draws]) for case in drawn]
    tuning = [case._replace(measured=case.measured[draws:]) for case in drawn]
    unweighted = [case._replace(covariance=torch.eye(len(case.pairs)).to(case.covariance)) for case in cases]

    errors: dict[str, Tensor] = {}  # each (iterations + 1, scenarios, draws)
    paths, rates = {}, {}
    for method in OPTIMIZERS:
        rates[method] = best_rates(tuning, method)
        settings: list[dict[str, float]] = [{}] * (2 * len(cases)) + [{"lr": rate} for rate in rates[method]]
        path = walk(cases + unweighted + cases, method, settings, iterations)
        paths[method] = path[:, : len(cases), 0].cpu()
        for suffix, part in zip(("", "_unweighted", "_tuned"), path.split(len(cases), 1), strict=True):
            errors[method + suffix] = _errors(part, cases)
    for length in BUFFER_LENGTHS:
        path = walk(cases[:1], "rmsprop_af", [{"window": length}], iterations)
        errors[f"rmsprop_af_window_{length}"] = _errors(path, cases[:1])
    fixes = [solve(c.receivers, speed=1.0, delays=c.measured, pairs=c.pairs, covariance=c.covariance) for c in cases]
    errors["auto"] = _errors(torch.stack([fix.position for fix in fixes]).unsqueeze(0), cases).expand(
        iterations + 1, -1, -1
    )

    bounds = [case.bound() for case in cases]
    medians = {name: values.median(-1).values.cpu() for name, values in errors.items()}
    rmses = {name: values.square().mean(-1).sqrt().cpu() for name, values in errors.items()}
    write_csv(_rows(cases, medians, rmses, bounds), output / "solvers.csv")
    _print_tables(cases, medians, rmses, bounds, rates)

    places = [(case.transmitter.cpu(), case.measured[0].cpu()) for case in cases[:3]]
    plot_trajectories(cases[0].receivers.cpu(), cases[0].pairs.cpu(), places, paths, output / "solvers-paths.png")
    plot_convergence(rmses, list(OPTIMIZERS), bounds, output / "solvers-convergence.png")
    lengths = {length: medians[f"rmsprop_af_window_{length}"][:, 0] for length in BUFFER_LENGTHS}
    plot_buffer_lengths(lengths, float(medians["auto"][0, 0]), output / "solvers-buffer.png")


def walk(cases: Sequence[Scenario], method: str, settings: Sequence[dict[str, Any]], iterations: int) -> Tensor:
    """Every iterate, ``(iterations + 1, cases, draws, 2)``. The cases are split evenly into a parameter group for
    each of the ``settings``."""
    receivers, pairs = cases[0].receivers, cases[0].pairs
    measured = torch.stack([case.measured for case in cases])
    precision = torch.stack([case.covariance for case in cases]).inverse()
    points = [
        receivers.mean(0).repeat(len(cases) // len(settings), measured.shape[1], 1).requires_grad_() for _ in settings
    ]
    optimizer = OPTIMIZERS[method]([{"params": [point], **own} for point, own in zip(points, settings, strict=True)])
    path = measured.new_empty(iterations + 1, *measured.shape[:2], 2)
    for iteration in range(iterations + 1):
        path[iteration] = torch.cat(points).detach()
        take_step(optimizer, lambda: tdoa_cost(torch.cat(points), receivers, pairs, measured, precision))
    return path


def best_rates(cases: Sequence[Scenario], method: str) -> list[float]:
    """For each scenario, the learning rate with the least mean log error over the iterations up to three times `EARLY`.

    That rewards both getting there soon and staying there.
    """
    trials = list(cases) * len(RATES)
    path = walk(trials, method, [{"lr": rate} for rate in RATES], 3 * EARLY)
    scores = _errors(path, trials).square().mean(-1).log().mean(0).view(len(RATES), len(cases))
    return [RATES[index] for index in scores.argmin(0).tolist()]


def _errors(path: Tensor, cases: Sequence[Scenario]) -> Tensor:
    truth = torch.stack([case.transmitter for case in cases]).unsqueeze(1)
    return torch.hypot(*(path - truth).unbind(-1)).nan_to_num(torch.inf, torch.inf)


def _rows(
    cases: Sequence[Scenario], medians: dict[str, Tensor], rmses: dict[str, Tensor], bounds: list[float]
) -> list[dict[str, Any]]:
    return [
        {
            "scenario": case.number,
            "method": name,
            "iteration": step,
            "median_error": median,
            "rmse": rmse,
            "bound": bound,
        }
        for name in medians
        for case, bound, *curves in zip(cases, bounds, medians[name].T.tolist(), rmses[name].T.tolist(), strict=False)
        for step, (median, rmse) in enumerate(zip(*curves, strict=True))
    ]


def _print_tables(
    cases: Sequence[Scenario],
    medians: dict[str, Tensor],
    rmses: dict[str, Tensor],
    bounds: list[float],
    rates: dict[str, list[float]],
) -> None:
    last = len(medians["auto"]) - 1
    early = min(EARLY, last)
    for index, (case, bound) in enumerate(zip(cases, bounds, strict=True)):
        rows: list[dict[str, Any]] = []
        for method in [*OPTIMIZERS, "auto"]:
            row: dict[str, Any] = {"method": method, f"median at {early}": float(medians[method][early, index])}
            row[f"RMSE at {last}"] = float(rmses[method][last, index])
            if method in rates:
                above = (rmses[method + "_tuned"][:, index] > NEAR * bound).nonzero()
                row[f"unweighted: median at {early}"] = float(medians[method + "_unweighted"][early, index])
                row["best rate"] = f"{rates[method][index]:.2g}"
                row[f"its RMSE at {early}"] = float(rmses[method + "_tuned"][early, index])
                row["at the bound from"] = int(above.max()) + 1 if above.max() < last else None
            if (case.number, method) in PUBLISHED:
                row["published"] = PUBLISHED[case.number, method]
            rows.append(row)
        x, y = case.transmitter.tolist()
        print_table(
            rows, f"Scenario {case.number}: transmitter at ({x:g}, {y:g}), bound {bound:.2f} m. Errors in metres."
        )
    lengths = {f"L = {length}": float(medians[f"rmsprop_af_window_{length}"][early, 0]) for length in BUFFER_LENGTHS}
    print_table([lengths], f"RMSProp+AF's buffer length: median error in scenario 1 after {early} iterations")
