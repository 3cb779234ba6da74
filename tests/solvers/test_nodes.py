"""Small arrays that stand apart, and tables of their bearings."""

import pytest
import torch

from tdoanet import Deployment, EventTable, Status, calibrate, cramer_rao_bound, solve, track
from tdoanet.model.nodes import turned
from tdoanet.solvers.joint.terms import NodeRows

SPEED, NOISE = 343.0, 3e-6
TETRAHEDRON = torch.tensor([[0, 0.1, -0.035], [0.087, -0.05, -0.035], [-0.087, -0.05, -0.035], [0, 0, 0.106]]).double()
CENTRES = torch.tensor([[0, 0, 2], [70, 5, 2], [30, 60, 3], [-10, 45, 2]]).double()
NODES = torch.arange(4).repeat_interleave(4)
STILL = {"speed": SPEED, "speed_std": 0, "wind_std": 0, "path_std": 0}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def placed(turns=0.0, centres=CENTRES):
    """The sensors, with each node turned clockwise by ``(..., nodes)`` degrees."""
    degrees = (torch.zeros(4) + turns)[..., NODES].double()
    arms = TETRAHEDRON.repeat(4, 1).expand(*degrees.shape, 3)
    return centres[..., NODES, :] + torch.from_numpy(turned(arms.numpy(), degrees.numpy()))


def heard(sources, sensors, clocks=0.0, noise=NOISE):
    times = (sources[:, None] - sensors).norm(dim=-1) / SPEED
    return times + (torch.zeros(4) + clocks)[..., NODES] + noise * torch.randn_like(times)


def scattered(count):
    return torch.rand(count, 3).double() * torch.tensor([50, 45, 8]) + torch.tensor([5, 8, 0])


def test_nodes_on_free_clocks_cross_their_bearings(device, assert_honest):
    sources = scattered(400)
    arrivals = heard(sources, placed(), 5 * torch.randn(400, 4)).to(device)
    fix = solve(placed().to(device), arrivals=arrivals, std=NOISE, nodes=NODES, clock_std=5, **STILL)
    assert fix.ok.double().mean() > 0.98
    assert_honest(fix.position.cpu() - sources, fix.covariance.cpu())
    bound = cramer_rao_bound(placed(), sources, std=NOISE, nodes=NODES, clock_std=5, **STILL)
    assert (fix.covariance.cpu()[:, 0, 0] / bound[:, 0, 0]).median() == pytest.approx(1, abs=0.1)


def test_tied_clocks_sharpen_the_position_and_a_wrong_compass_blurs_it(assert_honest):
    sources, errors = scattered(400), {}
    for name, clock, turn in ("free", 1.0, 0.0), ("tied", 2e-5, 0.0), ("turned", 1.0, 3.0):
        arrivals = heard(sources, placed(turn * torch.randn(400, 4)), clock * torch.randn(400, 4))
        fix = solve(placed(), arrivals=arrivals, std=NOISE, nodes=NODES, clock_std=clock, heading_std=turn, **STILL)
        assert_honest(fix.position - sources, fix.covariance, least=0.9)
        errors[name] = (fix.position - sources)[:, :2].norm(dim=1).nanmedian()
    assert 10 * errors["tied"] < errors["free"] < errors["turned"] / 2


def test_a_node_that_heard_another_sound_is_rejected_whole():
    sources = scattered(100)
    arrivals = heard(sources, placed(), torch.randn(100, 4))
    arrivals[:, 4:8] = heard(torch.tensor([[90.0, -40, 20]]).expand(100, 3), placed())[:, 4:8]
    fix = solve(placed(), arrivals=arrivals, std=NOISE, nodes=NODES, clock_std=1, **STILL)
    assert (fix.rejected == (NODES == 1)).all(1).double().mean() > 0.9
    assert (fix.position - sources)[fix.ok].norm(dim=1).max() < 3


def test_a_wrong_bearing_is_not_excused_by_a_source_at_its_node():
    sources = scattered(100) + torch.tensor([0, 0, 25])
    arrivals = heard(sources, placed())[:, :8]
    arrivals[:, :4] = heard(torch.tensor([[-90.0, -40, -60]]).expand(100, 3), placed())[:, :4]
    known = {"nodes": NODES[:8], "clock_std": 10, "position_std": 0.3, "speed": SPEED}
    assert not solve(placed()[:8], arrivals=arrivals, std=NOISE, std_dof=3, **known).ok.any()


def test_a_surface_rules_out_a_far_source_above_it():
    ship, frames = torch.tensor([[20.0, 110, 60]]).double().expand(200, 3), placed()[:8]
    arrivals = heard(ship, placed(), noise=4e-5)[:, :8]
    given = {"arrivals": arrivals, "std": 4e-5, "nodes": NODES[:8], "clock_std": 10, **STILL}
    below = [-torch.inf] * 3, [torch.inf, torch.inf, 60]
    far = [(solve(frames, **given, bounds=box).status == Status.DIRECTION_ONLY).sum() for box in (None, below)]
    assert far[1] < far[0] / 2


def test_bearings_give_honest_positions_and_a_source_behind_is_not_taken(assert_honest):
    sources, stations = scattered(500)[:, :2], CENTRES[:, :2]
    east, north = (sources[:, None] - stations).unbind(2)
    bearings = torch.atan2(east, north).rad2deg() + 2 * torch.randn(500, 4)
    fix = solve(EventTable.of_bearings(stations, bearings, bearing_std=2, speed=SPEED))
    assert_honest(fix.position - sources, fix.covariance, least=0.9)
    assert not solve(EventTable.of_bearings(stations[:2], bearings[:, :2] + 180, bearing_std=2, speed=SPEED)).ok.any()


