"""Which files a data source stands for."""

import re
from pathlib import Path

from prism_infer import PrismError
from prism_infer.internal import Location

FORMATS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}
_SPLITS = {"train", "validation", "test"}


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _words(name: Path) -> set[str]:
    return set(re.split(r"[^a-z]+", name.as_posix().lower()))


def splits_in(name: Path) -> set[str]:
    return _words(name) & _SPLITS


def data_files(source: Path, split: str) -> list[Path]:
    """A file itself. Of a folder, the data files named after `split`, or all if none is named after any split."""
    if source.is_file():
        return [source]
    names = [path.relative_to(source) for path in sorted(source.rglob("*")) if format_of(path)]
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    has_splits = any(map(splits_in, names))
    if files := [source / name for name in names if not has_splits or split in _words(name)]:
        return files
    raise PrismError(f"{source} has no {', '.join(FORMATS)} file for the split {split!r}")


def check_source(source: Location) -> None:
    """Refuse a missing file, which would otherwise be looked for on the hub."""
    path = Path(source).expanduser()
    if format_of(path) and ":" not in str(source) and not path.exists():
        raise PrismError(f"there is no file {path}")
