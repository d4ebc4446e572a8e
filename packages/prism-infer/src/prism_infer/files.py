"""Naming and writing files."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from prism_infer.errors import PrismError

Location = str | os.PathLike[str]

STAGING = ".saving-"
_INERT = (f"{STAGING}*", ".DS_Store", ".git", ".gitattributes", ".gitignore", ".gitkeep", "lost+found")


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place to write, whose contents move into `folder` only once they are all there."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=STAGING) as staging:
        yield Path(staging)
        for entry in sorted(Path(staging).iterdir()):
            entry.replace(folder / entry.name)


def check_unused(folder: Path, *, besides: Collection[str] = ()) -> None:
    """Refuse a folder that holds anything that could be lost. `besides` are patterns of names that we wrote."""
    if folder.exists() and not folder.is_dir():
        raise PrismError(f"{folder} is a file; choose a new or empty folder")
    for entry in sorted(folder.iterdir()) if folder.exists() else []:
        if not any(fnmatch(entry.name, pattern) for pattern in (*_INERT, *besides)):
            raise PrismError(f"{folder} is not empty: it holds {entry.name}. Choose a new or empty folder")


def same_place_near(recorded: Path, folder: Path) -> list[Path]:
    """Where `recorded` may be now, if it has moved together with `folder`. Those that exist, the nearest first."""
    endings = [Path(*recorded.parts[start:]) for start in range(1, len(recorded.parts))]
    return [place for root in folder.resolve().parents for end in endings if os.path.exists(place := root / end)]
