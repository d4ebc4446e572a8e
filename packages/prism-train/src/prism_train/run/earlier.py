"""Continuing a run that began when the defaults or the formulas were others."""

import dataclasses

from prism_infer import PrismError
from prism_train.run.folder import RunFolder
from prism_train.settings.config import TrainConfig

# Part of a PRISM run's identity. Runs that lack it used advantages that were not the paper's.
FORMULAS = {"formulas": "arXiv 2607.29246v1"}


def with_recorded_update(config: TrainConfig) -> TrainConfig:
    """`config`, with the update of the run in its folder if it names none itself."""
    folder = RunFolder(config.output_dir)
    if config.method != "prism" or not folder.started:
        return config
    record = folder.record()
    recorded = record["config"]["update"] if record["identity"]["kind"] == "train" else None
    if recorded == "branch" and "formulas" not in record["identity"]:
        raise PrismError(
            f"the run in {folder.path} used update: branch, whose formulas have changed: they are now the paper's. "
            "It cannot be continued, so choose another output_dir. Its policy still loads, and eval, tune and distill "
            "still take the folder"
        )
    if recorded == "frontier" and config.update is None and not config.ablates_branch:
        return dataclasses.replace(config, update="frontier")
    return config
