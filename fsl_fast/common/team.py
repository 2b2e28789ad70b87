"""The processes that share a piece of work, as the parts below the jobs see them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Team(NamedTuple):
    rank: int
    size: int
    gather: Callable[[Any], list[Any]]  # each process's value, in order of rank


def _alone(value: Any) -> list[Any]:  # a lambda could not be pickled with a classifier
    return [value]


ALONE = Team(0, 1, _alone)
