"""``tdoanet solve``: a table of arrival times or delays → positions."""

import logging
from argparse import Namespace
from typing import Any

import numpy as np
import torch

from tdoanet.cli.setting import Setting, check_plot, column_speed, on_device, read_device, read_setting, stated_speed
from tdoanet.cli.summary import Summary
from tdoanet.inputs import choose
from tdoanet.io import Arrivals, read_arrivals, read_sensors
from tdoanet.io.results import fix_rows
from tdoanet.io.writers import check_outputs, open_results
from tdoanet.solvers import METHODS, Fix, pool_noise, solve

log = logging.getLogger(__name__)

# On the globe, the local z of a known height depends on the position. Each pass cuts its error some thirtyfold.
HEIGHT_PASSES, HEIGHT_TOLERANCE = 5, 1e-3


def run(options: Namespace) -> None:
    check_outputs([options.output, options.plot], [options.table, options.sensors])
    check_plot(options.plot)
    choose(METHODS, options.method, "--method")
    device, stated = read_device(options.device), stated_speed(options)
    sensors = read_sensors(options.sensors, crs=options.crs) if options.sensors else None
    arrivals = read_arrivals(options.table, sensors, crs=options.crs, speed=stated is None)
    speed = np.asarray(stated or column_speed(arrivals.speed))
    setting = read_setting(options, arrivals.frame, arrivals.sensors).above_ground(speed)

    with open_results(options.output, setting.frame) as write:
        fix = _solve(arrivals, setting, speed, options, device)
        rows = fix_rows(fix, setting.frame, arrivals.names, arrivals.slots)
        rows.insert_column(0, arrivals.events.alias("event"))
        write(rows)
    summary = Summary()
    summary.add(rows)
    summary.report(from_recordings=False)
    if options.plot:
        from tdoanet.cli.pictures import draw_results

        # Sensors that move between events are drawn where they first stood.
        used, first = np.unique(arrivals.slots, return_index=True)
        placed = np.broadcast_to(setting.sensors, (*arrivals.slots.shape, setting.sensors.shape[-1]))
        coordinates = setting.frame.from_local(placed).reshape(arrivals.slots.size, -1)[first[used >= 0]]
        names = [arrivals.names[sensor] for sensor in used[used >= 0]]
        frame = setting.frame.centred_on(coordinates)
        draw_results(options.plot, rows, frame, names, frame.to_local(coordinates))


def _solve(arrivals: Arrivals, setting: Setting, speed: np.ndarray, options: Namespace, device: torch.device) -> Fix:
    height = setting.level()
    measured: dict[str, Any] = {
        "sensors": on_device(setting.sensors, device),
        "speed": on_device(speed, device),
        "arrivals": on_device(arrivals.times, device),
        "delays": on_device(arrivals.delays, device),
        "pairs": arrivals.pairs,
        "bounds": setting.box(device),
    }
    if options.std is not None:
        noise: dict[str, Any] = {"std": options.std}
    elif arrivals.std is not None:
        # A correlation peak's width knows nothing of wind or echoes, so it is only the least that the noise can be.
        noise = {"std": on_device(arrivals.std, device), "std_dof": None if arrivals.pairs is None else 0}
    else:
        noise = {} if options.no_pool else _pooled(arrivals, measured | {"height": on_device(height, device)})
    noise |= {"position_std": options.position_std or None, "clock_std": options.clock_std or None}

    for _ in range(HEIGHT_PASSES):
        fix = solve(**measured, **noise, height=on_device(height, device), method=options.method)
        level = setting.level(fix.position.cpu().numpy())
        if height is None or level is None or not (np.abs(level - height) > HEIGHT_TOLERANCE).any():
            break
        height = np.where(np.isfinite(level), level, height)
    return fix


def _pooled(arrivals: Arrivals, measured: dict[str, Any]) -> dict[str, Any]:
    ids = arrivals.slots[0] if arrivals.sensors.ndim == 2 else arrivals.slots.clip(0)
    pooled = pool_noise(**measured, ids=ids)
    if pooled is None:
        return {}
    offsets = ""
    if pooled.offset_std:
        worst = int(pooled.offsets.abs().argmax())
        offsets = (
            f" Each sensor's steady offset is taken off; the largest is {pooled.offsets[worst]:+.3g} s, "
            f"at {arrivals.names[worst]}."
        )
    log.info(
        f"The noise, pooled over the events, is {pooled.std:.3g} s.{offsets} --std or --no-pool turns pooling off."
    )
    return pooled.arguments(ids)
