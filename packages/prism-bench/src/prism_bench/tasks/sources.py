"""What the loaders share: reading upstream rows, and building a data set of converted ones."""

import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from prism_infer import PrismError
from prism_infer.internal import Location, blame
from prism_train.internal import data_files, read_file

Row = dict[str, Any]


def upstream_rows(
    source: Location | None, split: str, hub_id: str, *, unnamed: bool, **hub_options: Any
) -> Iterator[Row]:
    """`source` is a file, a folder or another hub id. Files are read one by one, since their columns may differ.

    With `unnamed`, files that are named after no split count as this one.
    """
    if source is not None and (path := Path(source).expanduser()).exists():
        tables = [read_file(file) for file in data_files(path, [split], unnamed=unnamed)]
    else:
        name = hub_id if source is None else str(source)
        with blame(f"{name!r} is not a file or folder, and cannot be fetched (a gated set needs `hf auth login`)"):
            tables = [datasets.load_dataset(name, **{"split": split, **hub_options})]
    for table in tables:
        if isinstance(table.features.get("image"), datasets.Image):
            table = table.cast_column("image", datasets.Image(decode=False))
        yield from table


def check_split(name: str, split: str, *known: str) -> None:
    if split not in known:
        raise PrismError(f"{name} has no split {split!r}, only {' and '.join(known)}")


def build(name: str, rows: Iterable[Row], convert: Callable[[Row], Row | None], limit: int | None) -> Dataset:
    """Convert rows, dropping those that become None. `limit` takes a seeded sample."""
    try:
        converted = [new for row in rows if (new := convert(row)) is not None]
    except KeyError as error:
        raise PrismError(f"the {name} data has no column {error}; give it in its published layout") from None
    if not converted:
        raise PrismError(f"the {name} data has no usable rows")
    if limit is not None and limit < len(converted):
        converted = random.Random(0).sample(converted, limit)
    return Dataset.from_list(converted)


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]
