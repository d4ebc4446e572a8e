"""A batch's output file, which the same batch may continue and no other may touch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from prism_infer.errors import PrismError, blame
from prism_infer.files import write_atomically


def _record_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.batch")


def check_output(output: Path) -> None:
    if output.exists() and not _record_of(output).exists():
        raise PrismError(f"{output} exists, and no batch wrote it; choose another --output")


@contextmanager
def continued(
    output: Path, batch: Mapping[str, str], rows: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[TextIO, int]]:
    """The file, open after its last whole line, and how many of `rows` it has answered.

    `batch` has a fingerprint of each thing that decides the replies. It is kept in a hidden file beside the output.
    """
    record = _record_of(output)
    try:
        with FileLock(f"{record}.lock", timeout=0):
            check_output(output)
            if output.exists():
                with blame(f"{record} is damaged; choose another --output"):
                    earlier = json.loads(record.read_bytes())
                if changed := [name for name in batch if earlier.get(name) != batch[name]]:
                    raise PrismError(f"{output} holds a batch with other {changed[0]}; choose another --output")
            write_atomically(record, json.dumps(batch))
            done = _answered(output, rows)
            with output.open("a", encoding="utf-8") as file:
                yield file, done
    except Timeout:
        raise PrismError(f"another process is writing {output}; stop it or choose another --output") from None


def _answered(output: Path, rows: Sequence[Mapping[str, Any]]) -> int:
    """A line is its row with fields added, so it starts as the row does. One that a kill cut short is removed."""
    done = size = 0
    with output.open("a+b") as file:
        file.seek(0)
        for line in file:
            start = json.dumps(rows[done])[:-1].encode() if done < len(rows) else None
            if start is None or not (line.startswith(start) or start.startswith(line)):
                raise PrismError(f"line {done + 1} of {output} does not answer the input's; choose another --output")
            if line.endswith(b"\n"):
                done, size = done + 1, size + len(line)
        file.truncate(size)
    return done
