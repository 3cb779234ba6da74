"""A `PositionNetwork` as the method: its posterior gives the position and the covariance, and plain pairs check it.

A network answers even for silence, and may be sure of a place only because its training never showed another. So the
classical fix of the same window says whether there is a source at all, and objects if it is sure of another place.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.estimators.checks import relative_band
from tdoanet.localize.fit import Located, imprecise
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import best_places
from tdoanet.localize.measurement import Estimator
from tdoanet.localize.parts import joined_likelihoods
from tdoanet.networks import PositionNetwork
from tdoanet.networks.contract import as_network, evaluating
from tdoanet.networks.positions import as_heard, open_room, scorer
from tdoanet.networks.posterior import BASIN, CHAINS, Modes, Scorer, find_modes, surroundings
from tdoanet.solvers import Reason, Status
from tdoanet.solvers.covariance import angle_errors
from tdoanet.solvers.fix import decide, has_position, status_of
from tdoanet.solvers.noise import ELLIPSE_SCALE, RISK

SHARP_DIRECTION = 15.0  # degrees of standard deviation in azimuth, within which a vague place still has a direction


def network_map(signals: Tensor, estimator: Estimator, geometry: Geometry, points: Tensor) -> Tensor:
    """The logits of ``(..., dims)`` points, for one window."""
    with evaluating(estimator.model):
        return _scorer(signals, estimator, geometry)(_in_three(points).view(1, -1, 3)).view(points.shape[:-1])


def by_network(plain: Located, signals: Tensor, estimator: Estimator, geometry: Geometry) -> tuple[Located, Tensor]:
    """Fixes in place of the ``plain`` ones, and the ``(rows, sensors)`` travel times that they imply."""
    count, dims = len(plain) // len(signals), geometry.deployment.dims
    fixed = plain.position.detach().view(-1, count, dims)
    with torch.no_grad():
        hints = best_places(*joined_likelihoods(estimator.parts(signals, geometry), geometry), CHAINS)[0]
        hints = torch.cat([hints, fixed.where(fixed.isfinite(), hints[:, :1])], 1)
    box, is_open = _region(geometry)
    network = as_network(estimator.model)
    assert isinstance(network, PositionNetwork)
    with evaluating(network):
        found = [
            find_modes(_scorer(signals[row], estimator, geometry[row]), box[row], network.resolution, count, places)
            for index, places in enumerate(_in_three(hints).split(1))
            for row in [slice(index, index + 1)]
        ]
    modes = Modes(*(torch.cat(field).flatten(0, 1) for field in zip(*found, strict=True)))
    window = torch.arange(len(signals), device=signals.device).repeat_interleave(count)
    geometry, box, is_open = geometry[window], box[window], is_open[window]
    position, covariance = modes.position[:, :dims], modes.covariance[:, :dims, :dims]

    # Whichever of the window's plain fixes is this source's lends it its arrivals and residuals.
    gaps = (position[:, None] - fixed[window]).detach().norm(dim=-1)
    gap, nearest = gaps.nan_to_num(math.inf).min(1)
    first, plain = plain[window * count], plain[window * count + nearest]
    agrees = gap.square() < BASIN**2 * (covariance + plain.covariance).detach().diagonal(0, 1, 2).amax(1)
    # The network takes the deployment as exact. The plain fix knows the errors of its survey, clocks and medium.
    stated = (geometry.stated_error * geometry.speed)[:, None, None].square() * torch.eye(dims).to(covariance)
    covariance = covariance + plain.covariance.where((plain.ok & agrees)[:, None, None], stated)
    heading = position - geometry.centre
    azimuth_std, elevation_std = angle_errors(heading.detach().T, covariance.detach().permute(1, 2, 0))
    fix = replace(plain, position=position, covariance=covariance, direction=functional.normalize(heading, dim=-1))

    is_vague, further = imprecise(fix, geometry)
    reach = ELLIPSE_SCALE * modes.covariance.diagonal(0, 1, 2).sqrt()[:, None]
    is_cut = (((modes.position[:, None] - box).abs() < reach) & is_open).flatten(1).any(1)
    is_far = is_cut | (is_vague & (heading.norm(dim=-1) > geometry.size)) | (first.status == Status.DIRECTION_ONLY)
    turn = (fix.direction * first.direction).sum(-1).clamp(-1, 1).acos().rad2deg()
    is_turned = (first.status == Status.DIRECTION_ONLY) & first.alternative_azimuth.isnan()
    is_turned &= turn > BASIN * azimuth_std.hypot(first.azimuth_std).hypot(elevation_std.nan_to_num())
    is_contested, has_rival = (count == 1) & ((plain.ok & ~agrees) | is_turned), modes.other_probability > RISK
    reason = decide(
        first.reason * (first.reason >= Reason.COMMON_MODE.value),
        imprecise=is_vague | is_cut,
        other_peaks=has_rival | is_contested,
        far_source=is_far & (azimuth_std < SHARP_DIRECTION) & ~is_contested,
    )
    status = status_of(reason)
    rival = modes.second_mode[:, :dims].where(has_rival[:, None], further.where(is_vague[:, None], math.nan))
    rival = plain.position.where(is_contested[:, None], rival).detach()
    is_placed, is_heard, kept = has_position(status)[:, None], status != Status.UNDERDETERMINED, agrees[:, None]
    fix = replace(
        fix,
        position=position.where(is_placed, math.nan),
        covariance=covariance.where(is_placed[..., None], math.nan),
        direction=fix.direction.where(is_heard[:, None], math.nan),
        alternative=rival.where((status == Status.AMBIGUOUS)[:, None], math.nan),
        reason=reason,
        time=torch.zeros_like(gap).where(is_heard, math.nan),
        azimuth_std=azimuth_std.where(is_heard, math.nan),
        elevation_std=elevation_std.where(is_heard, math.nan),
        alternative_azimuth=plain.alternative_azimuth.where(status == Status.DIRECTION_ONLY, math.nan),
        **{name: getattr(plain, name).where(kept, math.nan) for name in ("residuals", "arrivals")},
        **{name: getattr(plain, name) & kept for name in ("inliers", "rejected")},
        noise=plain.noise.where(agrees, math.nan),
        spare=plain.spare * agrees,
    )
    return fix, geometry.deployment.arrivals(position).detach()


def _scorer(signals: Tensor, estimator: Estimator, geometry: Geometry) -> Scorer:
    """For one window."""
    network, deployment = as_network(estimator.model), geometry.deployment
    if signals.is_complex():
        raise ValueError("A network takes real signals, got complex ones. Use 'auto' or 'ncc' for IQ.")
    rate, band = estimator.sample_rate, relative_band(estimator.band, estimator.sample_rate, False)
    heard = as_heard(
        signals.nan_to_num(0, 0, 0), rate, float(geometry.speed), network.valid_input()["sample_rate"], band
    )
    score = scorer(estimator.model, heard, _in_three(deployment.sensors), deployment.room)

    def checked(points: Tensor) -> Tensor:
        if not (logits := score(points)).isfinite().all():
            name = type(network).__name__
            raise ValueError(f"{name}.forward gave NaN or infinity. Add a small number to what it divides by.")
        return logits

    return checked


def _region(geometry: Geometry) -> tuple[Tensor, Tensor]:
    """The ``(batch, 2, 3)`` corners to search, and which of their sides the deployment leaves open."""
    deployment, sensors = geometry.deployment, _in_three(geometry.sensors)
    bounds = open_room(sensors).clone()
    if deployment.low is not None and deployment.high is not None:
        bounds[:, 0, : deployment.dims], bounds[:, 1, : deployment.dims] = deployment.low, deployment.high
    if deployment.dims == 2 or deployment.height is not None:
        bounds[..., 2] = 0 if deployment.height is None else deployment.height[:, None]
    return surroundings(sensors, bounds.detach()), bounds.isinf()


def _in_three(points: Tensor) -> Tensor:
    return functional.pad(points, (0, 3 - points.shape[-1]))
