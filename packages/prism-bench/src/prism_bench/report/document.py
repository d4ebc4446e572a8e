"""What a report is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from matplotlib.figure import Figure as Plot

from prism_bench.report.findings import Findings
from prism_train.internal import Table


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    tables: Sequence[Findings]
    plot: tuple[str, Callable[[], Plot]] | None = None  # its file's name, and how to draw it
    paper: Sequence[Table] = ()


def paper_tables(key: str | None) -> list[Table]:
    printed: dict[Any, Any] = yaml.safe_load(Path(__file__).with_name("paper.yaml").read_bytes())
    return [
        Table(f"The paper's figures, not ours: {table['caption']}", table["header"], table["rows"])
        for table in printed.get(key, [])
    ]
