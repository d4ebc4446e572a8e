"""The prompts and rewards that a run folder remembers, for evaluating, tuning and distilling its policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset

from prism_infer import PrismError, Sampling
from prism_infer.internal import Location, blame, run_of, same_place_near
from prism_train.data.prompts import Prompts
from prism_train.data.readers import read_file
from prism_train.run.folder import PROMPTS, RunFolder
from prism_train.run.secrets import WITHHELD
from prism_train.run.trust import is_trusted

_OTHER_WAYS = "give the rewards with --recipe FILE, or as --reward name=file.py:function"

# Some runs of format 1 name a built-in reward by the module that then held it.
_BUILT_IN_MODULES = ("prism_rewards.choice", "prism_rewards.tools")


def save_prompts(path: Path, prompts: Prompts) -> None:
    partial = path.with_name(f".{path.name}")
    with blame(f"cannot write {path}"):
        pq.write_table(prompts.dataset.with_format("arrow")[prompts.numbers], partial)
        partial.replace(path)


class SavedRun:
    """The run that `policy` came from, if it is a run folder or the policy inside one."""

    def __init__(self, policy: Location) -> None:
        self._folder = RunFolder(path) if (path := run_of(policy)) else None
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

    def rewards(self, *, trusted: bool) -> Mapping[str, Any]:
        """References for `load_reward`, which runs the code that they name.

        Unless the user has said that the folder is `trusted`, they must have trained with these very references.
        """
        references = {}
        for name, reference in self._record.get("rewards", {}).items():
            if reference is None or WITHHELD in repr(reference):
                lost = "a secret or an object among its arguments" if reference else "no name by which to import it"
                raise PrismError(f"the run's reward {name!r} had {lost}; {_OTHER_WAYS}")
            now = self._where_now(_current(reference))
            if not (trusted or is_trusted(now)):
                raise PrismError(
                    f"the run's reward {name!r} is {now}, code that you have not trained with here. "
                    f"Pass --trust-remote-code to run it, or {_OTHER_WAYS}"
                )
            references[name] = now
        return references

    def _where_now(self, reference: Any) -> Any:
        """A file or a model that is gone may have moved with the run."""
        if not isinstance(reference, str):
            return {**reference, "use": self._where_now(reference["use"])}
        source, colon, name = reference.rpartition(":") if ":" in reference else (reference, "", "")
        if self._folder and Path(source).is_absolute() and not Path(source).exists():
            source = str(next(iter(same_place_near(Path(source), self._folder.path)), source))
        return source + colon + name


def _current(reference: str | Mapping[str, Any]) -> str | Mapping[str, Any]:
    if not isinstance(reference, str):
        return {**reference, "use": _current(reference["use"])}
    module, _, name = reference.rpartition(":")
    return name if module in _BUILT_IN_MODULES else reference
