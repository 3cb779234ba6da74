"""Signals → delays."""

from tdoanet.estimators.delays import Delays
from tdoanet.estimators.estimate import METHODS, estimate_delays

__all__ = ["METHODS", "Delays", "estimate_delays"]
