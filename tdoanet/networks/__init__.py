"""Delay networks as plain torch modules, and the checkpoints that hold them."""

from tdoanet.networks.base import Assessment, Batch, DelayNetwork
from tdoanet.networks.checkpoint import SHIPPED, load, save
from tdoanet.networks.chirp import ChirpNetwork
from tdoanet.networks.contract import import_networks
from tdoanet.networks.filter_bank import ChirpFilterBank
from tdoanet.networks.mlp import ChirpMLP

__all__ = [
    "SHIPPED",
    "Assessment",
    "Batch",
    "ChirpFilterBank",
    "ChirpMLP",
    "ChirpNetwork",
    "DelayNetwork",
    "import_networks",
    "load",
    "save",
]