def test_a_nodes_contrasts_are_orthonormal_and_blind_to_its_clock():
    nodes = torch.tensor([5, 5, 2, 5, 7, 7])
    rows = NodeRows.of(EventTable.of(torch.rand(6, 2), arrivals=torch.zeros(1, 6), speed=1, nodes=nodes))
    matrix = rows(torch.eye(6).double())
    contrasts = matrix[~rows.is_mean]
    torch.testing.assert_close(contrasts @ contrasts.T, torch.eye(3).double())
    torch.testing.assert_close(matrix @ nodes.double(), nodes.double() * rows.is_mean)


@pytest.mark.parametrize("clock", [0.0, 3.0])
def test_a_track_among_nodes_beats_its_fixes(clock, assert_honest):
    sent = torch.arange(150.0).double()
    path = torch.stack([30 + 20 * (sent / 30).cos(), 28 + 15 * (sent / 30).sin(), 6 + 0 * sent], 1)
    arrivals = heard(path, placed(), clock * torch.randn(4), 1e-5)
    known = Deployment.of(placed(), speed=SPEED, nodes=NODES, clock_std=clock)
    table = EventTable.of(known, arrivals=arrivals, times=sent)
    tracks, fix = track(table), solve(table)
    assert tracks.ok.all()
    assert tracks.track.unique().tolist() == [1]
    errors = tracks.position - path[tracks.event]
    assert errors.norm(dim=1).median() < (fix.position - path).norm(dim=1).nanmedian()
    assert_honest(errors, tracks.covariance, widest=100 if clock == 0 else 5)


@pytest.mark.parametrize(("heading_std", "turns"), [(3, [2.0, -4, 3, 1]), (None, [170.0, -100, 45, 80])])
def test_calibration_finds_one_clock_and_one_heading_for_each_node(heading_std, turns):
    sources, turns, clocks = scattered(80), torch.tensor(turns).double(), torch.tensor([0, 2.5, -0.7, 40])
    arrivals = 5 * torch.arange(80.0)[:, None] + heard(sources, placed(turns), clocks + 1e-4 * torch.randn(80, 4))
    found = calibrate(placed(), arrivals=arrivals, speed=SPEED, nodes=NODES, heading_std=heading_std, reference=0)
    assert ((found.turns - turns[NODES]).abs() < 4 * found.deployment.heading_std).all()
    assert found.deployment.heading_std.max() < 1
    assert found.clocks.offset(range(16), 200) == pytest.approx(clocks[NODES].numpy(), abs=1e-3)
    arms = found.deployment.sensors.view(4, 4, 3)
    torch.testing.assert_close(torch.cdist(arms, arms), torch.cdist(TETRAHEDRON, TETRAHEDRON).expand(4, 4, 4))
    assert (solve(found.deployment, arrivals=arrivals).position - sources)[:, :2].norm(dim=1).nanmedian() < 0.3


@pytest.mark.slow
def test_a_rough_survey_of_nodes_is_covered_after_calibration(assert_honest):
    errors, covariances = [], []
    for _ in range(8):
        sources, true = scattered(50), CENTRES + torch.randn(4, 3) * torch.tensor([1.5, 1.5, 0.2])
        times = heard(sources, placed(2 * torch.randn(4), true), torch.randn(4) + 2e-4 * torch.randn(50, 4))
        arrivals = 5 * torch.arange(50.0)[:, None] + times
        found = calibrate(placed(), arrivals=arrivals, speed=SPEED, nodes=NODES, heading_std=3)
        fix = solve(found.deployment, arrivals=arrivals)
        errors.append((fix.position - sources)[fix.ok])
        covariances.append(fix.covariance[fix.ok])
    assert_honest(torch.cat(errors), torch.cat(covariances), least=0.85, widest=2.5)


def test_nodes_that_no_event_ties_get_their_headings_from_known_sources():
    sources, turns = scattered(30), torch.tensor([40.0, -120, 0, 0]).double()
    times, pairs = heard(sources, placed(turns)), torch.tensor([[0, 1], [0, 2], [0, 3], [4, 5], [4, 6], [4, 7]])
    given = {"delays": times[:, pairs[:, 0]] - times[:, pairs[:, 1]], "pairs": pairs}
    found = calibrate(placed()[:8], **given, speed=SPEED, nodes=NODES[:8], sources=sources, position_std=0.1)
    assert found.turns[::4].tolist() == pytest.approx([40, -120], abs=0.5)
    assert found.undetermined["bearings"] == list(range(8))
    assert (solve(found.deployment, **given).position - sources).norm(dim=1).nanmedian() < 1


def test_a_jump_of_a_shared_clock_is_found_once():
    sensors, sources = torch.rand(8, 2).double() * 80, torch.rand(300, 1, 2).double() * 80
    sent, recorders = 10 * torch.arange(300.0).double()[:, None], torch.arange(8) // 2
    arrivals = sent + (sources - sensors).norm(dim=2) / SPEED + 5e-5 * torch.randn(300, 8) + recorders
    arrivals[170:, 4:6] -= 0.02
    found = calibrate(sensors, arrivals=arrivals, speed=SPEED, recorders=recorders, reference=0)
    assert [(jump.sensor, round(jump.size, 3)) for jump in found.jumps] == [(4, -0.02)]
    assert found.clocks.offset([4, 5], 2500).tolist() == pytest.approx([1.98] * 2, abs=1e-4)
