"""Data and rewards in, a trained policy out."""

from prism_train.config import TrainConfig
from prism_train.distill import distill
from prism_train.tables import load_table
from prism_train.trainer import Trainer
from prism_train.warm_start import warm_start

__all__ = ["TrainConfig", "Trainer", "distill", "load_table", "warm_start"]
