"""Which rewards this user has named themselves. A run folder that names any other must not make us run it."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from prism_rewards.internal import BUILT_IN, is_model_id


def _mark_of(reference: Any) -> Path:
    """An empty file outside every run folder, named after the reference with its arguments."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "prism", "rewards", hashlib.sha256(json.dumps(reference, sort_keys=True).encode()).hexdigest())


def remember(references: Iterable[Any]) -> None:
    with suppress(OSError):  # with a read-only home, later commands ask
        for mark in (_mark_of(reference) for reference in references if reference and _runs_code(reference)):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_trusted(reference: Any) -> bool:
    return not _runs_code(reference) or os.path.exists(_mark_of(reference))


def _runs_code(reference: Any) -> bool:
    options = reference if isinstance(reference, Mapping) else {"use": reference}
    return bool(options.get("trust_remote_code")) or not (options["use"] in BUILT_IN or is_model_id(options["use"]))
