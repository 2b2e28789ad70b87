"""A results folder: results.json, and each finished episode's predictions, from which an evaluation continues."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fsl_fast import distributed
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import atomic
from fsl_fast.store.folders import append_lines, each_line, write_lines
from fsl_fast.store.tensor_file import check_format

FORMAT = 1
RESULTS, EPISODES = "results.json", "episodes"

Row = dict[str, Any]


def mean_and_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval, as the papers compute it."""
    return statistics.fmean(values), 1.96 * statistics.pstdev(values) / math.sqrt(len(values))


def read_rows(folder: Path) -> list[Row]:
    path = folder / RESULTS
    if not path.exists():
        return []
    try:
        content = json.loads(path.read_bytes())
        check_format(path, content["format"], FORMAT)
        return content["rows"]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not hold fsl_fast's results: move it away, or choose another --out.") from error


def write_rows(folder: Path, rows: list[Row]) -> None:
    lines = ",\n".join(json.dumps(row) for row in rows)
    with atomic(folder / RESULTS) as partial:
        partial.write_text(f'{{"format": {FORMAT}, "rows": [\n{lines}\n]}}\n')


def journal_path(folder: Path, row: Row) -> Path:
    return folder / EPISODES / f"{row['key']}.jsonl"


class Journal:
    """The predictions of episodes 0, 1, 2 and so on, one line each. Only the leader's has a file."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path if distributed.leads() else None
        if self.path:
            write_lines(self.path, each_line(self.path))  # drops a line that was cut short

    def stored(self) -> Iterator[list[int]]:
        return each_line(self.path) if self.path else iter(())

    def extend(self, predictions: list[list[int]]) -> None:
        if self.path:
            append_lines(self.path, predictions)
