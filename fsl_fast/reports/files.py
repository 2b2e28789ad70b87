"""Writing tables in each format, without replacing a file of the user's."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from fsl_fast.common.csv_cells import not_a_formula
from fsl_fast.common.files import atomic, writing
from fsl_fast.common.progress import logger
from fsl_fast.reports.labels import printable
from fsl_fast.reports.predictions import as_csv
from fsl_fast.reports.tables import Table
from fsl_fast.reports.text_formats import MARK, as_latex, as_markdown

# Each page is one file, with no scripts and nothing to fetch.
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    finalize=lambda value: printable(value) if isinstance(value, str) else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()


def write_tables(folder: Path, stem: str, title: str, tables: Sequence[Table], **context: object) -> None:
    """As HTML, Markdown and LaTeX. The page's template is `stem`.html, and `context` is what else it shows."""
    page = TEMPLATES.get_template(f"{stem}.html").render(context, mark=MARK, title=title, tables=tables)
    forms = {"html": page, "md": as_markdown(title, tables), "tex": as_latex(tables)}
    for suffix, content in forms.items():
        start = content[: content.index(MARK) + len(MARK)]
        write_own(folder / f"{stem}.{suffix}", content.encode(), start.encode(), at_start=True)


def write_csv(path: Path, columns: Sequence[str], records: Sequence[Mapping[str, object]]) -> None:
    def cell(value: object) -> object:
        return round(value, 6) if isinstance(value, float) else not_a_formula(value)

    lines = [[cell(record.get(column)) for column in columns] for record in records]
    write_own(path, as_csv([columns, *lines]), ",".join(columns[:5]).encode(), at_start=True)


def write_own(path: Path, content: bytes, mark: bytes, *, at_start: bool = False) -> None:
    """A file of that name without `mark` is the user's, and is left alone.

    Text needs its mark `at_start`, since a user's own notes may have a report pasted into them.
    """
    with writing(path):
        found = path.read_bytes() if path.is_file() else b""
    if os.path.lexists(path) and not (found.startswith(mark) if at_start else mark in found):
        logger.warning(
            f"{path} was not written by fsl_fast, so it is kept, and that part of the report is not written."
        )
        return
    with atomic(path) as partial:
        partial.write_bytes(content)
