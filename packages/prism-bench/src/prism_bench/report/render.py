"""Writing report.md, report.html and results.csv."""

import base64
import csv
import html
from collections.abc import Sequence
from pathlib import Path

from prism_bench import machine
from prism_bench.harness.measured import Measured
from prism_bench.report.document import Section
from prism_train.internal import markdown_text

_READING = (
    "Cells are mean ± 95% interval: over seeds (Student's t), or over test rows where there is a single run. A "
    "difference is taken seed by seed, and is beyond noise if its interval leaves out 0; nothing corrects for the "
    "number of comparisons. All methods share the base model, prompts, rollout count, seeds and tuning grid. Costs are "
    "those of one seed. results.csv names the folders under cells/ that hold the raw completions behind each number."
)
_STYLE = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:64rem;margin:2rem auto;padding:0 1rem}img{max-width:100%}"
    "table{border-collapse:collapse;margin:1.2rem 0;min-width:60%}caption{text-align:left;color:#555}"
    "td,th{padding:.2rem .7rem;border-bottom:1px solid #ddd;text-align:right}td{white-space:nowrap}"
    "td:first-child,th:first-child{text-align:left}aside{background:#f4f4f4;padding:.1rem 1rem}"
    "aside,div{overflow-x:auto}"
)


def write_report(folder: Path, about: str, command: str, sections: Sequence[Section], failures: Sequence[str]) -> None:
    lead = [about, f"Command: {command}. Machine: {machine.describe()}.", _READING, *(f"Failed: {f}" for f in failures)]
    text = ["# PRISM benchmark", *map(markdown_text, lead)]
    page = [f'<!doctype html><meta charset="utf-8"><title>PRISM benchmark</title><style>{_STYLE}</style>']
    page += ["<h1>PRISM benchmark</h1>", *(f"<p>{html.escape(line)}</p>" for line in lead)]
    for section in sections:
        text += [f"## {markdown_text(section.title)}", markdown_text(section.note)]
        page.append(f"<h2>{html.escape(section.title)}</h2><p>{html.escape(section.note)}</p>")
        if section.plot:
            name, draw = section.plot
            draw().savefig(image := folder / f"{name}.png")
            text.append(f"![{name}]({image.name})")
            page.append(
                f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}">'
            )
        for table in section.tables:
            text += [table.markdown(), markdown_text(table.sentence)]
            page.append(f"<div>{table.html()}</div><p>{html.escape(table.sentence)}</p>")
        text += [table.markdown() for table in section.paper]
        page += [f"<aside>{table.html()}</aside>" for table in section.paper]
    (folder / "report.md").write_text("\n\n".join(filter(None, text)) + "\n", encoding="utf-8")
    (folder / "report.html").write_text("\n".join(page) + "\n", encoding="utf-8")
    _write_csv(folder / "results.csv", sections)


def _inert(text: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _write_csv(path: Path, sections: Sequence[Section]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["section", "table", "row", "column", "value", "interval", "over", "count", "cells"])
        for title, table in ((section.title, table) for section in sections for table in section.tables):
            for row in table.rows:
                for column, cell in zip(table.header[1:], row[1:], strict=True):
                    value, sources = (cell.value, cell.cells) if isinstance(cell, Measured) else (str(cell), ())
                    numbers = (
                        [value, "", "", ""]
                        if isinstance(value, str)
                        else [value.mean, value.half_width, value.over, value.count]
                    )
                    names = map(_inert, (title, table.caption, row[0], column))
                    writer.writerow([*names, *numbers, " ".join(dict.fromkeys(source.name for source in sources))])
