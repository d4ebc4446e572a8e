"""The files of a run, written so that a crash at any moment leaves one that can be resumed."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from prism_infer import PrismError
from prism_infer.internal import CONFIG, Location, blame, check_unused, read_config, write_atomically, write_config

logger = logging.getLogger("prism")

FORMAT_VERSION = 2
PROMPTS, EVAL_PROMPTS = "prompts.parquet", "eval_prompts.parquet"
LOGS = ("metrics.jsonl", "completions.jsonl")


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class RunFolder:
    """Only the main rank calls the methods that write."""

    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser()
        self.policy = self.path / "policy"
        self.partial = self.path / "checkpoints" / ".partial"
        self._trash = self.path / ".trash"
        self._lock = FileLock(self.path / ".lock")

    @property
    def started(self) -> bool:
        """Whether it holds any work, which only the same run may continue."""
        return any((self.path / name).exists() for name in ("policy", *LOGS)) or bool(self.saved_steps())

    def record(self) -> dict[str, Any]:
        """`run.json`: the resolved config, and what the run was started with."""
        if not (self.path / "run.json").is_file():
            raise PrismError(f"{self.path} is not a run folder: it has no run.json")
        with blame(f"{self.path / 'run.json'} is damaged"):
            record: dict[str, Any] = json.loads((self.path / "run.json").read_bytes())
            if not isinstance(record, dict) or not {"format_version", "identity"} <= record.keys():
                raise PrismError(f"{self.path / 'run.json'} is another program's; choose another folder")
            if record["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise PrismError(f"the run in {self.path} has format {record['format_version']}; upgrade prism-train")
        return record

    def check_ours(self) -> None:
        """Refuse a folder that is neither new, nor empty, nor a run's."""
        if (self.path / "run.json").exists():
            self.record()
        else:
            check_unused(self.path, besides=[".lock", ".run.json.*"])

    def metrics(self) -> list[dict[str, Any]]:
        log = self.path / LOGS[0]
        return [json.loads(line) for line in log.read_bytes().splitlines()] if log.exists() else []

    def checkpoint(self, step: int) -> Path:
        return self.partial.with_name(f"step-{step:06d}")

    def saved_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.partial.parent.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def open(self, record_from: Callable[[int], Mapping[str, Any]]) -> int:
        """Lock the folder, and wind it back to its last checkpoint, whose step is returned.

        `record_from` gives the record with which to go on from that step, or refuses to.
        """
        self.check_ours()
        with blame(f"cannot write to {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise PrismError(f"another process is training in {self.path}; stop it or change output_dir") from None
        step = max(self.saved_steps(), default=0)
        record = record_from(step)
        if self.policy.exists() and not step:
            raise PrismError(f"{self.path} has a policy but no checkpoint to resume from; choose another output_dir")
        write_atomically(self.path / "run.json", json.dumps(record, indent=2) + "\n")
        for name in LOGS:
            self._truncate(self.path / name, step)
        if step:
            self._publish(step)
        return step

    def close(self) -> None:
        self._lock.release()

    @staticmethod
    def _truncate(log: Path, step: int) -> None:
        if log.exists():
            with blame(f"{log} is damaged"), log.open("r+b") as file:
                kept = 0
                for line in file:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                    kept += len(line)
                file.truncate(kept)

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with blame(f"cannot write {self.path / name}"), (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)

    def amend_metrics(self, row: Mapping[str, Any]) -> None:
        """Replace the last row."""
        log = self.path / LOGS[0]
        with blame(f"cannot write {log}"):
            earlier = log.read_text(encoding="utf-8").splitlines(keepends=True)[:-1]
            write_atomically(log, "".join(earlier) + json.dumps(row, default=str) + "\n")

    def begin_checkpoint(self) -> None:
        self.discard(self.partial)
        self.partial.mkdir(parents=True)

    def commit_checkpoint(self, step: int, keep: int) -> None:
        """One rename makes the checkpoint count, after all that it relies on is on disk."""
        _sync(*self.partial.rglob("*"), self.partial, *self.path.glob("*.jsonl"))
        self.partial.rename(self.checkpoint(step))
        _sync(self.partial.parent)
        self._publish(step)
        for old in self.saved_steps()[:-keep]:
            self.discard(self.checkpoint(old))

    def _publish(self, step: int) -> None:
        """Make `policy/` a copy of a checkpoint's policy. Presets, and any files of the user's, are carried over."""
        fresh, previous = self.path / ".policy", self.path / ".policy-previous"
        if previous.exists() and not self.policy.exists():
            previous.rename(self.policy)
        if (self.policy / ".step").exists() and (self.policy / ".step").read_text() == str(step):
            return
        for leftover in (fresh, previous):
            self.discard(leftover)
        shutil.copytree(self.checkpoint(step) / "policy", fresh)
        (fresh / ".step").write_text(str(step))
        if (self.policy / CONFIG).exists():
            earlier = read_config(self.policy, whole=False)
            ours = {CONFIG, ".step", *earlier.files}

            def ignored(folder: str, names: list[str]) -> list[str]:
                return [name for name in names if Path(folder, name).relative_to(self.policy).as_posix() in ours]

            shutil.copytree(self.policy, fresh, symlinks=True, ignore=ignored, dirs_exist_ok=True)
            write_config(fresh, read_config(fresh).model_copy(update={"presets": earlier.presets}))
            if earlier.strength != 1:
                logger.warning(
                    "The policy has trained further, so its strength of %g is back at 1; run tune --calibrate again.",
                    earlier.strength,
                )
        _sync(*(path for path in fresh.rglob("*") if not path.is_symlink()), fresh)
        if self.policy.exists():
            self.policy.rename(previous)
        fresh.rename(self.policy)
        self.discard(previous)

    def discard(self, folder: Path) -> None:
        """Rename first, so that a half-deleted folder never looks like a whole one."""
        shutil.rmtree(self._trash, ignore_errors=True)
        if folder.exists():
            shutil.rmtree(folder.rename(self._trash))
