"""Results as tables of plain text, which the terminal, the page, Markdown and LaTeX each only have to escape."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fsl_fast.reports import comparisons
from fsl_fast.reports.comparisons import Figure, Pair, grouped, mean_over_targets, setting
from fsl_fast.reports.published import published, published_mean
from fsl_fast.store.results import Row

T = TypeVar("T")
Labels = dict[str, str]

COVERAGE = (
    "An interval covers the drawing of episodes from this image set. "
    "It does not cover new images or new training seeds."
)
TRANSDUCTIVE = "* Transductive: an episode's queries are scored together."
PAIRED = "Points of accuracy, with a 95% interval of the difference on the same episodes."


@dataclass(frozen=True)
class Table:
    title: str
    labels: list[str]  # the headings of the columns of names
    figures: list[str]  # and of the columns of numbers, which follow
    lines: list[list[str]]
    notes: list[str] = field(default_factory=list)


def printable(text: str) -> str:
    """Line breaks, control characters and undecodable bytes are spelled out, so that a name stays on its line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def head_label(row: Row) -> str:
    """A bare "prototype" is the cosine form on a timm model, and the Euclidean one elsewhere."""
    label = row["head"]
    if label == "prototype" and row["head_options"]["metric"] == "cosine":
        label += ":metric=cosine"
    if row["transductive"]:
        label += " *"
    return label


def system_label(row: Row) -> str:
    return ", ".join([head_label(row), *(f"{key} {row[key]}" for key in ("adapter", "views") if row[key] != "none")])


def protocol_label(row: Row) -> str:
    words = [f"{row['way']}-way", f"{row['query']} queries a class", f"{row['episodes']} episodes"]
    words += [f"imbalance {row['imbalance']:g}"] if row.get("imbalance") is not None else []
    words += [f"episode seed {row['seed']}"] if row["seed"] else []
    words += [row["precision"]] if row["precision"] != "float32" else []
    return ", ".join(words)


def result_tables(rows: Sequence[Row]) -> list[Table]:
    """For each protocol, the accuracies and then the comparisons that its rows allow."""
    tables = []
    protocols = grouped(_told_apart(rows), lambda row: comparisons.fields(row, comparisons.PROTOCOL))
    for alike in protocols.values():
        where = f": {protocol_label(alike[0])}" if len(protocols) > 1 else ""
        projected = list(comparisons.projector_pairs(alike))
        models = [] if projected else list(comparisons.model_pairs(alike))
        tables += [
            _accuracies(alike),
            _differences(f"With the projector, less without{where}", projected, lambda row: row["model"]),
            _differences(f"Model against model{where}", models, lambda row: f"{row['model']}, {system_label(row)}"),
            _differences(f"Head against head{where}", list(comparisons.head_pairs(alike)), system_label),
            _over_seeds(f"Across training seeds{where}", alike),
        ]
    return [table for table in tables if table.lines]


def _told_apart(rows: Sequence[Row]) -> list[Row]:
    """One name may stand for a model at two sizes, or for two choices of a target's classes."""
    sizes = {name: {row["preprocessing"]["size"] for row in own} for name, own in grouped(rows, _model).items()}
    sets = {name: list(grouped(own, _fingerprint)) for name, own in grouped(rows, lambda row: row["data"]).items()}
    return [
        {
            **row,
            "model": row["model"] + f" at {row['preprocessing']['size']} px" * (len(sizes[row["model"]]) > 1),
            "data": row["data"]
            + f" (set {sets[row['data']].index(_fingerprint(row)) + 1})" * (len(sets[row["data"]]) > 1),
        }
        for row in rows
    ]


def _model(row: Row) -> str:
    return row["model"]


def _fingerprint(row: Row) -> str:
    return row["data_fingerprint"]


def _labels(row: Row) -> Labels:
    # A study's named line may use other views on each target, as TMHFS+DA does.
    views = row.get("views_of_line", row["views"])
    shot = str(row["shot"])
    return {"model": row["model"], "head": head_label(row), "adapter": row["adapter"], "views": views, "shot": shot}


def _table(
    title: str, cells: Sequence[tuple[Labels, str, T]], show: Callable[[list[T]], str], notes: list[str]
) -> Table:
    """A line for each set of labels and a column for each target. `show` words one cell, or the mean of a line."""
    if not cells:
        return Table(title, [], [], [])
    targets = list(dict.fromkeys(target for _, target, _ in cells))
    shown = [name for name in cells[0][0] if name == "model" or any(cell[0][name] != "none" for cell in cells)]
    lines = []
    for names, own in grouped(cells, lambda cell: tuple(cell[0][name] for name in shown)).items():
        found = {target: value for _, target, value in own}
        figures = [show([found[target]]) if target in found else "" for target in targets]
        mean = show(list(found.values())) if len(found) == len(targets) else ""
        lines.append([*names, *figures, *[mean] * (len(targets) > 1)])
    return Table(title, shown, [*targets, *["mean"] * (len(targets) > 1)], lines, notes)


def _accuracies(rows: Sequence[Row]) -> Table:
    printed = {id(row): published(row) for row in rows}

    def show(some: list[Row]) -> str:
        ours = "{:.2f} ± {:.2f}".format(*mean_over_targets([(row["accuracy"], row["ci95"]) for row in some]))
        theirs = published_mean([printed[id(row)] for row in some])
        return ours if theirs is None else f"{ours} [{theirs:.2f}]"

    notes = [f"Accuracy (%), with a 95% interval. {COVERAGE}"]
    notes += [TRANSDUCTIVE] * any(row["transductive"] for row in rows)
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

    cells = [(labels(*pair), pair[0]["data"], comparisons.difference(pair)) for pair in pairs]
    marked = any(row["transductive"] for pair in pairs for row in pair)
    return _table(title, cells, show, [PAIRED, *[TRANSDUCTIVE] * marked])


def _over_seeds(title: str, rows: Sequence[Row]) -> Table:
    """The spread that no interval over episodes shows."""

    def show(targets: list[dict[int, float]]) -> str:
        seeds = set.intersection(*map(set, targets))
        means = [statistics.fmean(target[seed] for target in targets) for seed in sorted(seeds)]
        return f"{statistics.fmean(means):.2f} ({statistics.stdev(means):.2f})" if len(means) > 1 else ""

    cells = []
    trained = [row for row in rows if row["training"]]
    for alike in grouped(
        trained, lambda row: (comparisons.episodes_of(row), comparisons.training_but(row, "seed"))
    ).values():
        if len(seeds := {setting(row, "seed"): row["accuracy"] for row in alike}) > 1:
            labels = {**_labels(alike[0]), "seeds": ", ".join(map(str, seeds))}
            labels["model"] = labels["model"].replace(f" seed={setting(alike[0], 'seed')}", "")
            cells.append((labels, alike[0]["data"], seeds))
    notes = ["Mean accuracy (%), and in brackets its standard deviation between training seeds."]
    return _table(title, cells, show, notes + [TRANSDUCTIVE] * any("*" in cell[0]["head"] for cell in cells))
