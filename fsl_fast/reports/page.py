"""The HTML page: one file, with no scripts and nothing to fetch."""

from __future__ import annotations

import base64
import html
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsl_fast.reports.charts import COLOURS, line_chart
from fsl_fast.reports.tables import Table, printable
from fsl_fast.reports.text_formats import MARK

Curve = Sequence[Mapping[str, float]]

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def text(words: str) -> str:
    return html.escape(printable(words))


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def as_page(title: str, tables: Sequence[Table], sections: Sequence[str]) -> str:
    """`sections` are HTML, and follow the tables."""
    style = Path(__file__).with_name("page.css").read_text()
    body = "\n".join([*map(_table, tables), *sections])
    return (
        f'<!doctype html>\n<!-- {MARK} -->\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{text(title)}</title>\n<style>\n{style}</style></head>\n"
        f"<body><h1>{text(title)}</h1>\n{body}\n</body></html>\n"
    )


def _table(table: Table) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        kinds = [""] * len(table.labels) + [' class="number"'] * len(table.figures)
        return (
            f"<tr>{''.join(f'<{tag}{kind}>{text(cell)}</{tag}>' for cell, kind in zip(cells, kinds, strict=True))}</tr>"
        )

    head = line(table.labels + table.figures, "th")
    body = "\n".join(line(cells, "td") for cells in table.lines)
    notes = "".join(f'<p class="note">{text(note)}</p>' for note in table.notes)
    kind = "sheet numbers" if table.figures else "sheet"
    return (
        f'<h2>{text(table.title)}</h2><div class="scroll"><table class="{kind}">'
        f"<thead>{head}</thead><tbody>{body}</tbody></table></div>{notes}"
    )


def curves_section(curves: Mapping[str, Curve]) -> str:
    """As many runs on a chart as there are colours."""
    names, parts = [name for name, curve in curves.items() if curve], []
    for first in range(0, len(names), len(COLOURS)):
        some = names[first : first + len(COLOURS)]
        key = "".join(
            f'<span><i style="background:{colour}"></i>{text(name)}</span> '
            for name, colour in zip(some, COLOURS, strict=False)
        )
        charts = "".join(
            line_chart(title, [[(at["step"], at[value]) for at in curves[name] if value in at] for name in some])
            for value, title in (("loss", "Training loss"), ("val_accuracy", "Validation accuracy (%)"))
        )
        parts.append(f'<p class="key">{key}</p><div class="charts">{charts}</div>')
    return "<h2>Training curves</h2>" + "".join(parts) if parts else ""
