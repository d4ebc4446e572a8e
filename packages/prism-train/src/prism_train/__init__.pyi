from .algorithms.algorithm import Algorithm as Algorithm, BranchedAlgorithm as BranchedAlgorithm
from .data.tables import load_table as load_table
from .jobs.distill import distill as distill
from .jobs.evaluate import Evaluation as Evaluation, evaluate as evaluate
from .jobs.train import Trainer as Trainer
from .jobs.tuning.calibrate import calibrate as calibrate
from .jobs.tuning.tune import tune as tune
from .jobs.warm_start import warm_start as warm_start
from .settings.config import TrainConfig as TrainConfig
