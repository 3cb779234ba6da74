from dataclasses import replace

import pytest
import torch

from tdoanet.model import Deployment
from tdoanet.solvers.joint.clocks import ClockParameters
from tdoanet.solvers.joint.least_squares import LeastSquares
from tdoanet.solvers.joint.terms import ArrivalTerm, Linear, Prior, State
from tdoanet.solvers.pairs import arrivals_from_pairs


@pytest.mark.parametrize("wind", [None, (0.2, -0.1)])
def test_a_step_and_the_covariance_are_those_of_the_dense_problem_that_autograd_gives(wind, monkeypatch):
    monkeypatch.setattr("tdoanet.solvers.joint.least_squares.CHUNK", 3)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    event, sensor = torch.cartesian_prod(torch.arange(7), torch.arange(6)).T.contiguous()
    clocks = ClockParameters(13, 6, 0.0, 7.0, knots=4, jumps={2: torch.tensor([3.5]).double()})

    places = 10 * draw(6, 2)

    moves, clock = 1 + 2 * sensor[:, None] + torch.arange(2), clocks.at(sensor, event.double())
    paths = Deployment.of(places[sensor, None], speed=2, wind=wind)
    term = ArrivalTerm(event=event, time=draw(42), paths=paths, speed=0, std=1.0, clock=clock, moves=moves)
    free = torch.ones(7, 3, dtype=torch.bool)
    free[4, 2] = False
    size = int(clocks.offsets[-1]) + 1
    terms, state = (
        [replace(term, knee=torch.inf), Prior(of=Linear.pick(torch.arange(size)), std=0.5)],
        State(10 * draw(7, 3), draw(size) / 10),
    )

    def whitened(flat):
        return torch.cat([one.residuals(State(flat[:21].view(7, 3), flat[21:])) / one.std for one in terms])

    flat, moving = (
        torch.cat([state.events.flatten(), state.shared]),
        torch.cat([free.flatten(), torch.ones(size, dtype=torch.bool)]),
    )
    design = -torch.autograd.functional.jacobian(whitened, flat)[:, moving]
    covariance, normal = torch.linalg.inv(design.T @ design), LeastSquares(free).normal(terms, state)
    moved = torch.cat([part.flatten() for part in normal.step(state, 0.0)]) - flat
    torch.testing.assert_close(moved[moving], covariance @ design.T @ whitened(flat), atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(normal.covariance(), covariance[-size:, -size:])
    assert not moved[~moving].any()


def test_a_wrong_pair_has_no_say_and_sensors_apart_from_the_rest_get_no_arrival():
    times, pairs = (
        torch.tensor([0.0, 3, 1, 7, 4, 2, 9]).double(),
        torch.cat([torch.combinations(torch.arange(5)), torch.tensor([[5, 6]])]),
    )
    delays = times[pairs[:, 0]] - times[pairs[:, 1]]
    delays[3] += 10
    found = arrivals_from_pairs(delays[None], pairs, 7)[0]
    assert (found - found[0])[:5].tolist() == pytest.approx(times[:5].tolist(), abs=0.1)
    assert found[5:].isnan().all()
