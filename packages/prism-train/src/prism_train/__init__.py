"""Data and rewards in, a trained policy out."""

from prism_train.data.tables import load_table
from prism_train.jobs.distill import distill
from prism_train.jobs.train import Trainer
from prism_train.jobs.warm_start import warm_start
from prism_train.settings.config import TrainConfig

__all__ = ["TrainConfig", "Trainer", "distill", "load_table", "warm_start"]
