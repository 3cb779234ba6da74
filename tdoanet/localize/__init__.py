"""Signals → positions: conditioning, the joint search, several sources, and finding and labelling the sounds."""

from tdoanet.localize.events import Event, detect_events, scan_events
from tdoanet.localize.labels import Detections
from tdoanet.localize.locate import likelihood_map, locate
from tdoanet.localize.locator import Calls
from tdoanet.localize.survey import locate_calls

__all__ = ["Calls", "Detections", "Event", "detect_events", "likelihood_map", "locate", "locate_calls", "scan_events"]
