"""Results as tables of plain text, which the terminal, the page, Markdown and LaTeX each only have to escape."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fsl_fast.reports import comparisons
from fsl_fast.reports.comparisons import Figure, Pair, grouped, mean_over_targets, setting
from fsl_fast.reports.labels import head_label, protocol_label, system_label
from fsl_fast.reports.published import published, published_mean
from fsl_fast.store.results import AnalysisRow, Row

T = TypeVar("T")
Labels = dict[str, str]

COVERAGE = (
    "An interval covers the drawing of episodes from this image set. "
    "It does not cover new images or new training seeds."
)
PAIRED = "Points of accuracy, with a 95% interval of the difference on the same episodes."


@dataclass(frozen=True)
class Table:
    title: str
    labels: list[str]  # the headings of the columns of names
    figures: list[str]  # and of the columns of numbers, which follow
    lines: list[list[str]]
    notes: list[str] = field(default_factory=list)


def transductive_note(rows: Iterable[Row | AnalysisRow]) -> list[str]:
    if any(row["transductive"] for row in rows):
        return ["* Transductive: an episode's queries are scored together."]
    return []


def result_tables(rows: Sequence[Row]) -> list[Table]:
    """For each protocol, the accuracies and then the comparisons that its rows allow."""
    tables = []
    protocols = grouped(_with_distinct_names(rows), comparisons.protocol_of)
    for alike in protocols.values():
        where = f": {protocol_label(alike[0])}" if len(protocols) > 1 else ""
        projected = list(comparisons.projector_pairs(alike))
        models = [] if projected else list(comparisons.model_pairs(alike))
        tables += [
            _accuracies(alike),
            _differences(f"Gain from the projector{where}", projected, lambda row: row["model"]),
            _differences(f"Model against model{where}", models, lambda row: f"{row['model']}, {system_label(row)}"),
            _differences(f"Head against head{where}", list(comparisons.head_pairs(alike)), system_label),
            _over_seeds(f"Across training seeds{where}", alike),
        ]
    return [table for table in tables if table.lines]


def _with_distinct_names(rows: Sequence[Row]) -> list[Row]:
    """One name may stand for a model at two sizes or precisions, or for two choices of a target's classes."""
    renamed = [row.copy() for row in rows]
    for model in grouped(renamed, lambda row: row["model"]).values():
        if len({row["preprocessing"]["size"] for row in model}) > 1:
            for row in model:
                row["model"] += f" at {row['preprocessing']['size']} px"
        fine = [row for row in model if not comparisons.is_coarse(row)]
        if len({row["precision"] for row in fine}) > 1:
            for row in fine:
                row["model"] += f" in {row['precision']}"
    for target in grouped(renamed, lambda row: row["data"]).values():
        fingerprints = list(dict.fromkeys(row["data_fingerprint"] for row in target))
        if len(fingerprints) > 1:
            for row in target:
                row["data"] += f" (set {fingerprints.index(row['data_fingerprint']) + 1})"
    return renamed


def _labels(row: Row) -> Labels:
    # A study's named line may use other views on each target, as TMHFS+DA does.
    views = row.get("views_of_line", row["views"])
    shot = str(row["shot"])
    return {"model": row["model"], "head": head_label(row), "adapter": row["adapter"], "views": views, "shot": shot}


def _table(
    title: str, cells: Sequence[tuple[Labels, str, T]], show: Callable[[list[T]], str], notes: list[str]
) -> Table:
    """A line for each set of labels and a column for each target. `show` formats one cell, or the mean of a line."""
    if not cells:
        return Table(title, [], [], [])
    targets = list(dict.fromkeys(target for _, target, _ in cells))
    all_labels = [labels for labels, _, _ in cells]
    shown = [name for name in all_labels[0] if name == "model" or any(own[name] != "none" for own in all_labels)]
    values: dict[tuple[str, ...], dict[str, T]] = {}
    for labels, target, value in cells:
        values.setdefault(tuple(labels[name] for name in shown), {})[target] = value
    lines = []
    for names, found in values.items():
        figures = [show([found[target]]) if target in found else "" for target in targets]
        if len(targets) > 1:
            figures.append(show(list(found.values())) if len(found) == len(targets) else "")
        lines.append([*names, *figures])
    return Table(title, shown, [*targets, "mean"] if len(targets) > 1 else targets, lines, notes)


def _accuracies(rows: Sequence[Row]) -> Table:
    printed = {id(row): published(row) for row in rows}

    def show(some: list[Row]) -> str:
        ours = "{:.2f} ± {:.2f}".format(*mean_over_targets([(row["accuracy"], row["ci95"]) for row in some]))
        theirs = published_mean([printed[id(row)] for row in some])
        return ours if theirs is None else f"{ours} [{theirs:.2f}]"

    notes = [f"Accuracy (%), with a 95% interval. {COVERAGE}"]
    notes += transductive_note(rows)
    notes += dict.fromkeys(f"[ ] As published, {figure.source}" for figure in printed.values() if figure)
    notes += dict.fromkeys(figure.caveat for figure in printed.values() if figure and figure.caveat)
    cells = [(_labels(row), row["data"], row) for row in rows]
    return _table(f"Accuracy: {protocol_label(rows[0])}", cells, show, notes)


def _differences(title: str, pairs: Sequence[Pair], name: Callable[[Row], str]) -> Table:
    def show(figures: list[Figure]) -> str:
        return "{:+.2f} ± {:.2f}".format(*mean_over_targets(figures))

    def labels(row: Row, other: Row) -> Labels:
        own = _labels(row)
        shot = own.pop("shot")
        return {**own, "against": name({**other, "views": _labels(other)["views"]}), "shot": shot}

    cells = [(labels(row, other), row["data"], comparisons.difference(row, other)) for row, other in pairs]
    return _table(title, cells, show, [PAIRED, *transductive_note(row for pair in pairs for row in pair)])


def _over_seeds(title: str, rows: Sequence[Row]) -> Table:
    """The spread that no interval over episodes shows."""

    def show(targets: list[dict[int, float]]) -> str:
        seeds = set.intersection(*map(set, targets))
        means = [statistics.fmean(target[seed] for target in targets) for seed in sorted(seeds)]
        return f"{statistics.fmean(means):.2f} ({statistics.stdev(means):.2f})" if len(means) > 1 else ""

    cells, shown = [], []
    for alike in comparisons.alike_except(rows, "seed"):
        accuracies = {setting(row, "seed"): row["accuracy"] for row in alike}
        if len(accuracies) > 1:
            labels = {**_labels(alike[0]), "seeds": ", ".join(map(str, accuracies))}
            labels["model"] = labels["model"].replace(f" seed={setting(alike[0], 'seed')}", "")
            cells.append((labels, alike[0]["data"], accuracies))
            shown += alike
    note = "Mean accuracy (%), and in brackets its standard deviation between training seeds."
    return _table(title, cells, show, [note, *transductive_note(shown)])
