"""Data modules, and the Lightning module that trains every network."""

from tdoanet.training.chirps import ChirpDataModule
from tdoanet.training.module import OptimizerSettings, TrainingModule
from tdoanet.training.stream import StreamDataModule

__all__ = ["ChirpDataModule", "OptimizerSettings", "StreamDataModule", "TrainingModule"]
