"""Reading data sets from files, folders and the hub."""

import glob
import gzip
import json
import random
import re
import warnings
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from prism_infer import PrismError
from prism_infer.internal import Location, blame
from prism_rewards.internal import import_reference
from prism_train.data.files import FORMATS, check_source, data_files, format_of
from prism_train.settings.recipe import Data

_VISIBLE = re.compile(r"\S")


def _read_json(path: Path) -> Dataset:
    """An array of objects, or objects one after another. Arrow's own reader would turn "2024-01-02" into a date."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        text = file.read()
    rows, decoder, end = [], json.JSONDecoder(), 0
    while start := _VISIBLE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        rows += value if isinstance(value, list) else [value]
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError("it must hold one or more objects" if rows else "it is empty")
    names = dict.fromkeys(name for row in rows for name in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}, on_mixed_types="use_json")


def read_file(path: Path, *, text_column: str = "prompt") -> Dataset:
    builder = format_of(path)
    if builder is None:
        raise PrismError(f"cannot tell the format of {path}; its name must end in one of {', '.join(FORMATS)}")
    if not path.stat().st_size:
        raise PrismError(f"{path} is empty")
    options: dict[str, Any] = {}
    if builder == "csv":  # or "None" would be a missing value, "007" a number, and a stray comma would shift columns
        options = {"keep_default_na": False, "na_values": [""], "converters": {text_column: str}, "index_col": False}
        options["skipinitialspace"] = True
    datasets.disable_progress_bars()
    form = (
        "CSV (a header first, commas between fields, quotes around text with commas)" if builder == "csv" else builder
    )
    with blame(f"cannot read {path} as UTF-8 {form}"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Length of header")  # pandas would drop the extra fields
        if builder == "json":
            return _read_json(path)
        return datasets.load_dataset(builder, data_files=glob.escape(str(path)), split="train", **options)


def load_table(
    source: Location, /, *, split: str | None = None, prompt_column: str = "prompt", **options: Any
) -> Dataset:
    """Rows with a `prompt` column, from a file, a folder, a hub id, or a loader named as `module:function`.

    `options` go to the loader, or to `datasets.load_dataset` for a hub id.
    """
    check_source(source)
    path = Path(source).expanduser()
    if path.exists():
        if options:
            raise PrismError(f"{source} is a local path, which takes no option {min(options)!r}")
        parts = [read_file(file, text_column=prompt_column) for file in data_files(path, split or "train")]
        with blame(f"the files in {source} have different columns"):
            table = datasets.concatenate_datasets(parts)
    elif ":" in str(source):
        with blame(f"the loader {source} failed"):
            table = import_reference(str(source))(**options, **({"split": split} if split else {}))
    else:
        with blame(f"{str(source)!r} is not a file or folder, and cannot be fetched as a hub id"):
            table = datasets.load_dataset(str(source), split=split or "train", **options)
    if prompt_column not in table.column_names:
        raise PrismError(
            f"{source} has no column {prompt_column!r}, only {table.column_names}; set prompt_column "
            "(a CSV file must be comma-separated, with the header on its first line)"
        )
    if prompt_column != "prompt":
        if "prompt" in table.column_names:
            table = table.rename_column("prompt", "original_prompt")
        table = table.rename_column(prompt_column, "prompt")
    return table


def load_data(data: Data) -> tuple[Dataset | None, Dataset | None]:
    """A recipe's training rows and its held-out ones."""
    train, held_out = (
        load_table(source, prompt_column=data.prompt_column, **options) if source else None
        for source, options in ((data.dataset, data.dataset_args), (data.eval_dataset, data.eval_dataset_args))
    )
    return train, held_out


def hold_out(table: Dataset, count: int) -> tuple[Dataset, Dataset]:
    """The rest, and a fixed random `count` rows."""
    order = random.Random(0).sample(range(len(table)), len(table))
    return table.select(sorted(order[count:])), table.select(sorted(order[:count]))
