"""Arrival times or pair delays → positions, with a covariance and a status."""

from tdoanet.solvers.bound import cramer_rao_bound
from tdoanet.solvers.descent import OPTIMIZERS
from tdoanet.solvers.entry import METHODS, solve
from tdoanet.solvers.fix import Fix, Status
from tdoanet.solvers.pooling import PooledNoise, pool_noise

__all__ = ["METHODS", "OPTIMIZERS", "Fix", "PooledNoise", "Status", "cramer_rao_bound", "pool_noise", "solve"]
