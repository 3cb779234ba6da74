"""Many measurements → paths."""

from tdoanet.tracking.stream import Tracker
from tdoanet.tracking.track import track
from tdoanet.tracking.tracks import Tracks

__all__ = ["Tracker", "Tracks", "track"]
