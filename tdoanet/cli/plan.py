"""``tdoanet plan``: the best accuracy that an array could reach, at every point round it."""

import logging
from argparse import Namespace

import numpy as np
import polars as pl

from tdoanet.cli.setting import check_plot, column_speed, is_picture, on_device, read_device, read_setting, stated_speed
from tdoanet.io import read_sensors
from tdoanet.io.results import position_columns, spread_columns
from tdoanet.io.writers import GEOJSON_SUFFIXES, check_outputs, open_results
from tdoanet.solvers import cramer_rao_bound

log = logging.getLogger(__name__)

GRID_POINTS = 121  # along each side
MARGIN = 0.5  # of the array's width, mapped on every side of it
FLAT = 1e-3  # of its width: an array whose heights differ by less is flat
MAX_SENSORS = 2000


def run(options: Namespace) -> None:
    table, plot = options.output, options.plot
    if table and is_picture(table) and not plot:
        table, plot = None, table
    if table and table.suffix.lower() in GEOJSON_SUFFIXES:
        raise ValueError(f"Cannot write {table}: the bound's grid is written as .csv, and its map with --plot.")
    check_outputs([table, plot], [options.sensors])
    check_plot(plot)
    device, sensors = read_device(options.device), read_sensors(options.sensors, crs=options.crs)
    speed = stated_speed(options) or column_speed(sensors.speed)
    setting = read_setting(options, sensors.frame, sensors.positions)
    positions = setting.sensors
    width = np.ptp(positions[:, :2], axis=0).max()
    if not (width > 0 and len(positions) <= MAX_SENSORS):
        raise ValueError(f"{sensors.path} must hold from 2 to {MAX_SENSORS:,} sensors, in different places.")

    low, high = positions.min(0) - MARGIN * width, positions.max(0) + MARGIN * width
    low, high = (low, high) if setting.bounds is None else setting.bounds
    points = np.stack(np.meshgrid(*np.linspace(low[:2], high[:2], GRID_POINTS).T), -1)
    is_known = setting.height is not None
    if positions.shape[1] == 3:
        heights = sensors.frame.from_local(positions)[:, 2]
        height = heights.mean() if setting.height is None else setting.height
        is_known |= np.ptp(heights) < FLAT * width  # level with a flat array, height cannot be seen at all
        points = np.concatenate([points, setting.frame.level(points, height)[..., None]], -1)
        log.info(f"The source is put at a height of {height:.6g} m, taken as {'known' if is_known else 'unknown'}.")
    bound = cramer_rao_bound(
        on_device(positions, device),
        on_device(points, device),
        speed=speed,
        std=options.std,
        known_height=bool(is_known),
        position_std=options.position_std or None,
        clock_std=options.clock_std or None,
    )
    covariance = bound.cpu().numpy()
    error = np.sqrt(covariance[..., 0, 0] + covariance[..., 1, 1])
    is_among = ((points[..., :2] >= positions.min(0)[:2]) & (points[..., :2] <= positions.max(0)[:2])).all(-1)
    among = f", and {np.median(error[is_among]):.3g} m at a typical point among the sensors" if is_among.any() else ""
    log.info(f"The least possible horizontal error (RMS) is {error.min():.3g} m at the best point{among}.")

    if table or not plot:
        flat = points.reshape(-1, points.shape[-1])
        spread = spread_columns(setting.frame.upright(flat, covariance.reshape(len(flat), *covariance.shape[-2:])))
        rows = pl.DataFrame(position_columns(flat, setting.frame) | spread)
        with open_results(table) as write:
            write(rows.with_columns(error=(pl.col("std_x") ** 2 + pl.col("std_y") ** 2).sqrt().round_sig_figs(5)))
    if plot:
        from tdoanet.cli.pictures import draw_plan

        draw_plan(plot, setting.frame, sensors.names, positions, points, error)
