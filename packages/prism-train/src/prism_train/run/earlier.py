"""Continuing a run that began when the format, the defaults or the formulas were others."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from prism_infer import PrismError
from prism_train.data.prompts import Prompts
from prism_train.data.readers import read_file
from prism_train.run.folder import PROMPTS, RunFolder
from prism_train.run.identity import PROMPT_TOKENS
from prism_train.run.secrets import without_secrets
from prism_train.settings.config import TrainConfig

logger = logging.getLogger("prism")

# Part of a PRISM run's identity. Runs that lack it used advantages that were not the paper's.
FORMULAS = {"formulas": "arXiv 2607.29246v1"}


def with_recorded_defaults(config: TrainConfig) -> TrainConfig:
    """`config`, with the settings whose defaults have changed as the run in its folder has them."""
    folder = RunFolder(config.output_dir)
    folder.check_ours()
    if not folder.started:
        return config
    record = folder.record()
    if record["config"].get("tools_column") is None and config.tools_column == TrainConfig.tools_column:
        config = dataclasses.replace(config, tools_column=None)
    if config.method != "prism":
        return config
    recorded = record["config"]["update"] if record["identity"]["kind"] == "train" else None
    if recorded == "branch" and not FORMULAS.keys() & record["identity"].keys():
        raise PrismError(
            f"the run in {folder.path} used update: branch, whose formulas have changed: they are now the paper's. "
            "It cannot be continued, so choose another output_dir. Its policy still loads, and eval, tune and distill "
            "still take the folder"
        )
    if recorded == "frontier" and config.update is None and not config.ablates_branch:
        return dataclasses.replace(config, update="frontier")
    return config


def migrated(stored: Mapping[str, Any], new: Mapping[str, Any], folder: RunFolder, prompts: Prompts) -> dict[str, Any]:
    """A record of format 1 as one of format 2. What it did not record is taken to be as the `new` record has it."""
    old, now = dict(stored["identity"]), new["identity"]
    was = Path(old["model"])
    if old["model"] == now["model"] or (was.is_absolute() and not was.exists() and was.name == Path(now["model"]).name):
        old |= {name: now[name] for name in ("model", "model weights", "model config")}
    old[PROMPT_TOKENS] = now[PROMPT_TOKENS]
    if old["data fingerprint"] != now["data fingerprint"] and _is_retyped(folder, prompts):
        logger.warning("Values of the data that this run's release had changed now reach the rewards as written.")
        old["data fingerprint"] = now["data fingerprint"]
    return {**stored, "identity": old, "config": {"tools_column": None} | stored["config"]}


def changed_references(stored: Mapping[str, Any], rewards: Mapping[str, Any]) -> list[str]:
    """All that format 1 knows of its rewards is their names and arguments."""

    def plain(reference: Any) -> dict[str, Any]:
        options = dict(reference) if isinstance(reference, Mapping) else {"use": reference}
        return dict(without_secrets(options | {"use": Path(options["use"].rpartition(":")[2]).name}))

    pairs = [(name, stored["rewards"].get(name), reference) for name, reference in rewards.items()]
    return [
        f"reward {name!r} was {plain(old)} and is now {plain(new)}"
        for name, old, new in pairs
        if old and new and plain(old) != plain(new)
    ]


def _is_retyped(folder: RunFolder, prompts: Prompts) -> bool:
    """Whether the run's copy of its data is these rows, but for what its reader did to their values."""
    # A warm start has no copy of its own.
    copies = [copy for place in (folder.path, folder.path.parent) if (copy := place / PROMPTS).exists()]
    if not copies or len(old := read_file(copies[0])) != len(prompts.numbers):
        return False
    return all(_loosely(row) == _loosely(prompts.row(number)) for row, number in zip(old, prompts.numbers, strict=True))


def _loosely(value: Any) -> Any:
    if isinstance(value, dict):
        return {name.strip(): item for name, given in value.items() if (item := _loosely(given)) is not None}
    if isinstance(value, list):
        return list(map(_loosely, value))
    if isinstance(value, str):
        with suppress(ValueError):
            return _loosely(float(value))
        with suppress(ValueError):
            return _loosely(json.loads(value.lower() if value.lower() in ("true", "false") else value))
        return value.strip() or None
    return f"{round(value, 9):.6g}" if isinstance(value, int | float) else value
