"""Signals → positions: the joint search, several sources, and event detection."""

from tdoanet.localize.entry import likelihood_map, locate

__all__ = ["likelihood_map", "locate"]
