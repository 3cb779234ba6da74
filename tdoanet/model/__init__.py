"""What is known of the world, with its errors: the sensors and their clocks, the medium, and where sources may be."""

from tdoanet.model.clocks import Clocks
from tdoanet.model.deployment import Deployment, Knowledge

__all__ = ["Clocks", "Deployment", "Knowledge"]
