"""A table of results, for the terminal, Markdown or HTML. Whatever is in it stays text."""

import html
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text


def markdown_text(value: Any) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&])", r"\\\1", " ".join(str(value).split()))


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def show(self) -> None:
        console = Console(width=None if sys.stdout.isatty() else 120)
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
        for name in self.header:
            table.add_column(Text(name), overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(str(cell)) for cell in row))
        console.print(Text(self.caption), table)

    def markdown(self) -> str:
        head, *body = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in (self.header, *self.rows))
        return "\n".join([markdown_text(self.caption), "", head, "|" + " --- |" * len(self.header), *body])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[Any]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><caption>{html.escape(self.caption)}</caption>{line('th', self.header)}{body}</table>"
