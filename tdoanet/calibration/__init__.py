"""Many events → a better `Deployment`: its clocks, its survey and its speed."""

from tdoanet.calibration.calibrate import calibrate
from tdoanet.calibration.jumps import Jump
from tdoanet.calibration.report import Calibration

__all__ = ["Calibration", "Jump", "calibrate"]
