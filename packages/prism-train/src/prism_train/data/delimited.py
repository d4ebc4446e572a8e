"""CSV and TSV files, as people and spreadsheets save them."""

import csv
import io
import logging
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from prism_infer import PrismError

logger = logging.getLogger("prism")

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines
MAX_CELL_CHARS = 1 << 30


def read_delimited(text: str, path: Path, text_column: str, *, usual_separator: str) -> list[dict[str, Any]]:
    """The header is the first line that names `text_column`, in any case, or else the first line that has text."""
    csv.field_size_limit(MAX_CELL_CHARS)
    lines = io.StringIO(text).readlines()
    start, separator = _find_header(lines, text_column, usual_separator)
    above = [line for line in lines[:start] if line.strip(SEPARATORS + ' "\n')]
    if above:
        logger.warning("%s: the header is line %d, and the text above it is left out", path, start + 1)
    padded = f"{separator} " in lines[start]  # then so are the rows
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=padded, strict=True)
    rows, line = [], start
    try:
        names = [name.strip() for name in next(reader)]
        line = start + reader.line_num
        for cells in reader:
            _check_row(cells, names, f"line {line + 1} of {path}", separator)
            rows += [cells] if any(cell.strip() for cell in cells) else []
            line = start + reader.line_num
    except csv.Error as error:
        raise PrismError(
            f"the row at line {line + 1} of {path} has a stray or unclosed quote ({error}); "
            'put the whole cell in quotes, and write a quote inside it as ""'
        ) from None
    columns: dict[str, Sequence[Any]] = {}
    for index, name in enumerate(names):
        cells = [row[index] if index < len(row) else "" for row in rows]
        if name in columns:
            raise PrismError(f"{path} has two columns named {name!r}; rename one")
        if name or any(cells):
            columns[name or f"Unnamed: {index}"] = cells if name.casefold() == text_column.casefold() else _typed(cells)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _find_header(lines: Sequence[str], column: str, usual: str) -> tuple[int, str]:
    """Its line, from 0, and the separator."""
    for number, line in enumerate(islice(lines, HEADER_WITHIN)):
        for separator in usual + SEPARATORS:
            if column.casefold() in (cell.strip(' "\n').casefold() for cell in line.split(separator)):
                return number, separator
    first = next(number for number, line in enumerate(lines) if line.strip())
    return first, max(usual + SEPARATORS, key=lines[first].count)


def _check_row(cells: Sequence[str], names: Sequence[str], where: str, separator: str) -> None:
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    if any(cell.strip() for cell in cells[named:]):
        raise PrismError(
            f"{where} has more cells than the header's {named}; put quotes around text that holds {separator!r}"
        )
    if [cell.strip() for cell in cells] == names:
        raise PrismError(f"{where} repeats the header; remove it")


def _typed(cells: Sequence[str]) -> list[Any]:
    """Numbers, if each is spelt as Python would spell it, so that `str` gives the cell back. An empty cell is None."""
    try:
        return [_number(cell) if cell else None for cell in cells]
    except ValueError:
        return [cell or None for cell in cells]


def _number(cell: str) -> int | float:
    value = int(cell) if cell.removeprefix("-").isdecimal() else float(cell)
    if str(value) != cell or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(cell)
    return value
