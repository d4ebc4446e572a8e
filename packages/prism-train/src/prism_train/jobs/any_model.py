"""Loading whatever a user names: a run, a policy or a plain model."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from prism_infer import Policy
from prism_infer.internal import CONFIG, Location, blame


def is_policy(source: Location) -> bool:
    """Whether a folder or a hub id is a run or a policy, and not a plain model."""
    if (folder := Path(source).expanduser()).is_dir():
        return (folder / "run.json").exists() or (folder / CONFIG).exists()
    with blame(f"cannot load {str(source)!r} (a folder or a hub id)"):
        return bool(cached_file(source, CONFIG, _raise_exceptions_for_missing_entries=False))


def load_any(source: Location, *, base_model: Location | None = None, **options: Any) -> Policy:
    if is_policy(source):
        return Policy.from_pretrained(source, base_model=base_model, **options)
    return Policy.from_base(source, **options)
