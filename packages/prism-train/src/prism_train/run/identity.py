"""The one definition of "the same run". Resuming, distilling again and the benchmark's cache all ask it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from prism_train.settings.config import FREE, RL, WARM, TrainConfig, tagged


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    """All that decides what a step learns. How many steps there are is no part of it.

    Args:
        kind: train, distill or warm start.
        model, data, rewards: a fingerprint of each, as any JSON value.
        settings: `TrainConfig.resolved`. Those tagged FREE do not count.
        others: what else this kind of run depends on, such as a teacher's weights.
    """

    kind: str
    model: str
    model_revision: str | None
    data: Any
    rewards: Any = None
    ranks: int | None = None
    settings: Mapping[str, Any]
    others: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        """All but the settings, under the names that `run.json` and error messages use."""
        return {
            "kind": self.kind,
            "model": self.model,
            "model revision": self.model_revision,
            "data fingerprint": self.data,
            "rank count": self.ranks,
            **({} if self.rewards is None else {"reward names": self.rewards}),
            **self.others,
        }

    def record(self) -> dict[str, Any]:
        return {"identity": self.inputs(), "config": self.settings}

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """From the record of an earlier run, in words. If there are none, this run may continue it."""
        old, new = _deciding(earlier), _deciding(self.record())
        return [
            f"{name} was {old.get(name)!r} and is now {new.get(name)!r}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]

    @property
    def fingerprint(self) -> str:
        """Equal for two identities exactly when they have no differences."""
        deciding = {name: value for name, value in _deciding(self.record()).items() if value is not None}
        return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()


def _deciding(record: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is newer than the record counts as its default, which therefore must keep the old behaviour."""
    free = tagged(FREE)
    if record["identity"]["kind"] != "train":  # or a new default for RL would strand every warm start
        free |= tagged(RL) - tagged(WARM)
    defaults = {item.name: item.default for item in dataclasses.fields(TrainConfig) if item.name not in free}
    settings = {name: value for name, value in record["config"].items() if name not in free}
    return json.loads(json.dumps({**record["identity"], **defaults, **settings}, default=str))
