"""`run.json`: deciding whether a run may continue another, and keeping what each stretch of it used."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from prism_infer import PrismError
from prism_train.data.prompts import Prompts
from prism_train.run.earlier import changed_references, migrated
from prism_train.run.folder import FORMAT_VERSION, RunFolder
from prism_train.run.identity import RunIdentity
from prism_train.run.secrets import without_secrets

_USED = ("identity", "rewards", "definitions")


def start_time(folder: RunFolder) -> datetime:
    """A run renders its prompts as of its first day, since some chat templates print the date."""
    recorded = folder.record().get("started") if folder.started else None
    return datetime.fromisoformat(recorded) if recorded else datetime.now().replace(microsecond=0)


def next_record(
    folder: RunFolder, step: int, identity: RunIdentity, rewards: Mapping[str, Any], prompts: Prompts, started: datetime
) -> dict[str, Any]:
    """The record with which to go on from `step`. Another run's folder is refused."""
    fields = {"format_version": FORMAT_VERSION, "started": started.isoformat(), "rewards": rewards, **identity.record()}
    record: dict[str, Any] = json.loads(json.dumps(fields, default=str))
    if not folder.started:
        return record | {"earlier": []}
    stored = folder.record()
    earlier = migrated(stored, record, folder, prompts) if stored["format_version"] == 1 else stored
    if differences := identity.differences(earlier):
        raise PrismError(
            f"{folder.path} holds a different run: {'; '.join(differences)}. Choose another output_dir. "
            f"To go on from this run's weights with other settings, set model: {folder.path} there"
        )
    changes = identity.changed_definitions(earlier) if "definitions" in stored else changed_references(stored, rewards)
    if changes and not identity.settings["allow_changed_rewards"]:
        raise PrismError(
            f"the run in {folder.path} used other code or arguments: {'; '.join(changes)}. "
            "Set allow_changed_rewards: true to go on with the new ones, or choose another output_dir"
        )
    if step > (max_steps := identity.settings["max_steps"]):
        raise PrismError(f"the run in {folder.path} is at step {step}, past max_steps={max_steps}")
    history = stored.get("earlier", [])
    if step and any(stored.get(name) != record[name] for name in _USED):
        used = {name: stored.get(name) for name in _USED} | {"rewards": without_secrets(stored["rewards"])}
        history = [*history, {"until_step": step, **used}]
    return record | {"earlier": history}
