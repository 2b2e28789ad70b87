"""What a network's features make each kind of graph answer, so that two networks can be compared by their labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from scipy.special import softmax

from fsl_fast.deploy.onnx_graphs import Embedder, Feeds
from fsl_fast.runtime.onnx_model import open_session

EPISODES, QUERIES = 100, 16


@dataclass(frozen=True)
class Answers:
    probabilities: np.ndarray  # [questions, classes]
    unfamiliar: np.ndarray  # [questions]; only a classifier flags any

    @property
    def labels(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    def same_labels(self, other: Answers) -> float:
        return float(np.mean(self.labels == other.labels))

    def same_flags(self, other: Answers) -> float:
        return float(np.mean(self.unfamiliar == other.unfamiliar))

    def moved(self, other: Answers) -> float:
        """The mean share of probability that goes to other classes. Few images show it before any label changes."""
        return float(np.abs(self.probabilities - other.probabilities).sum(1).mean() / 2)


def answer(
    graph: Embedder, network: onnx.ModelProto, backs: Sequence[onnx.ModelProto], pixels: np.ndarray, batch: int = 1
) -> Answers:
    """A classifier labels each of `pixels [n,3,size,size]`.

    The other graphs have no classes, so they get two-way one-shot episodes, the same for every network: which of two
    images is a third more like? An episode graph decides with its head, and an embedder by the cosine.
    """
    session = open_session(network.SerializeToString())
    batches = [session.run(graph.names, {"pixels": pixels[at : at + batch]}) for at in range(0, len(pixels), batch)]
    features = dict(zip(graph.names, map(np.concatenate, zip(*batches, strict=True)), strict=True))
    if graph.kind == "classifier":
        probabilities, novelty = open_session(backs[0].SerializeToString()).run(None, features)
        return Answers(probabilities, novelty > 1)
    chance = np.random.default_rng(0)
    episodes = [chance.choice(len(pixels), 2 + QUERIES, replace=False) for _ in range(EPISODES)]
    if graph.kind == "episode":
        probabilities = _by_head(backs[0], features, episodes)
    else:
        probabilities = _by_cosine(features["features"], episodes)
    return Answers(probabilities, np.zeros(len(probabilities), bool))


def _by_head(back: onnx.ModelProto, features: Feeds, episodes: Sequence[np.ndarray]) -> np.ndarray:
    """The first two rows of an episode are its support."""
    session, (support, queries) = open_session(back.SerializeToString()), np.split(np.arange(2 + QUERIES), [2])
    layout = {"support_labels": support, "classes": support, "support_rows": support, "query_rows": queries}
    feeds = (layout | {name: x[rows] for name, x in features.items()} for rows in episodes)
    return np.concatenate([session.run(None, one)[0] for one in feeds])


def _by_cosine(vectors: np.ndarray, episodes: Sequence[np.ndarray]) -> np.ndarray:
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)
    cosines = np.concatenate([units[rows[2:]] @ units[rows[:2]].T for rows in episodes])
    return softmax(cosines / (cosines.std() or 1), 1)  # their range differs a hundredfold between networks
