"""The shape of an array that has no survey, from the events alone."""

from dataclasses import replace

import torch
from torch import Tensor

from tdoanet.calibration.coarse import Lines
from tdoanet.calibration.fit import Beliefs, CalibrationFit
from tdoanet.solvers.events import EventTable

MOST_EVENTS, ARRIVALS_A_SENSOR = 1000, 100  # Each start is fitted to no more.
STARTS, STEPS = 12, 40
AGREEING = 3  # starts that must reach the best fit before the others are skipped
SAME_FIT = 1.1  # the ratio of their noises
EXTREMES = (0.03, 0.2)  # the shares of a pair's delays, at either end, that the starts in turn take for gross errors


def find_layout(table: EventTable, beliefs: Beliefs, coarse: Lines) -> Tensor:
    """``(sensors, dims)`` metres, up to a rigid motion. If any sources are known, it is turned to suit them.

    The first starts are classical scalings of the pairs' distances, and the others are scattered ever more widely.
    """
    rows = table.sample(MOST_EVENTS, ARRIVALS_A_SENSOR * table.sensors, beliefs.known)
    table, beliefs = table[rows], beliefs[rows]
    guesses = [
        _scaled(pair_distances(table, coarse, beliefs.clock, extreme), beliefs.survey.shape[1]) for extreme in EXTREMES
    ]
    radius, generator = float(guesses[-1].square().sum(1).mean().sqrt()), torch.Generator().manual_seed(0)
    unplaced = replace(
        beliefs, position_std=torch.full((table.sensors,), radius).double(), sources=beliefs.sources * torch.nan
    )
    networks: list[CalibrationFit] = []
    for start in range(STARTS):
        guess = guesses[start % len(guesses)]
        scatter = (
            radius
            * (start - start % len(guesses))
            / STARTS
            * torch.randn(guess.shape, generator=generator, dtype=torch.float64)
        )
        network = CalibrationFit(table, replace(unplaced, survey=guess + scatter), coarse)
        network.fit.run(STEPS)
        networks = sorted([*networks, network], key=lambda network: network.fit.noise)
        if len(networks) >= AGREEING and networks[AGREEING - 1].fit.noise < SAME_FIT * networks[0].fit.noise:
            break
    positions, known = networks[0].positions(), beliefs.sources.isfinite().all(1)
    if not known.any():
        return principal_axes(positions)
    found, wanted = networks[0].fit.state.events[known, 1 : 1 + positions.shape[1]], beliefs.sources[known]
    left, _, right = torch.linalg.svd((found - found.mean(0)).T @ (wanted - wanted.mean(0)))
    return (positions - found.mean(0)) @ left @ right + wanted.mean(0)


def principal_axes(points: Tensor) -> Tensor:
    """Centred, and turned so that they spread most along x and least along z."""
    centred = points - points.mean(0)
    return centred @ torch.linalg.svd(centred, full_matrices=False).Vh.T


def pair_distances(table: EventTable, coarse: Lines, clock: Tensor, extreme: float) -> Tensor:
    """Sources all round a pair give delays evenly from −d / c to d / c. Pairs that share few go by way of others."""
    event, sensor = table.heard.nonzero()[:, 0], table.ids[table.heard]
    times = torch.full((len(table), table.sensors), torch.nan, dtype=torch.float64)
    times[event, sensor] = table.values[table.heard] - torch.from_numpy(
        coarse(clock[sensor].numpy(), table.times[event].numpy())
    )
    ends = torch.tensor([extreme, 1 - extreme], dtype=torch.float64)
    ranges = torch.stack([(times - column.unsqueeze(1)).nanquantile(ends, dim=0).diff(dim=0)[0] for column in times.T])
    together = times.isfinite().double().T @ times.isfinite().double()
    distances = (
        (ranges / (2 - 4 * extreme) * table.deployment.speed.mean()).where(together >= 5, torch.inf).fill_diagonal_(0)
    )
    paths = distances
    for via in range(table.sensors):
        paths = paths.minimum(paths[via] + paths[via].unsqueeze(1))
    distances = distances.where(distances.isfinite(), paths)
    return distances.nan_to_num(posinf=float(distances.nan_to_num(posinf=0).max()))


def _scaled(distances: Tensor, dims: int) -> Tensor:
    """Classical multidimensional scaling: the points whose distances are most like these."""
    squares = distances.square()
    values, vectors = torch.linalg.eigh((squares.mean(0) + squares.mean(0).unsqueeze(1) - squares - squares.mean()) / 2)
    return (vectors * values.clamp(min=0.01 * float(values[-1])).sqrt()).flip(1)[:, :dims]
