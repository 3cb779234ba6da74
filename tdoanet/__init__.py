"""Find where a sound or radio signal came from: recordings → time delays → position.

The public names load on first use, so that the command line can answer ``--help`` without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdoanet import io, optim, pipeline, training
    from tdoanet.calibration import Calibration, calibrate
    from tdoanet.estimators import Delays, estimate_delays
    from tdoanet.geometry import speed_of_sound
    from tdoanet.localize.locate import locate
    from tdoanet.model import Deployment
    from tdoanet.networks import load
    from tdoanet.solvers import Fix, Reason, Status, cramer_rao_bound, solve
    from tdoanet.tracking import Tracker, Tracks, track

__all__ = [
    "Calibration",
    "Delays",
    "Deployment",
    "Fix",
    "Reason",
    "Status",
    "Tracker",
    "Tracks",
    "calibrate",
    "cramer_rao_bound",
    "estimate_delays",
    "io",
    "load",
    "locate",
    "optim",
    "pipeline",
    "solve",
    "speed_of_sound",
    "track",
    "training",
]

_HOMES = {
    "Calibration": "calibration",
    "calibrate": "calibration",
    "Delays": "estimators",
    "estimate_delays": "estimators",
    "speed_of_sound": "geometry",
    "locate": "localize",
    "load": "networks",
    "Deployment": "model",
    "Fix": "solvers",
    "Reason": "solvers",
    "Status": "solvers",
    "cramer_rao_bound": "solvers",
    "solve": "solvers",
    "Tracker": "tracking",
    "Tracks": "tracking",
    "track": "tracking",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tdoanet' has no attribute {name!r}")
    value = (
        getattr(import_module(f"tdoanet.{_HOMES[name]}"), name) if name in _HOMES else import_module(f"tdoanet.{name}")
    )
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
