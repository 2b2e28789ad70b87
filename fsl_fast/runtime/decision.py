"""From a head's scores to probabilities, and from the vectors to novelty, in NumPy or in torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fsl_fast.common.arrays import Array, constant, library, softmax, squared_distances, unit

LEAST_COSINE = 0.02
# The name in a classifier's file of each field of a `Calibration`.
STORED_KEYS = {
    "inverse_temperature": "sharpness",
    "offsets": "offsets",
    "novelty_thresholds": "reach",
    "held_out": "held_out",
}


@dataclass(frozen=True)
class Calibration:
    """probabilities = softmax(inverse_temperature * (scores - offsets)); novelty is the least distance / threshold."""

    inverse_temperature: float
    offsets: list[float]  # what each class's score owes to its number of images
    novelty_thresholds: list[float]  # for each class; a small one needs a wider threshold to cover as much
    held_out: bool  # whether held-out scores set the temperature; otherwise it is a guess

    def stored(self) -> dict[str, Any]:
        return {key: getattr(self, field) for field, key in STORED_KEYS.items()}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Calibration:
        return cls(**{field: stored[key] for field, key in STORED_KEYS.items()})


class Distances:
    """To a support's vectors: (1 - cosine) / cosine, which has room to grow where images are all but orthogonal."""

    def __init__(self, support: Array) -> None:
        units = unit(support)
        self.centre = units.mean(0)  # measured from here, the expanded square does not cancel
        self.support = units - self.centre

    def __call__(self, vectors: Array) -> Array:
        """[Q,S]"""
        gaps = squared_distances(unit(vectors) - self.centre, self.support) / 2
        return gaps / (1 - gaps).clip(min=LEAST_COSINE)


class Verdict:
    """What a classifier answers, given the support's `vectors` and `labels`."""

    def __init__(self, calibration: Calibration, vectors: Array, labels: Array) -> None:
        self.inverse_temperature, self.distances = calibration.inverse_temperature, Distances(vectors)
        self.offsets = constant(np.array(calibration.offsets, float), vectors)
        self.thresholds = constant(np.array(calibration.novelty_thresholds, float), vectors)[labels]

    def __call__(self, scores: Array, vectors: Array) -> tuple[Array, Array]:
        """Probabilities [Q,ways] and novelty [Q]."""
        novelty = library(vectors).amin(self.distances(vectors) / self.thresholds, 1)
        return softmax(self.inverse_temperature * (scores - self.offsets)), novelty
