"""Many measurements → paths."""

from tdoanet.tracking.offline import track
from tdoanet.tracking.stream import Tracker
from tdoanet.tracking.tracks import Tracks

__all__ = ["Tracker", "Tracks", "track"]
