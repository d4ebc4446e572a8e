"""TensorBoard and W&B, for the length of one stretch of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from prism_infer.internal import derive_seed
from prism_train.ranks.cluster import Cluster
from prism_train.run.identity import RunIdentity
from prism_train.settings.config import TrainConfig

_VARIABLES = {"id": "WANDB_RUN_ID", "resume": "WANDB_RESUME", "name": "WANDB_NAME", "dir": "WANDB_DIR"}


@contextmanager
def tracking(
    cluster: Cluster, config: TrainConfig, identity: RunIdentity, started: datetime, done: int
) -> Iterator[None]:
    """W&B's own variables come before our defaults, and `run_name` before both."""
    path = Path(config.output_dir).resolve()
    run_id = f"{derive_seed(path.name, started, identity.tokens):x}"
    defaults = {"id": run_id, "resume": "allow", "name": path.name, "dir": str(path)}
    wandb = {name: os.environ.get(_VARIABLES[name]) or value for name, value in defaults.items()}
    options = {
        "tensorboard": {"purge_step": done + 1},
        "wandb": {**wandb, "name": config.run_name or wandb["name"], "config": dict(identity.settings)},
    }
    project = os.environ.get("WANDB_PROJECT") if "wandb" in config.trackers else None
    cluster.accelerator.init_trackers(project or "prism", init_kwargs=options)
    try:
        yield
    finally:
        for tracker in cluster.accelerator.trackers:  # not end_training, which would also end the process group
            tracker.finish()
