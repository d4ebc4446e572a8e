"""Fingerprints of what lies behind the names in a cell: code, models, files and data."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from os.path import isdir, isfile
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from prism_bench.harness.cells import load_source
from prism_bench.harness.code import code_of, own_code
from prism_infer import PrismError
from prism_infer.internal import exact_revision, source_name
from prism_rewards import RewardError
from prism_rewards.internal import is_model_id
from prism_train.internal import row_bytes

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):\w+")
_UNREAD = "unread"
_IF_IT_IS_THERE = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


class Inputs:
    """Reads each once. What cannot be reached gets a fingerprint that no other run has, so nothing is served for it."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}
        self._stamps: dict[Path, tuple[int, int] | None] = {}

    def own_code(self) -> str:
        return str(self._once("code", lambda: own_code(self._read)))

    def model(self, name: str, revision: str | None = None) -> Any:
        """A folder's files or a hub model's commit; and for an adapter, its base's too."""

        def compute() -> Any:
            # The place counts too, since a run's adapter refers to its base by that.
            own = [
                source_name(name),
                self._files(Path(name).rglob("*")) if isdir(name) else exact_revision(name, revision),
            ]
            options: dict[str, Any] = {"revision": revision, **_IF_IT_IS_THERE}
            if not (adapter := cached_file(name, "adapter_config.json", **options)):
                return own
            config = json.loads(Path(adapter).read_bytes())
            base = config.get("base_model_name_or_path")
            return [own, self.model(base, config.get("revision")) if base and base != name else None]

        return self._once(["model", name, revision], compute)

    def rows(self, source: Mapping[str, Any]) -> Any:
        """Of the rows that it gives, wherever they are kept and whatever code reads them."""

        def compute() -> str:
            for name in (source["dataset"], *(value for key, value in source["args"].items() if key != "split")):
                if isinstance(name, str) and (isfile(name) or isdir(name)):
                    self._watch([Path(name), *Path(name).rglob("*")])
            self.named_in(source["dataset"] if _REFERENCE.fullmatch(source["dataset"]) else None)
            digest = hashlib.sha256()
            for row in load_source(source):
                digest.update(row_bytes(row))
            return digest.hexdigest()[:16]

        return self._once(["rows", source], compute)

    def model_if_any(self, name: Any) -> Any:
        """For a name that may also be something else, such as an API's model."""
        found = self.model(name) if isinstance(name, str) and is_model_id(name) else None
        return name if str(found).startswith(_UNREAD) else found

    def reward(self, spec: Any) -> Any:
        options = dict(spec) if isinstance(spec, Mapping) else {"use": spec}
        own = self.model(options["use"], options.get("revision")) if is_model_id(options["use"]) else None
        return [own, [self.model_if_any(options[key]) for key in options if "model" in key], self.named_in(options)]

    def named_in(self, value: Any) -> Any:
        """Of the code and the files that any text in `value` names."""
        if isinstance(value, Mapping | list | tuple):
            items = value.values() if isinstance(value, Mapping) else value
            return [found for item in items if (found := self.named_in(item))]
        if not isinstance(value, str):
            return None
        if reference := _REFERENCE.fullmatch(value):
            return self._once(["code", reference[1]], lambda: code_of(reference[1], self._read))
        return self._once(["file", value], lambda: self._files([Path(value)])) if isfile(value) else None

    def changed(self) -> Path | None:
        """A file that has been written to since it was read."""
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)

    def _once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if (name := json.dumps(key)) not in self._known:
            self._known[name] = f"{_UNREAD} {secrets.token_hex(8)}"
            with suppress(OSError, ValueError, PrismError, RewardError):
                self._known[name] = compute()
        return self._known[name]

    def _watch(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.is_file, paths):
            self._stamps.setdefault(path, _stamp(path))

    def _read(self, file: Path) -> bytes:
        self._watch([file])
        return file.read_bytes()

    def _files(self, paths: Iterable[Path]) -> str:
        files, digest = sorted(filter(Path.is_file, paths)), hashlib.sha256()
        self._watch(files)
        for file in files:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return digest.hexdigest()[:16]


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
