"""The one definition of "the same run". Resuming, distilling again and the benchmark's cache all ask it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prism_train.settings.config import FREE, RL, WARM, TrainConfig, tagged

_INCIDENTAL = ("transformers_version", "_name_or_path")
PROMPT_TOKENS = "prompt tokens (from the data, the tokenizer and its chat template)"


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    """All that decides what a step learns. How many steps there are counts only if the rate decays.

    Args:
        kind: train, distill or warm start.
        model, data, rewards: a fingerprint of each, as any JSON value.
        weights, model_config: of a local model, which is then known by these and not by its path.
        tokens: a fingerprint of the encoded prompts.
        definitions: `definition_of` each reward, and of the user's own algorithm.
        settings: `TrainConfig.resolved`. Those tagged FREE do not count.
        others: what else this kind of run depends on, such as a teacher's weights.
    """

    kind: str
    model: str
    model_revision: str | None
    weights: str | None = None
    model_config: str | None = None
    data: Any
    tokens: str | None = None
    rewards: Any = None
    definitions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    ranks: int | None = None
    settings: Mapping[str, Any]
    others: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        """All but the settings, under the names that `run.json` and error messages use."""
        return {
            "kind": self.kind,
            "model": self.model,
            "model revision": self.model_revision,
            "model weights": self.weights,
            "model config": self.model_config,
            "data fingerprint": self.data,
            PROMPT_TOKENS: self.tokens,
            "rank count": self.ranks,
            **({} if self.rewards is None else {"reward names": self.rewards}),
            **self.others,
        }

    def record(self) -> dict[str, Any]:
        return {"identity": self.inputs(), "definitions": self.definitions, "config": self.settings}

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """From the record of an earlier run, in words, apart from the definitions."""
        return _in_words(_deciding(earlier), _deciding(self.record()))

    def changed_definitions(self, earlier: Mapping[str, Any]) -> list[str]:
        old, new = earlier["definitions"], _as_saved(self.definitions)
        return [f"in {name}, {change}" for name in new if name in old for change in _in_words(old[name], new[name])]

    @property
    def fingerprint(self) -> str:
        """Equal for two identities exactly when they have no differences."""
        deciding = {name: value for name, value in _deciding(self.record()).items() if value is not None}
        deciding |= self.definitions
        return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()


def config_fingerprint(model: str) -> str | None:
    """Of a local model's config.json, whichever version of transformers wrote it."""
    if not (file := Path(model, "config.json")).is_file():
        return None
    fields = {name: value for name, value in json.loads(file.read_bytes()).items() if name not in _INCIDENTAL}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def _in_words(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changed = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return [f"{name} was {old.get(name)!r} and is now {new.get(name)!r}" for name in changed]


def _as_saved(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _deciding(record: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is newer than the record counts as its default, which therefore must keep the old behaviour."""
    free = tagged(FREE)
    if record["identity"]["kind"] != "train":  # or a new default for RL would strand every warm start
        free |= tagged(RL) - tagged(WARM)
    defaults = {item.name: item.default for item in dataclasses.fields(TrainConfig) if item.name not in free}
    settings = {name: value for name, value in record["config"].items() if name not in free}
    deciding: dict[str, Any] = _as_saved({**record["identity"], **defaults, **settings})
    del deciding["warmup_ratio"]  # `warmup_steps` has what it comes to
    if deciding.get("model weights"):
        del deciding["model"]
    if (schedule := deciding["lr_scheduler_type"]) in ("linear", "cosine"):
        deciding[f"max_steps, the length of the {schedule} schedule,"] = record["config"]["max_steps"]
    return deciding
