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

PROTOCOL = ("way", "query", "imbalance", "episodes", "seed", "precision")
SYSTEM = ("head", "adapter", "views")
PARENTS = ("init", "teacher")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def fields(row: Row, names: Iterable[str]) -> tuple[Any, ...]:
    return tuple(row.get(name) for name in names)


def episodes_of(row: Row) -> tuple[Any, ...]:
    """Equal for two rows that met the same episodes under the same protocol."""
    return fields(row, (*PROTOCOL, "shot", "data", "data_fingerprint"))


def setting(row: Row, name: str) -> Any:
    return row["training"]["settings"][name] if row["training"] else None


def training_but(row: Row, name: str) -> str:
    """Equal for two rows whose models were trained alike but for that setting, and are tested alike."""
    training = row["training"]
    # A parent's path differs wherever the parent has the setting too, so only its presence is compared.
    settings = {key: bool(value) if key in PARENTS else value for key, value in settings_of_run(training).items()}
    settings |= {name: None, "projector_layout": None} if name == "projector" else {name: None}
    alike = [settings, training["data"]["fingerprints"], row["preprocessing"], fields(row, SYSTEM)]
    return json.dumps(alike, sort_keys=True)


def difference(pair: Pair) -> Figure:
    """Pairing cancels what makes an episode hard for both, which each one's own interval includes."""
    return mean_and_interval([a - b for a, b in zip(pair[0]["per_episode"], pair[1]["per_episode"], strict=True)])


def mean_over_targets(figures: Sequence[Figure]) -> Figure:
    """Targets share no images, so their variances add."""
    means, intervals = zip(*figures, strict=True)
    return statistics.fmean(means), math.hypot(*intervals) / len(figures)


def projector_pairs(rows: Sequence[Row]) -> Iterator[Pair]:
    trained = [row for row in rows if row["training"]]
    for alike in grouped(trained, lambda row: (episodes_of(row), training_but(row, "projector"))).values():
        if plain := [row for row in alike if setting(row, "projector") == "none"]:
            yield from ((row, plain[0]) for row in alike if setting(row, "projector") != "none")


def head_pairs(rows: Sequence[Row]) -> Iterator[Pair]:
    """Each way of testing a model, against its first."""
    for first, *others in grouped(rows, lambda row: (episodes_of(row), row["backbone"]["digest"])).values():
        yield from ((row, first) for row in others if fields(row, SYSTEM) != fields(first, SYSTEM))


def model_pairs(rows: Sequence[Row]) -> Iterator[Pair]:
    """Each model against the first: under the same head, or else under the first's first."""
    for alike in grouped(rows, episodes_of).values():
        firsts = [row for row in alike if row["backbone"]["digest"] == alike[0]["backbone"]["digest"]]
        for row in alike:
            if row["backbone"]["digest"] != alike[0]["backbone"]["digest"]:
                yield row, next((it for it in firsts if fields(it, SYSTEM) == fields(row, SYSTEM)), firsts[0])
