"""A run's losses and validation accuracies, a point a line."""

from __future__ import annotations

from pathlib import Path

from fsl_fast.store.folders import read_lines

CURVES = "curves.jsonl"


def read_curves(folder: Path) -> list[dict[str, float]]:
    return read_lines(folder / CURVES)
