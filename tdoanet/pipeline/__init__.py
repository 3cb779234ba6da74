"""Files → tables. Each command is one function, which takes its inputs first and its flags as keywords.

Each returns the command's table as a polars ``DataFrame``. ``output`` also writes it, to standard output if it is "-".
With ``collect=False`` the rows are only written, so that a long run's memory stays flat. Messages go to the logger
``tdoanet``.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdoanet.pipeline.calibrate_sensors import calibrate as calibrate
    from tdoanet.pipeline.check_deployment import check as check
    from tdoanet.pipeline.extract_sounds import extract as extract
    from tdoanet.pipeline.group_rows import group as group
    from tdoanet.pipeline.locate_recordings import locate as locate
    from tdoanet.pipeline.pair_delays import delays as delays
    from tdoanet.pipeline.plan_array import plan as plan
    from tdoanet.pipeline.solve_table import solve as solve
    from tdoanet.pipeline.track_sources import track as track
    from tdoanet.pipeline.write_scene import simulate as simulate

# Each function loads on first use, so that a command imports only what it runs.
_HOMES = {
    "calibrate": "calibrate_sensors",
    "check": "check_deployment",
    "delays": "pair_delays",
    "extract": "extract_sounds",
    "group": "group_rows",
    "locate": "locate_recordings",
    "plan": "plan_array",
    "simulate": "write_scene",
    "solve": "solve_table",
    "track": "track_sources",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
