"""Signals → positions: the joint search, several sources, and event detection."""

from tdoanet.localize.entry import likelihood_map, locate
from tdoanet.localize.events import Event, detect_events, scan_events

__all__ = ["Event", "detect_events", "likelihood_map", "locate", "scan_events"]
