"""The prompts and rewards that a run folder remembers, for evaluating, tuning and distilling its policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset, disable_progress_bars

from prism_infer import PrismError, Sampling
from prism_infer.internal import Location, blame
from prism_train.data.prompts import Prompts
from prism_train.data.tables import read_file
from prism_train.run.folder import RunFolder

PROMPTS = "prompts.parquet"
EVAL_PROMPTS = "eval_prompts.parquet"

# Some runs of format 1 name a built-in reward by the module that then held it.
_BUILT_IN_MODULES = ("prism_rewards.choice", "prism_rewards.tools")


def save_prompts(path: Path, prompts: Prompts) -> None:
    disable_progress_bars()
    partial = path.with_name(f".{path.name}")
    with blame(f"cannot write {path}"):
        prompts.dataset.select(prompts.numbers).to_parquet(partial)
        partial.replace(path)


class SavedRun:
    """The run that `policy` came from, if it is a run folder or the policy inside one."""

    def __init__(self, policy: Location) -> None:
        path = Path(policy).expanduser().resolve()
        candidates = [path]
        if path.name == "policy":
            candidates += [path.parent, path.parent.parent.parent]  # RUN/policy, or RUN/checkpoints/step-N/policy
        self._folder = next((RunFolder(folder) for folder in candidates if (folder / "run.json").is_file()), None)
        self._record = self._folder.record() if self._folder else {}
        self.found = self._folder is not None

    def settings(self, *names: str) -> dict[str, Any]:
        return {name: self._record["config"][name] for name in names if self._record}

    def sampling(self, temperature: float | None, max_new_tokens: int | None, seed: int) -> Sampling:
        """At the run's temperature and length, unless others are given."""
        trained = self.settings("temperature", "max_completion_length")
        if temperature is None:
            temperature = trained.get("temperature", 1.0)
        if max_new_tokens is None:
            max_new_tokens = trained.get("max_completion_length", Sampling.max_new_tokens)
        return Sampling(temperature=temperature, max_new_tokens=max_new_tokens, seed=seed)

    def prompts(self, name: str = PROMPTS) -> Dataset | None:
        return read_file(self._folder.path / name) if self._folder and (self._folder.path / name).exists() else None

    def rewards(self) -> Mapping[str, Any]:
        """References for `load_reward`. Loading them runs the code that they name."""
        references: dict[str, Any] = self._record.get("rewards", {})
        if unnamed := [name for name, reference in references.items() if reference is None]:
            raise PrismError(
                f"the run's reward {unnamed[0]!r} was an object that cannot be imported; "
                "give the rewards as --reward name=file.py:function"
            )
        return {name: _current(reference) for name, reference in references.items()}


def _current(reference: str | Mapping[str, Any]) -> str | Mapping[str, Any]:
    if not isinstance(reference, str):
        return {**reference, "use": _current(reference["use"])}
    module, _, name = reference.rpartition(":")
    return name if module in _BUILT_IN_MODULES else reference
