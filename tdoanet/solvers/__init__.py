"""Arrival times or pair delays → positions, with a covariance and a status."""

from tdoanet.solvers.bound import cramer_rao_bound
from tdoanet.solvers.descent import OPTIMIZERS
from tdoanet.solvers.events import EventTable
from tdoanet.solvers.fix import Fix, Reason, Status
from tdoanet.solvers.joint.pooling import PooledNoise, pool_noise
from tdoanet.solvers.series import solve_series
from tdoanet.solvers.solve import METHODS, solve

__all__ = [
    "METHODS",
    "OPTIMIZERS",
    "EventTable",
    "Fix",
    "PooledNoise",
    "Reason",
    "Status",
    "cramer_rao_bound",
    "pool_noise",
    "solve",
    "solve_series",
]
