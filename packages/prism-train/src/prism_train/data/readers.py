"""Reading one data file."""

import gzip
import json
import re
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset

from prism_infer import PrismError
from prism_infer.internal import blame
from prism_train.data.delimited import read_delimited
from prism_train.data.exact import exactly, table_of
from prism_train.data.files import FORMATS, format_of, suffix_of

_VISIBLE = re.compile(r"\S")


def read_file(path: Path, *, text_column: str = "prompt") -> Dataset:
    """If `text_column` is there only in another case, so are the other names, and all are put in lower case."""
    kind = format_of(path)
    if kind is None:
        raise PrismError(f"cannot tell the format of {path}; its name must end in one of {', '.join(FORMATS)}")
    if not path.stat().st_size:
        raise PrismError(f"{path} is empty")
    with blame(f"cannot read {path} as {suffix_of(path)[1:].upper()}"):
        table = (
            exactly(Dataset(pq.read_table(path, partitioning=None)))
            if kind == "parquet"
            else _read_text(path, text_column)
        )
    names = table.column_names
    if text_column in names or text_column.casefold() not in (name.strip().casefold() for name in names):
        return table
    plain = {name: name.strip().casefold() for name in names}
    with blame(f"{path} has columns whose names differ only in case; rename one"):
        return table.rename_columns(
            {name: text_column if new == text_column.casefold() else new for name, new in plain.items()}
        )


def _read_text(path: Path, text_column: str) -> Dataset:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        blame(f'{path} is not UTF-8; save it as that ("CSV UTF-8" in Excel)'),
        opener(path, "rt", encoding="utf-8-sig") as file,
    ):
        text = file.read()
    if not text.strip():
        raise PrismError(f"{path} is empty")
    if format_of(path) == "json":
        rows = _objects(text)
    else:
        rows = read_delimited(text, path, text_column, usual_separator="\t" if suffix_of(path) == ".tsv" else ",")
    if not rows:
        raise PrismError(f"{path} has no rows")
    return table_of(rows)


def _objects(text: str) -> list[dict[str, Any]]:
    """An array of objects, or objects one after another. Arrow's own reader would turn "2024-01-02" into a date."""
    rows, decoder, end = [], json.JSONDecoder(), 0
    while start := _VISIBLE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        found = value if isinstance(value, list) else [value]
        if not all(isinstance(row, dict) for row in found):
            raise json.JSONDecodeError("every row must be an object", text, start.start())
        rows += found
    return rows
