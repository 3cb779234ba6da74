"""What is known of the world, with its errors: the sensors and their clocks, the medium, and where sources may be."""

from tdoanet.model.clocks import Clocks
from tdoanet.model.deployment import Deployment, Knowledge
from tdoanet.model.logs import Paths, Weather

__all__ = ["Clocks", "Deployment", "Knowledge", "Paths", "Weather"]
