"""The default solver's accuracy on random geometries: ``python -m benchmarks.solve_trials``."""

from typing import Any

import torch

from tdoanet.evaluation.report import print_table
from tdoanet.solvers import Status, cramer_rao_bound, solve

EVENTS = 20_000
NOISE = 0.05  # metres
ELLIPSE = 5.991  # the 95% point of χ² with two degrees of freedom
FAR_OFF = 5.0  # metres


def trial(name: str, sensors: int, region: float, noise: float, late: int = 0, given: bool = False) -> dict[str, Any]:
    """Sensors in a 100 m cube and a source in a cube of side ``region``, with ``late`` sensors 40 to 600 σ late."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(EVENTS, *shape, generator=generator, dtype=torch.float64)

    places, sources = 100 * (uniform(sensors, 3) - 0.5), region * (uniform(3) - 0.5)
    ranges = (places - sources.unsqueeze(1)).norm(dim=-1) + noise * torch.randn(EVENTS, sensors, generator=generator)
    ranges[:, :late] += noise * (40 + 560 * uniform(late))
    fix = solve(places, speed=1.0, arrivals=ranges, std=noise if given else None)

    offsets = fix.position - sources
    errors, level = offsets.norm(dim=1), offsets[:, :2]
    row: dict[str, Any] = {"trial": name, "std": "given" if given else "not given", "ok, %": _percent(fix.ok)}
    row["within 20 σ or 1 mm, %"] = _percent(errors < max(20 * noise, 1e-3))
    row[f"ok and over {FAR_OFF:g} m off, %"] = _percent(fix.ok & (errors > FAR_OFF))
    if noise:
        inside = (level * torch.linalg.solve_ex(fix.covariance[:, :2, :2], level).result).sum(1) < ELLIPSE
        row["in the 95% ellipse, %"] = _percent(inside[fix.status <= Status.AMBIGUOUS])
    if noise and not late:
        bound = cramer_rao_bound(places, sources, speed=1.0, std=noise).diagonal(0, 1, 2).sum(1)
        row["RMSE over the bound"] = float((errors.square().nanmean() / bound.mean()).sqrt())
    return row


def _percent(mask: torch.Tensor) -> float:
    return 100 * float(mask.double().mean())


def main() -> None:
    rows = [trial("5 sensors, exact, sources in 400 m", 5, 400, 0.0)]
    for name, sensors, late in (
        ("8 sensors", 8, 0),
        ("8, one late", 8, 1),
        ("8, two late", 8, 2),
        ("5, one late", 5, 1),
    ):
        rows += [trial(name, sensors, 100, NOISE, late, given) for given in (True, False)]
    print_table(rows, f"{EVENTS:,} events a row")


if __name__ == "__main__":
    main()
