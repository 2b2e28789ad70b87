"""A report's files: the page, Markdown, LaTeX and CSV."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsl_fast.common.files import atomic, writing
from fsl_fast.common.progress import logger
from fsl_fast.reports import comparisons
from fsl_fast.reports.mistakes import Cell, mistakes_section
from fsl_fast.reports.page import as_page, curves_section
from fsl_fast.reports.published import published
from fsl_fast.reports.tables import Table, result_tables
from fsl_fast.reports.text_formats import MARK, as_csv, as_latex, as_markdown
from fsl_fast.store.curves import read_curves
from fsl_fast.store.results import Row

PAGE = "report.html"
NAMES = ("model", *comparisons.SYSTEM, "transductive")
CONDITIONS = ("data", "shot", *comparisons.PROTOCOL)
ACCURACY_COLUMNS = (*NAMES, *CONDITIONS, "image_size", "accuracy", "ci95", "published")
DIFFERENCE_COLUMNS = ("compares", *NAMES, *(f"against_{name}" for name in NAMES), *CONDITIONS, "difference", "ci95")


def write_reports(
    folder: Path,
    cells: Sequence[Cell],
    title: str = "Few-shot accuracy",
    first: Sequence[Table] = (),
    last: Sequence[Table] = (),
) -> None:
    """`first` and `last` are further tables, around those of the results."""
    rows = [cell.row for cell in cells]
    runs = {row["model"]: Path(row["rerun"]["models"]).expanduser() for row in rows if row["training"]}
    curves = {name: read_curves(run) for name, run in runs.items() if run.is_dir()}
    sections = [curves_section(curves), mistakes_section(cells)] if cells else []
    write_tables(folder, "report", title, [*first, *result_tables(rows), *last], sections)
    write_csv(folder / "accuracy.csv", ACCURACY_COLUMNS, [_accuracy(row) for row in rows])
    write_csv(folder / "differences.csv", DIFFERENCE_COLUMNS, _differences(rows))


def write_tables(folder: Path, stem: str, title: str, tables: Sequence[Table], sections: Sequence[str]) -> None:
    forms = {"html": as_page(title, tables, sections), "md": as_markdown(title, tables), "tex": as_latex(tables)}
    for suffix, content in forms.items():
        start = content[: content.index(MARK) + len(MARK)]
        write_own(folder / f"{stem}.{suffix}", content.encode(), start.encode(), at_start=True)


def write_csv(path: Path, columns: Sequence[str], records: Sequence[Mapping[str, object]]) -> None:
    content = as_csv(columns, records).encode(errors="surrogateescape")
    write_own(path, content, ",".join(columns[:5]).encode(), at_start=True)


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


def _accuracy(row: Row) -> Row:
    figure = published(row)
    return {**row, "image_size": row["preprocessing"]["size"], "published": figure and figure.accuracy}


def _differences(rows: Sequence[Row]) -> list[Row]:
    kinds = {
        "projector": comparisons.projector_pairs,
        "model": comparisons.model_pairs,
        "head": comparisons.head_pairs,
    }
    records = []
    for kind, pairs in kinds.items():
        for row, other in pairs(rows):
            mean, interval = comparisons.difference((row, other))
            against = {f"against_{name}": other[name] for name in NAMES}
            records.append({**row, **against, "compares": kind, "difference": mean, "ci95": interval})
    return records
