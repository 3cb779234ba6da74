"""Many events → a better `Deployment`: its clocks, its survey and its speed."""

from tdoanet.calibration.calibrate import calibrate
from tdoanet.calibration.report import Calibration, Jump

__all__ = ["Calibration", "Jump", "calibrate"]
