"""Which results may be set against each other, and their differences episode by episode."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from fsl_fast.methods import settings_of_run
from fsl_fast.store.results import Row, mean_and_interval

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Figure = tuple[float, float]  # a mean, and the half-width of its 95% interval
Pair = tuple[Row, Row]  # a result, and the one that is subtracted from it

PROTOCOL = ("way", "query", "imbalance", "episodes", "seed", "precision")  # also columns of the CSV tables
SYSTEM = ("head", "adapter", "views")
PARENTS = ("init", "teacher")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def is_coarse(row: Row) -> bool:
    """float32 and the engine's int16 are both defaults, and near enough to share a table."""
    return row["precision"] == "bfloat16"


def protocol_of(row: Row) -> Hashable:
    stated = {**row, "precision": is_coarse(row)}
    return *(stated.get(name) for name in PROTOCOL), str(row.get("other_options"))


def system_of(row: Row) -> Hashable:
    return tuple(row.get(name) for name in SYSTEM)


def episodes_of(row: Row) -> Hashable:
    """Equal for two rows that met the same episodes under the same protocol."""
    return protocol_of(row), row["shot"], row["data"], row["data_fingerprint"]


def setting(row: Row, name: str) -> Any:
    return row["training"]["settings"][name] if row["training"] else None


def alike_except(rows: Sequence[Row], name: str) -> list[list[Row]]:
    """Groups of trained models that are tested alike, and whose training differs at most in the setting `name`."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        if training := row["training"]:
            settings = settings_of_run(training)
            # A parent's path differs wherever the parent has the setting too, so only its presence is compared.
            settings = {key: bool(value) if key in PARENTS else value for key, value in settings.items()}
            settings[name] = None
            if name == "projector":
                settings["projector_layout"] = None
            trained = json.dumps([settings, training["data"]["fingerprints"], row["preprocessing"]], sort_keys=True)
            groups.setdefault((episodes_of(row), system_of(row), trained), []).append(row)
    return list(groups.values())


def difference(row: Row, other: Row) -> Figure:
    """Pairing cancels what makes an episode hard for both, which each one's own interval includes."""
    return mean_and_interval([a - b for a, b in zip(row["per_episode"], other["per_episode"], strict=True)])


def mean_over_targets(figures: Sequence[Figure]) -> Figure:
    """Targets share no images, so their variances add."""
    means, intervals = zip(*figures, strict=True)
    return statistics.fmean(means), math.hypot(*intervals) / len(figures)


def projector_pairs(rows: Sequence[Row]) -> Iterator[Pair]:
    for alike in alike_except(rows, "projector"):
        if plain := [row for row in alike if setting(row, "projector") == "none"]:
            yield from ((row, plain[0]) for row in alike if setting(row, "projector") != "none")


def head_pairs(rows: Sequence[Row]) -> Iterator[Pair]:
    """Each way of testing a model, against its first."""
    for first, *others in grouped(rows, lambda row: (episodes_of(row), row["backbone"]["digest"])).values():
        yield from ((row, first) for row in others if system_of(row) != system_of(first))


def model_pairs(rows: Sequence[Row]) -> Iterator[Pair]:
    """Each model against the first model: under the same head where that has it, or else under its first head."""
    for alike in grouped(rows, episodes_of).values():
        references = [row for row in alike if row["backbone"]["digest"] == alike[0]["backbone"]["digest"]]
        for row in alike:
            if row["backbone"]["digest"] != alike[0]["backbone"]["digest"]:
                same_head = (other for other in references if system_of(other) == system_of(row))
                yield row, next(same_head, references[0])
