"""An analysis's plots, as PNG. They use no pyplot, so they need no display and leave the caller's figures alone."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fsl_fast.reports.comparisons import grouped
from fsl_fast.reports.labels import printable
from fsl_fast.reports.text_formats import MARK
from fsl_fast.store.results import AnalysisRow

PANELS_ACROSS = 4
MARKERS = "os^Dv<>PX"
# Names may hold a $, which would otherwise begin a formula.
as_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9})


def _name(name: str, longest: int = 48) -> str:
    """The end of a long path says the most."""
    name = printable(name)
    return name if len(name) <= longest else f"…{name[1 - longest :]}"


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # it is drawn as a box, which shows as much
        figure.savefig(content, format="png", dpi=110, metadata={"Comment": MARK})
    return content.getvalue()


@as_text
def side_by_side(panels: Mapping[str, np.ndarray], labels: Sequence[str]) -> bytes:
    """The same images under each model, coloured by class."""
    across, down = min(len(panels), PANELS_ACROSS), math.ceil(len(panels) / PANELS_ACROSS)
    figure = Figure(figsize=(3.6 * across + 2.8, 3.7 * down), layout="constrained")
    members = grouped(range(len(labels)), lambda index: labels[index])
    for place, (model, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place, xticks=[], yticks=[], title=_name(model, 40))
        dots = [axes.scatter(points[own, 0], points[own, 1], s=9, linewidths=0) for own in members.values()]
    figure.legend(dots, list(map(_name, members)), loc="outside right center", frameon=False, markerscale=2)
    return _png(figure)


@as_text
def kl_against_accuracy(rows: Sequence[AnalysisRow]) -> bytes:
    """A point for each model and target. A line joins one target's points, to show which way a change moved it."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.add_subplot(xlabel=f"KL from {_name(rows[0]['source'])} to the target", ylabel="Accuracy (%)")
    for target, own in grouped(rows, lambda row: row["data"]).items():
        axes.plot([row["kl"] for row in own], [row["accuracy"] for row in own], color="0.8", linewidth=1, zorder=0)
        axes.annotate(_name(target), (own[0]["kl"], own[0]["accuracy"]), (5, 5), textcoords="offset points")
    models, marks = grouped(rows, lambda row: row["model"]), []
    for number, own in enumerate(models.values()):
        kl, accuracy, interval = np.transpose([(row["kl"], row["accuracy"], row["ci95"]) for row in own])
        marks.append(axes.errorbar(kl, accuracy, interval, fmt=MARKERS[number % len(MARKERS)], markersize=5)[0])
    divergences = [row["kl"] for row in rows]
    if 0 < 20 * min(divergences) < max(divergences):  # one far target would squeeze the rest into a corner
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter=lambda value, _: f"{value:g}", minor_formatter=lambda value, _: "")
    axes.margins(0.1)
    figure.legend(marks, list(map(_name, models)), loc="outside right center", frameon=False)
    return _png(figure)
