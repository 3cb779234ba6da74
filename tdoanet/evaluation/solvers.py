"""The study of Abanto-Leon, Koppelaar and Heemstra de Groot: five optimizers on one cost, from the receivers' centroid.

The optimizers work in metres, as in the paper. `solve` would rescale the problem for them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdoanet.evaluation.report import print_table, write_csv
from tdoanet.evaluation.solvers_scenarios import Scenario, scenarios
from tdoanet.plots.solvers import plot_buffer_lengths, plot_convergence, plot_trajectories
from tdoanet.solvers import OPTIMIZERS, solve
from tdoanet.solvers.descent import take_step, tdoa_cost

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
