"""Which files a data source stands for."""

import re
from collections.abc import Sequence
from pathlib import Path

from prism_infer import PrismError
from prism_infer.internal import Location

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
HELD_OUT = ("validation", "test")

_SPLIT_WORDS = {
    "train": "train(ing)?",
    "validation": "val|valid|validation|dev|eval|evaluation",
    "test": "test(ing)?|held ?out|hold ?out",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> str | None:
    return FORMATS.get(suffix_of(path))


def _words(name: str) -> str:
    return " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def splits_in(name: Path) -> set[str]:
    """Those that a path names. A folder such as train_test_split/ names none."""

    def named(part: str) -> set[str]:
        return {
            split for split, words in _SPLIT_WORDS.items() if re.search(rf"\b({words})(s|set|data)?\b", _words(part))
        }

    return named(name.name).union(*(splits for part in name.parent.parts if len(splits := named(part)) == 1))


def data_files(source: Path, splits: Sequence[str], *, unnamed: bool) -> list[Path]:
    """The files of a folder, or the one file, that are named after the first of `splits` that any is named after.

    With `unnamed`, files of which none is named after a split are taken to be the wanted ones.
    """
    root = source if source.is_dir() else source.parent
    paths = sorted(filter(format_of, source.rglob("*"))) if source.is_dir() else [source]
    names = [path.relative_to(root) for path in paths]
    names = [name for name in names if source.is_file() or not any(part[0] in ".~" for part in name.parts)]
    if not names:
        raise PrismError(f"{source} has no file that ends in {', '.join(FORMATS)}")
    for split in splits:
        if chosen := [name for name in names if _is_of(name, split)]:
            if unclear := [name for name in chosen if len(splits_in(name)) > 1]:
                raise PrismError(
                    f"{root / unclear[0]} is named after several splits; name the file alone, with no split"
                )
            return [root / name for name in chosen]
    if unnamed and not any(map(splits_in, names)):
        return [root / name for name in names]
    listed = ", ".join(map(str, names[:5])) + (", ..." if len(names) > 5 else "")
    raise PrismError(
        f"{source} has no file for the split {splits[0]!r}, only {listed}; name a file alone, with no split"
    )


def _is_of(name: Path, split: str) -> bool:
    """A split such as train_sft must be named in full, and `val` is `validation`."""
    usual = [known for known, words in _SPLIT_WORDS.items() if re.fullmatch(words, split)]
    return usual[0] in splits_in(name) if usual else f" {_words(split)} " in f" {_words(name.as_posix())} "


def check_source(source: Location) -> None:
    """Refuse a missing file, which would otherwise be looked for on the hub."""
    path = Path(source).expanduser()
    if format_of(path) and ":" not in str(source) and not path.exists():
        raise PrismError(f"there is no file {path}")
