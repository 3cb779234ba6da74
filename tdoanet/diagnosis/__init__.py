"""What is wrong with a deployment, and with which sensor: from its events, and from its channels."""

from tdoanet.diagnosis.events import diagnose, screened
from tdoanet.diagnosis.findings import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding", "diagnose", "screened"]
