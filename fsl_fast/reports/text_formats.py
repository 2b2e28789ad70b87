"""Tables as Markdown and LaTeX. In each, a name is only ever text."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from fsl_fast.reports.labels import printable
from fsl_fast.reports.tables import Table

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


def _joined(table: Table, separator: str, escape: Callable[[str], str]) -> list[str]:
    return [separator.join(map(escape, line)) for line in [table.labels + table.figures, *table.lines]]


def as_markdown(title: str, tables: Sequence[Table]) -> str:
    blocks = [f"<!-- {MARK} -->", f"# {_markdown_text(title)}"]
    for table in tables:
        headings, *lines = _joined(table, " | ", _markdown_text)
        rule = " | ".join(["---"] * len(table.labels) + ["--:"] * len(table.figures))
        grid = "\n".join(f"| {line} |" for line in [headings, rule, *lines])
        blocks += [f"## {_markdown_text(table.title)}", grid, *map(_markdown_text, table.notes)]
    return "\n\n".join(blocks) + "\n"


def as_latex(tables: Sequence[Table]) -> str:
    parts = [f"% {MARK}", r"% Needs \usepackage{booktabs,graphicx}."]
    for table in tables:
        headings, *lines = _joined(table, " & ", _latex_text)
        parts += [
            "",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex_text(' '.join([f'{table.title}.', *table.notes]))}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.labels)}{'r' * len(table.figures)}}}",
            r"\toprule",
            rf"{headings} \\",
            r"\midrule",
            *(rf"{line} \\" for line in lines),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(parts) + "\n"
