"""The words that name a result in a report."""

from __future__ import annotations

from fsl_fast.reports.comparisons import is_coarse
from fsl_fast.store.results import Row


def printable(text: str) -> str:
    """Line breaks, control characters and undecodable bytes are spelled out, so that a name stays on its line."""
    if text.isprintable():
        return text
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
    label = head_label(row)
    for name in ("adapter", "views"):
        if row[name] != "none":
            label += f", {name} {row[name]}"
    return label


def protocol_label(row: Row) -> str:
    label = f"{row['way']}-way, {row['query']} queries a class, {row['episodes']} episodes"
    if row.get("imbalance") is not None:
        label += f", imbalance {row['imbalance']:g}"
    if row["seed"]:
        label += f", episode seed {row['seed']}"
    if is_coarse(row):
        label += f", {row['precision']}"
    for name, value in row.get("other_options", {}).items():
        label += f", {name} {value}"
    return label
