"""``tdoanet plan``: the best accuracy that an array could reach, at every point round it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet.inputs import positive
from tdoanet.io import Sensors, read_sensors
from tdoanet.io.results import position_columns, spread_columns
from tdoanet.io.tables import FilePath
from tdoanet.model import Deployment
from tdoanet.pipeline.output import PICTURE_SUFFIXES, Output, guarded
from tdoanet.pipeline.site import SiteOptions
from tdoanet.solvers import cramer_rao_bound
from tdoanet.solvers.candidates import FLAT

log = logging.getLogger(__name__)

GRID_POINTS = 121  # along each side
MARGIN = 0.5  # of the array's width, mapped on every side of it
MAX_SENSORS = 2000
PLACES = 48  # that moving sensors take up between them, along their paths


@guarded
def plan(
    sensors: FilePath,
    *,
    std: float,
    range: float | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    **site_options: Any,
) -> pl.DataFrame:
    """The Cramér-Rao bound on a grid, for an error of ``std`` seconds at the sensors within ``range`` metres."""
    if output and not plot and Path(output).suffix.lower() in PICTURE_SUFFIXES:
        output, plot = None, output
    out = Output.of(None if plot and str(output) == "-" else output, plot, collect)
    out.refuse_geojson("the bound is a grid, which --plot draws")
    options = SiteOptions(**site_options)
    survey = read_sensors(sensors, crs=options.crs)
    deployment = options.deployment(
        replace(survey.frame, is_map=False, is_depth=False), survey.positions, survey.speed, survey
    )
    shown, (deployment, pairs) = deployment.sensors.cpu().numpy(), _over_time(deployment, survey, options)
    frame, positions = survey.frame, deployment.sensors.cpu().numpy()
    width = np.ptp(positions[:, :2], axis=0).max()
    if not (width > 0 and len(positions) <= MAX_SENSORS):
        raise ValueError(f"{survey.path} must hold from 2 to {MAX_SENSORS:,} sensors, in different places.")

    low, high = positions.min(0) - MARGIN * width, positions.max(0) + MARGIN * width
    if deployment.low is not None and deployment.high is not None:
        low, high = deployment.low.cpu().numpy(), deployment.high.cpu().numpy()
    points = np.stack(np.meshgrid(*np.linspace(low[:2], high[:2], GRID_POINTS).T), -1)
    is_known = options.height is not None
    if deployment.dims == 3:
        heights = frame.from_local(positions)[:, 2]
        height = heights.mean() if options.height is None else options.height * frame.scales[2]
        is_known |= np.ptp(heights) < FLAT * width  # level with a flat array, height cannot be seen at all
        points = np.concatenate([points, frame.level(points, height)[..., None]], -1)
        log.info(f"The source is put at a height of {height:.6g} m, taken as {'known' if is_known else 'unknown'}.")
    noise: dict[str, Any] = {"std": std if pairs is None else std * 2**0.5, "pairs": pairs}
    if range is None:
        log.info("Every sensor is taken to hear every point. --range says how far the source is really heard.")
    else:
        is_deaf = np.linalg.norm(points[..., None, :] - positions, axis=-1) > positive(range, "--range", "metres")
        deployment = deployment.with_clock_errors(np.where(is_deaf, np.inf, 0))
    covariance = cramer_rao_bound(deployment.unbounded(), points, **noise, known_height=bool(is_known)).cpu().numpy()
    error = np.sqrt(covariance[..., 0, 0] + covariance[..., 1, 1])
    is_among = ((points[..., :2] >= positions.min(0)[:2]) & (points[..., :2] <= positions.max(0)[:2])).all(-1)
    among = np.median(error[is_among]) if is_among.any() else np.inf
    typical = f", and {among:.3g} m at a typical point among the sensors" * bool(np.isfinite(among))
    if np.isfinite(error).any():
        log.info(f"The least possible horizontal error (RMS) is {error.min():.3g} m at the best point{typical}.")
    if range is not None and is_among.any():
        log.info(f"Enough sensors hear {np.isfinite(error[is_among]).mean():.0%} of the area among them.")

    flat = points.reshape(-1, points.shape[-1])
    spread = spread_columns(frame.upright(flat, covariance.reshape(len(flat), *covariance.shape[-2:])))
    rows = pl.DataFrame(position_columns(flat, frame) | spread)
    with out.open(frame) as write:
        write(rows.with_columns(error=(pl.col("std_x") ** 2 + pl.col("std_y") ** 2).sqrt().round_sig_figs(5)))
    if out.plot:
        from tdoanet.pipeline.pictures import draw_plan

        draw_plan(out.plot, frame, survey.names, shown, points, error)
    return out.table


def _over_time(deployment: Deployment, survey: Sensors, options: SiteOptions) -> tuple[Deployment, torch.Tensor | None]:
    """In the log's usual weather. Sensors that move are repeated along their paths, with the pairs of each instant."""
    if options.logged:
        speed, wind = (log and np.median(log.values, 0) for log in (options.logged.log.speed, options.logged.log.wind))
        deployment = Deployment.of(deployment, speed=None if speed is None else speed[0], wind=wind)
    if not survey.paths or (count := deployment.count) < 2:
        return deployment, None
    instants = max(PLACES // count, 2)
    log.info(f"The source is taken to stay still, and to be heard at {instants} even steps along the sensors' paths.")
    instant, sensor = torch.cartesian_prod(torch.arange(instants), torch.arange(count)).T.contiguous()
    times = np.linspace(*survey.paths.log.span, instants)[instant.numpy()]
    passing = replace(deployment, paths=survey.paths.log).at(times, sensor)
    if passing.nodes is not None:
        passing = replace(passing, recorders=passing.nodes, nodes=passing.nodes * instants + instant.to(passing.nodes))
    later = sensor.nonzero()[:, 0]
    return passing, torch.stack([later - sensor[later], later], 1)
