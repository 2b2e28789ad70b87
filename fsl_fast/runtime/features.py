"""What a head may ask of a network, and how it is read from the network's stages, in NumPy or in torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from fsl_fast.common.arrays import Array, library

EVERY_STAGE = 10_000  # a depth that no network has


@dataclass(frozen=True)
class Feature:
    """A "vector" is [B,D], and "logits" are [B,ways], from the classifier that an adapter trained.

    The other kinds are read from a stage, or a transformer's block: its "map" [B,H,W,C], the map's "mean" [B,C], and
    its class "token" [B,C], for which the mean stands in where the network has none. A feature of the kind "image" is
    read from the images themselves, by a subclass.
    """

    kind: Literal["vector", "logits", "map", "mean", "token", "image"]
    stage: int = -1  # counted from the end
    mirrored: bool = False
    depth: float | None = None  # in place of `stage`: the nearest to this share of all the stages

    @property
    def reach(self) -> int:
        """How many of the last stages a pass must keep."""
        if self.kind in ("vector", "logits", "image"):
            return 0
        return -self.stage if self.depth is None else EVERY_STAGE

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("fsl_fast.")

    def place(self, count: int) -> int:
        """Of its stage, among `count`."""
        return self.stage if self.depth is None else max(0, int(self.depth * count + 0.5) - 1)

    def read(self, stages: Sequence[Array]) -> Array:
        stage = stages[self.place(len(stages))]
        if stage.ndim == 4:
            maps = library(stage).moveaxis(stage, 1, 3)
        elif self.kind == "token":
            return stage[:, 0]
        else:
            side = math.isqrt(stage.shape[1] - 1)
            maps = stage[:, 1:].reshape(stage.shape[0], side, -1, stage.shape[2])
        return maps if self.kind == "map" else maps.mean((1, 2))


VECTOR = Feature("vector")
MAP = Feature("map")
LOGITS = Feature("logits")


def stages_read(features: Sequence[Feature], count: int) -> set[int]:
    """Among `count` stages. A user's own feature may read any within its reach."""
    places, staged = range(count), [one for one in features if one.reach]
    return {at for one in staged for at in ([places[one.place(count)]] if one.is_built_in else places[-one.reach :])}


def described(features: Sequence[Feature]) -> list[dict[str, Any]]:
    """As a classifier's file records them: without defaults, so that a field that is added later changes nothing."""
    plain = asdict(VECTOR)
    return [
        {"type": type(one).__name__, **{key: value for key, value in asdict(one).items() if value != plain.get(key)}}
        for one in features
    ]
