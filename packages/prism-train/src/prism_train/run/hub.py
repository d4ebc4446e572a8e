"""Uploading a finished run's policy, and nothing else of the run."""

from pathlib import Path

from huggingface_hub import HfApi

from prism_infer.internal import CONFIG, blame, read_config
from prism_train.settings.config import TrainConfig


def make_repository(config: TrainConfig) -> str:
    """Call it before training, so that a missing login shows then. -> its id."""
    name = config.hub_model_id or Path(config.output_dir).resolve().name
    with blame(f"cannot create {name!r} on the hub; run `hf auth login`, or leave push_to_hub out"):
        return str(HfApi().create_repo(name, private=config.hub_private_repo, exist_ok=True).repo_id)


def push(policy: Path, repository: str) -> None:
    config = read_config(policy)
    with blame(f"the policy is saved in {policy}, but its upload failed; run the same command again"):
        HfApi().upload_folder(
            repo_id=repository,
            folder_path=policy,
            allow_patterns=[CONFIG, *config.files],
            commit_message=f"Step {config.step}",
        )
