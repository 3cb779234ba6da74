"""Signals → delays."""

from tdoanet.estimators.estimate import METHODS, Delays, estimate_delays

__all__ = ["METHODS", "Delays", "estimate_delays"]
