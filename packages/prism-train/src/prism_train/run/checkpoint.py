"""What a checkpoint holds: `policy/`, the backend's files, and `offsets.pt` with all the rest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from prism_train.learner.learner import Learner
from prism_train.ranks.cluster import Cluster


def save_checkpoint(
    folder: Path, step: int, learner: Learner, algorithm_state: Mapping[str, Any], cluster: Cluster, *, merge: bool
) -> None:
    """Every rank calls this."""
    learner.save_policy(folder / "policy", step, merge=merge)
    learner.backend.save(folder)
    if cluster.is_main:
        torch.save(learner.offsets.state_dict() | {"memory": dict(algorithm_state)}, folder / "offsets.pt")


def load_checkpoint(folder: Path, learner: Learner) -> Mapping[str, Any]:
    """Restores the learner, and returns the algorithm's state."""
    learner.backend.load(folder)
    state = torch.load(folder / "offsets.pt", map_location="cpu", weights_only=True)
    learner.offsets.load_state_dict(state)
    return state["memory"]
