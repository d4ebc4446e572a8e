"""The prompts and rewards that a run folder remembers, for tuning and distillation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset, disable_progress_bars

from prism_infer.errors import PrismError, blame
from prism_infer.model.loading import Location
from prism_train.data.prompts import Prompts
from prism_train.data.tables import read_file
from prism_train.run.folder import RunFolder

PROMPTS = "prompts.parquet"
EVAL_PROMPTS = "eval_prompts.parquet"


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
        candidates = [path, *(path.parents[:3:2] if path.name == "policy" else ())]
        self._folder = next((RunFolder(folder) for folder in candidates if (folder / "run.json").is_file()), None)
        self._record = self._folder.record() if self._folder else {}

    def settings(self, *names: str) -> dict[str, Any]:
        return {name: self._record["config"][name] for name in names if self._record}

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
        return references
