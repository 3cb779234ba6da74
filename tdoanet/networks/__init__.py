"""Delay and position networks as plain torch modules, and the checkpoints that hold them."""

from tdoanet.networks.base import Assessment, Batch, DelayNetwork, Network
from tdoanet.networks.checkpoint import SHIPPED, load, save
from tdoanet.networks.chirp import ChirpNetwork
from tdoanet.networks.contract import import_networks
from tdoanet.networks.filter_bank import ChirpFilterBank
from tdoanet.networks.mlp import ChirpMLP
from tdoanet.networks.positions import PositionNetwork

__all__ = [
    "SHIPPED",
    "Assessment",
    "Batch",
    "ChirpFilterBank",
    "ChirpMLP",
    "ChirpNetwork",
    "DelayNetwork",
    "Network",
    "PositionNetwork",
    "import_networks",
    "load",
    "save",
]
