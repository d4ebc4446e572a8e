"""Rows as a Dataset that gives every value back as it was.

Arrow has one type to a column: it would turn 1 into 1.0 beside 2.5, and give every dict the keys of all the others.
Such a column is held as JSON text.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, Json


class _ExactJson(Json):
    """The library's own parser rounds floats, and refuses large integers."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def table_of(rows: Sequence[Mapping[str, Any]]) -> Dataset:
    """A row that lacks a column has None there."""
    names = dict.fromkeys(name for row in rows for name in row)
    return exactly(Dataset(pa.table({name: _column([row.get(name) for row in rows]) for name in names})))


def exactly(table: Dataset) -> Dataset:
    """The same rows, as Python's own values, with JSON columns read by Python's own parser."""
    table = table.with_format(None)
    table.info.features = Features(
        {name: _ExactJson() if isinstance(kind, Json) else kind for name, kind in table.features.items()}
    )
    return table


def _column(values: list[Any]) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        column = pa.array(values)
        # Parquet has no type for a dict without keys.
        if "struct<>" not in str(column.type) and repr(column.to_pylist()) == repr(values):
            return column
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.json_(pa.string()))
