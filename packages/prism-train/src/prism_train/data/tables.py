"""Reading data sets from files, folders and the hub."""

import inspect
import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from prism_infer import PrismError
from prism_infer.internal import Location, blame
from prism_rewards.internal import import_reference
from prism_train.data.exact import exactly, table_of
from prism_train.data.files import HELD_OUT, check_source, data_files
from prism_train.data.readers import read_file
from prism_train.settings.recipe import Data

logger = logging.getLogger("prism")


def load_table(
    source: Location, /, *, split: str | None = None, prompt_column: str = "prompt", **options: Any
) -> Dataset:
    """Rows with a `prompt` column, from a file, a folder, a hub id, or a loader named as `module:function`.

    `split` is by default `train`, or all of a single file. `options` go to the loader, or to `datasets.load_dataset`
    for a hub id.
    """
    return load_split(source, ("train",), split=split, prompt_column=prompt_column, **options)


def load_split(
    source: Location,
    usual: Sequence[str],
    /,
    *,
    split: str | None = None,
    prompt_column: str = "prompt",
    **options: Any,
) -> Dataset:
    """As `load_table`. Without a `split`, it reads the first of the `usual` ones that there is."""
    check_source(source)
    path, splits = Path(source).expanduser(), (split,) if split else usual
    datasets.disable_progress_bars()
    if path.exists() and options:
        raise PrismError(f"{source} is a local path, which takes no option {min(options)!r}")
    if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        with blame(f"cannot read the saved data set {source}"):
            table = _choose(datasets.load_from_disk(str(path)), source, splits, is_default=split in (None, "train"))
    elif path.exists():
        files = [path] if path.is_file() and not split else data_files(path, splits, unnamed=split in (None, "train"))
        table = _read_files(files, prompt_column)
        if path.is_dir():
            logger.warning(
                "Read %d rows from %s: %s", len(table), source, ", ".join(str(f.relative_to(path)) for f in files)
            )
    elif ":" in str(source):
        with blame(f"the loader {source} failed"):
            table = _call_loader(str(source), split, "train" not in usual, options)
    else:
        with blame(f"{str(source)!r} is not a file or folder, and cannot be fetched as a hub id"):
            found = datasets.load_dataset(
                str(source), split=split or ("train" if "train" in usual else None), **options
            )
        table = _choose(found, source, splits, is_default=True)
    return _with_prompt(table, source, prompt_column)


def _call_loader(reference: str, split: str | None, held_out: bool, options: dict[str, Any]) -> Any:
    """Held-out rows are its `test` split, unless it has a default of its own other than `train`."""
    loader = import_reference(reference)
    parameter = inspect.signature(loader).parameters.get("split")
    if held_out and not split and parameter and parameter.default in ("train", parameter.empty):
        split = "test"
    return loader(**options, **({"split": split} if split else {}))


def _choose(found: Any, source: Location, splits: Sequence[str], *, is_default: bool) -> Dataset:
    """A data set's only split stands for any that was not asked for by name."""
    parts = found if isinstance(found, dict) else {"": found}
    for name in splits:
        if name in parts:
            return parts[name]
    if is_default and len(parts) == 1 and not ("train" in splits and parts.keys() <= set(HELD_OUT)):
        return next(iter(parts.values()))
    raise PrismError(f"{source} has no split {splits[0]!r}; it has {', '.join(parts) or 'none'}")


def _read_files(files: Sequence[Path], prompt_column: str) -> Dataset:
    tables = [read_file(file, text_column=prompt_column) for file in files]
    for file, table in zip(files, tables, strict=True):
        if len(files) > 1 and prompt_column not in table.column_names:
            raise PrismError(f"{file} has no column {prompt_column!r}; move it, or name the files' own folder")
    if all(table.features == tables[0].features for table in tables):
        return exactly(datasets.concatenate_datasets(tables))
    with blame(f"{files[0]} and the files beside it have columns that do not go together"):
        return table_of([row for table in tables for row in table])


def _with_prompt(table: Any, source: Location, column: str) -> Dataset:
    if not isinstance(table, Dataset):
        raise PrismError(f"{source} must give a datasets.Dataset (one split), got {type(table).__name__}")
    if column not in table.column_names:
        raise PrismError(f"{source} has no column {column!r}, only {table.column_names}; set prompt_column")
    if column != "prompt":
        if "prompt" in table.column_names:
            table = table.rename_column("prompt", "original_prompt")
        table = table.rename_column(column, "prompt")
    return table


def load_data(data: Data) -> tuple[Dataset | None, Dataset | None]:
    """A recipe's training rows and its held-out ones."""
    parts = ((data.dataset, ("train",), data.dataset_args), (data.eval_dataset, HELD_OUT, data.eval_dataset_args))
    train, held_out = (
        load_split(source, usual, prompt_column=data.prompt_column, **options) if source else None
        for source, usual, options in parts
    )
    one_source = data.dataset == data.eval_dataset and not Path(data.dataset or "").is_file()
    if one_source and train and held_out and list(train["prompt"]) == list(held_out["prompt"]):
        raise PrismError(f"eval_dataset gives the training rows of {data.dataset}; give it a held-out split")
    return train, held_out


def hold_out(table: Dataset, count: int) -> tuple[Dataset, Dataset]:
    """The rest, and a fixed random `count` rows."""
    order = random.Random(0).sample(range(len(table)), len(table))
    return table.select(sorted(order[count:])), table.select(sorted(order[:count]))
