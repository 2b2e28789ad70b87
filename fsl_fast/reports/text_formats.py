"""Tables as Markdown, LaTeX and CSV. In each, a name is only ever text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fsl_fast.common.csv_cells import not_a_formula
from fsl_fast.reports.sheets import Sheet, printable

MARK = "Written by fsl_fast, and replaced by its next report."
LATEX = str.maketrans(
    {
        **{letter: f"\\{letter}" for letter in "&%$#_{}"},
        **{letter: f"{{{letter}}}" for letter in "[]*"},  # which the \\ before them would take for its option
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def _markdown_text(text: str) -> str:
    # Beside the marks of markup: the signs by which GitHub finds a bare link, an emoji or a mention.
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))


def _latex_text(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", printable(text).translate(LATEX))  # two hyphens would make a dash


def _joined(sheet: Sheet, separator: str, escape: Callable[[str], str]) -> list[str]:
    return [separator.join(map(escape, line)) for line in [sheet.labels + sheet.figures, *sheet.lines]]


def as_markdown(title: str, sheets: Sequence[Sheet]) -> str:
    blocks = [f"<!-- {MARK} -->", f"# {_markdown_text(title)}"]
    for sheet in sheets:
        headings, *lines = _joined(sheet, " | ", _markdown_text)
        rule = " | ".join(["---"] * len(sheet.labels) + ["--:"] * len(sheet.figures))
        table = "\n".join(f"| {line} |" for line in [headings, rule, *lines])
        blocks += [f"## {_markdown_text(sheet.title)}", table, *map(_markdown_text, sheet.notes)]
    return "\n\n".join(blocks) + "\n"


def as_latex(sheets: Sequence[Sheet]) -> str:
    parts = [f"% {MARK}", r"% Needs \usepackage{booktabs,graphicx}."]
    for sheet in sheets:
        headings, *lines = _joined(sheet, " & ", _latex_text)
        parts += [
            "",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex_text(' '.join([f'{sheet.title}.', *sheet.notes]))}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(sheet.labels)}{'r' * len(sheet.figures)}}}",
            r"\toprule",
            rf"{headings} \\",
            r"\midrule",
            *(rf"{line} \\" for line in lines),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(parts) + "\n"


def as_csv(columns: Sequence[str], records: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(columns)
    for record in records:
        cells = (record.get(column) for column in columns)
        table.writerow(not_a_formula(round(cell, 6) if isinstance(cell, float) else cell) for cell in cells)
    return text.getvalue()
