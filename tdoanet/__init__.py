"""Find where a sound or radio signal came from: recordings → time delays → position.

The public names load on first use, so that the command line can answer ``--help`` without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdoanet import io, optim, pipeline, training
    from tdoanet.calibration import Calibration
    from tdoanet.calibration.calibrate import calibrate
    from tdoanet.estimators import Delays, estimate_delays
    from tdoanet.geometry import speed_of_sound
    from tdoanet.localize import Calls, Detections, locate_calls
    from tdoanet.localize.locate import locate
    from tdoanet.model import Deployment, Paths, Weather
    from tdoanet.networks import load
    from tdoanet.solvers import EventTable, Fix, Reason, Status, cramer_rao_bound, solve, solve_series
    from tdoanet.tracking import Tracker, Tracks, track

__all__ = [
    "Calibration",
    "Calls",
    "Delays",
    "Deployment",
    "Detections",
    "EventTable",
    "Fix",
    "Paths",
    "Reason",
    "Status",
    "Tracker",
    "Tracks",
    "Weather",
    "calibrate",
    "cramer_rao_bound",
    "estimate_delays",
    "io",
    "load",
    "locate",
    "locate_calls",
    "optim",
    "pipeline",
    "solve",
    "solve_series",
    "speed_of_sound",
    "track",
    "training",
]

_HOMES = {
    "calibration": ("Calibration", "calibrate"),
    "estimators": ("Delays", "estimate_delays"),
    "geometry": ("speed_of_sound",),
    "localize": ("Calls", "Detections", "locate", "locate_calls"),
    "model": ("Deployment", "Paths", "Weather"),
    "networks": ("load",),
    "solvers": ("EventTable", "Fix", "Reason", "Status", "cramer_rao_bound", "solve", "solve_series"),
    "tracking": ("Tracker", "Tracks", "track"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

# Once glibc has seen a block this large freed, it reuses smaller ones, whose pages each FFT would fault in again.
bytes(2**25 - 2**16)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tdoanet' has no attribute {name!r}")
    module = import_module(f"tdoanet.{_HOME_OF.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOME_OF else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
