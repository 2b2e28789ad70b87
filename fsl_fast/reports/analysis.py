"""An analysis as tables, plots and a page."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsl_fast.reports.comparisons import grouped
from fsl_fast.reports.files import write_csv, write_own, write_tables
from fsl_fast.reports.tables import COVERAGE, Table, transductive_note
from fsl_fast.reports.text_formats import MARK
from fsl_fast.store.results import AnalysisRow

FORMAT = 1


class Scatter(NamedTuple):
    model: str
    data: str
    points: np.ndarray  # [n, 2]
    labels: list[str]


def analysis_tables(rows: Sequence[AnalysisRow]) -> list[Table]:
    first, lines = rows[0], []
    for target, own in grouped(rows, lambda row: row["data"]).items():
        for row in own:
            head = f"{row['head']} *" if row["transductive"] else row["head"]
            measures = [f"{value:.4g}" for value in (row["kl"], row["d1"], row["v"], row["r"])]
            lines.append([target, row["model"], head, *measures, f"{row['accuracy']:.2f} ± {row['ci95']:.2f}"])
    notes = [
        f"KL: from {first['source']} to the target, between diagonal Gaussians, averaged over the dimensions.",
        "D1 and V: the mean and the variance of an image's distance to its class's mean. "
        "r: D1 over the mean distance between class means.",
        "D1 and V grow with the scale of a model's features; KL and r do not. The projector paper does not define "
        "its measures, so its figures are not comparable with these.",
        f"Accuracy (%): {first['way']}-way {first['shot']}-shot, with a 95% interval over {first['episodes']} "
        f"episodes. {COVERAGE}",
        *transductive_note(rows),
    ]
    figures = ["KL", "D1", "V", "r", "accuracy"]
    return [Table("Features on each target", ["target", "model", "head"], figures, lines, notes)]


def write_analysis(folder: Path, rows: Sequence[AnalysisRow], scatters: Sequence[Scatter]) -> None:
    from fsl_fast.reports import plots  # matplotlib is slow to import

    pictures = {"kl-accuracy.png": ("KL against accuracy", plots.kl_against_accuracy(rows))}
    for number, (target, own) in enumerate(grouped(scatters, lambda scatter: scatter.data).items(), 1):
        name = f"tsne-{number}-{re.sub(r'[^A-Za-z0-9]+', '-', target)[-40:].strip('-')}.png"
        panels = {scatter.model: scatter.points for scatter in own}
        pictures[name] = f"t-SNE of {target}", plots.side_by_side(panels, own[0].labels)
    for name, (_, png) in pictures.items():
        write_own(folder / name, png, MARK.encode())
    write_tables(folder, "analysis", "Feature analysis", analysis_tables(rows), plots=pictures.values())
    write_csv(folder / "analysis.csv", list(rows[0]), rows)
    content = json.dumps({"format": FORMAT, "note": MARK, "rows": rows}, indent=1).encode()
    write_own(folder / "analysis.json", content, MARK.encode())
