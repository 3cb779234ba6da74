"""Signals → positions: the joint search, several sources, and event detection."""

from tdoanet.localize.events import Event, detect_events, scan_events
from tdoanet.localize.locate import likelihood_map, locate

__all__ = ["Event", "detect_events", "likelihood_map", "locate", "scan_events"]
