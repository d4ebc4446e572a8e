"""Computing cells, each in a process of its own, so that no failure reaches another cell."""

import gc
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from prism_bench.harness import cells
from prism_bench.harness.cells import Cell
from prism_bench.harness.inputs import Inputs
from prism_infer import PrismError
from prism_infer.internal import write_atomically
from prism_train.internal import progress_bar


class _Running(NamedTuple):
    cell: Cell
    process: Any
    gpu: str | None


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _work(folder: Path, threads: int, launcher: Sequence[str], gpu: str | None) -> None:
    with (folder / "log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    command, launched = ["-m", cells.__name__, str(folder)], None
    if launcher:
        launched = subprocess.Popen([sys.executable, "-m", *launcher, *command])
    elif gpu is not None:  # in a fresh process, since CUDA reads this once
        own = {"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": str(threads)}
        launched = subprocess.Popen([sys.executable, *command], env=os.environ | own)

    def follow_parent() -> None:
        """An orphan would keep the run folder locked against the next attempt."""
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        if launched:
            launched.terminate()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    if launched:
        sys.exit(launched.wait())
    torch.set_num_threads(threads)
    gc.freeze()  # or collecting would copy every page that was forked
    cells.compute(folder)


def error_in(log: str) -> str:
    """Its last line, or that of the rank that failed first, since a launcher ends the log with a report of its own."""
    if first := re.search(r"\[rank\d+\]: (?=Traceback)", log):
        return log.rpartition(first[0])[2].partition("\n")[0]
    return log.splitlines()[-1]


def with_needs(wanted: Iterable[Cell]) -> list[Cell]:
    """Each distinct cell once, after those that make its models."""
    ordered: dict[str, Cell] = {}
    for cell in wanted:
        if cell.name not in ordered:
            for needed in (*with_needs(cell.needs), cell):
                ordered.setdefault(needed.name, needed)
    return list(ordered.values())


class Store:
    """The cells in one folder, for the length of one command. `inputs` has the fingerprints that name them."""

    def __init__(self, path: Path) -> None:
        self.path, self.inputs = path, Inputs()
        self.computed = 0
        self._failed: set[str] = set()
        self._results: dict[str, dict[str, Any]] = {}

    def folder(self, cell: Cell) -> Path:
        return self.path / "cells" / cell.name

    def result(self, cell: Cell) -> dict[str, Any] | None:
        if cell.name not in self._results and (file := self.folder(cell) / "result.json").exists():
            self._results[cell.name] = json.loads(file.read_bytes())
        return self._results.get(cell.name)

    def failure(self, cell: Cell) -> str | None:
        """Why the cell, or one that it needs, has no result. The next run tries it again."""
        file = self.folder(cell) / "error.txt"
        if self.result(cell) is not None:
            return None
        if file.exists():
            return file.read_text(encoding="utf-8")
        return next(filter(None, map(self.failure, cell.needs)), None)

    def run(
        self,
        wanted: Iterable[Cell],
        *,
        workers: int,
        launcher: Sequence[str] = (),
        gpus: Sequence[str] = (),
        title: str = "cells",
    ) -> None:
        """Compute `workers` cells at once, or with `gpus` one on each of them."""
        workers = len(gpus) or workers
        pending = [cell for cell in with_needs(wanted) if self.result(cell) is None and cell.name not in self._failed]
        if not pending:
            return
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "prism_bench.harness.preload"])
        running: dict[Any, _Running] = {}
        unfinished = {cell.name for cell in pending}
        with progress_bar(show=True) as bar:
            task = bar.add_task(title, total=len(pending), status="")
            while pending or running:
                ready = (cell for cell in pending if not any(needed.name in unfinished for needed in cell.needs))
                for cell in list(islice(ready, workers - len(running))):
                    pending.remove(cell)
                    if not self._prepare(cell):
                        self._failed.add(cell.name)
                        unfinished.remove(cell.name)
                        bar.advance(task)
                        continue
                    threads = max(1, torch.get_num_threads() // workers)
                    gpu = next((gpu for gpu in gpus if all(job.gpu != gpu for job in running.values())), None)
                    arguments = (self.folder(cell).resolve(), threads, launcher if cell.trains else (), gpu)
                    process = context.Process(target=_work, args=arguments, daemon=True)
                    process.start()
                    running[process.sentinel] = _Running(cell, process, gpu)
                    bar.update(task, status=cell.label)
                for sentinel in wait(list(running)) if running else []:
                    self._stop_if_inputs_changed(running.values())
                    cell, process, _ = running.pop(sentinel)
                    unfinished.remove(cell.name)
                    process.join()
                    self._finish(cell, process.exitcode)
                    bar.advance(task)

    def _stop_if_inputs_changed(self, running: Iterable[_Running]) -> None:
        """Or what a cell computed from the new file would be kept under the old one's name."""
        if changed := self.inputs.changed():
            for cell, process, _ in running:
                process.kill()
                process.join()
                shutil.rmtree(self.folder(cell), ignore_errors=True)
            raise PrismError(f"{changed} changed while the benchmark ran; run the same command to go on from there")

    def _prepare(self, cell: Cell) -> bool:
        """False if one of the cell's models could not be made."""
        folder, models = self.folder(cell), [cell.model] if isinstance(cell.model, str) else []
        for needed in cell.needs:
            if (made := self.result(needed)) is None:
                return False
            models.append(str((self.folder(needed) / made["model"]).resolve()))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "error.txt").unlink(missing_ok=True)
        description = {"kind": cell.kind, "label": cell.label, "models": models, "spec": cell.spec}
        write_atomically(folder / "cell.json", json.dumps(description, indent=2) + "\n")
        return True

    def _finish(self, cell: Cell, exit_code: int) -> None:
        self.computed += 1
        if self.result(cell) is not None:  # the report needs a finished run's policy and metrics, not its optimizer
            for checkpoints in self.folder(cell).glob("*/checkpoints"):
                shutil.rmtree(checkpoints)
        else:
            self._failed.add(cell.name)
            log = (self.folder(cell) / "log.txt").read_text(errors="replace").strip()
            cause = error_in(log)[:300] if exit_code == 1 and log else f"exit code {exit_code}"
            write_atomically(self.folder(cell) / "error.txt", f"{cell.label} (cells/{cell.name}/log.txt): {cause}")
