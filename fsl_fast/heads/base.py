"""What a head is: support and query features in, scores out."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.backbones import VECTOR, Feature
from fsl_fast.common.devices import solver_dtype
from fsl_fast.common.errors import InputError
from fsl_fast.common.parts import Part
from fsl_fast.ops import Episodes
from fsl_fast.ops.episodes import gather, in_chunks, membership, rows_in_use

Features = Sequence[Tensor]  # a tensor for each of a head's `needs`, a row an image
Fitted = dict[str, Tensor]
Shapes = Sequence[tuple[int, ...]]


class Head(Part):
    """Scores are logits. `fit` and `score` define a head; `forward` is the same for all episodes at once.

    In a transductive head, `forward` goes further, and `fit` and `score` give what the support alone can tell.
    """

    needs: tuple[Feature, ...] = (VECTOR,)
    transductive = False  # whether `forward` lets an episode's queries inform each other
    assumes_balance = False  # whether `forward` takes every class to have the same number of queries
    needs_every_class = False  # whether `forward` can fail on queries that lack some of the classes
    exports_episodes = False  # whether `episode` needs only what ONNX has, which lacks a linear solver

    def check(self, shapes: Shapes, ways: int) -> None:
        """Refuse features or a number of classes that a learned part cannot take."""

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        """All that the head keeps of a support set."""
        raise NotImplementedError

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        """[Q,ways], each query on its own."""
        raise NotImplementedError

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        """[E,Q,ways]. A head need override it only to be faster, or to be transductive."""
        return self.inductive(bank, episodes)

    def inductive(self, bank: Features, episodes: Episodes) -> Tensor:
        """[E,Q,ways] by `fit` and `score`, an episode at a time."""
        seeds = [0] * len(episodes) if episodes.seeds is None else episodes.seeds.tolist()
        scores = []
        for support, labels, query, seed in zip(episodes.support, episodes.labels, episodes.query, seeds, strict=True):
            fitted = self.fit([x[support] for x in bank], labels, episodes.ways, seed)
            scores.append(self.score(fitted, [x[query] for x in bank]))
        return torch.stack(scores)

    def episode(self, support: Features, labels: Tensor, ways: int, queries: Features) -> Tensor:
        """[Q,ways]: `forward` for one episode, in a form that an exporter can trace with every count a symbol."""
        return self.score(self.fit(support, labels, ways), queries)

    def over_views(self, banks: Sequence[Features], episodes: Episodes) -> Tensor:
        """Each view of the queries meets the same view of the support, and the probabilities are averaged."""
        scores = torch.stack([self(bank, episodes) for bank in banks])
        return scores.log_softmax(-1).logsumexp(0) - math.log(len(banks))


class LinearHead(Head):
    """A head that keeps a weight and a bias."""

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return F.linear(queries[0], fitted["weight"], fitted["bias"])


class VectorHead(Head):
    """A head that is a few matrix products on an episode's vectors, made for many episodes at once."""

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        """[E,S,D], [E,S] and [E,Q,D] -> [E,Q,ways]"""
        raise NotImplementedError

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        (vectors,) = bank
        episodes = episodes.over(vectors)
        support, labels, query = episodes.support, episodes.labels, episodes.query

        def score(part: slice) -> Tensor:
            known, unknown = gather(vectors, support[part]), gather(vectors, query[part])
            return self.solve(known, labels[part], episodes.ways, unknown).to(known.dtype)

        # Smaller chunks than memory would allow, so that a solver's passes over them stay in a CPU's cache.
        thrift = 8 if vectors.device.type == "cpu" else 1
        return in_chunks(score, support, query, thrift * max(vectors.shape[1], support.shape[1] + query.shape[1]))


def unit(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def widened(x: Tensor) -> Tensor:
    """In float64 where the device is good at that, for a computation that float32 still serves where it is not."""
    return x.to(solver_dtype(x.device))


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """[...,m,D] and [...,n,D] -> [...,m,n], by one product, which cancels far from the origin."""
    return (x.square().sum(-1, keepdim=True) - 2 * x @ y.mT + y.square().sum(-1).unsqueeze(-2)).clamp(min=0)


def nearest(distances: Tensor, count: int) -> Tensor:
    """A mask of each row's `count` smallest entries, or of all that it has."""
    places = distances.topk(min(count, distances.shape[-1]), largest=False, sorted=False).indices
    return torch.zeros_like(distances, dtype=torch.bool).scatter_(-1, places, True)


def signed_power(x: Tensor, exponent: float, floor: float = 0.0) -> Tensor:
    """The papers take roots of features that follow a ReLU. A transformer's have signs, which this keeps."""
    size = (x.abs() + floor) ** exponent
    return torch.where(x < 0, -size, size)


def class_means(support: Tensor, labels: Tensor, ways: int) -> Tensor:
    """[...,S,D] and [...,S] -> [...,ways,D]"""
    members = membership(labels, ways).to(support.dtype)
    return members @ support / members.sum(-1, keepdim=True)


def with_rows(episodes: Episodes, support: Tensor, query: Tensor, bank_rows: int) -> Episodes:
    """The same labels on other rows, which must lie below `bank_rows`. The constructor would wait for a GPU."""
    other = copy.copy(episodes)
    other.support, other.query, other.largest_row = support.contiguous(), query.contiguous(), bank_rows - 1
    return other


def rows_to_compute(x: Tensor, episodes: Episodes) -> tuple[Tensor, Episodes]:
    """Distinct rows of `x`, among them all that the episodes use, and the episodes as places among those.

    The host must wait to learn how many are in use. So a GPU takes them all, if the episodes could be using them all.
    """
    if not x.is_cpu and len(x) <= episodes.support.numel() + episodes.query.numel():
        return torch.arange(len(x), device=x.device), episodes
    rows, support, query = rows_in_use(episodes.support, episodes.query)
    return rows, with_rows(episodes, support, query, len(rows))


def compact(bank: Features, episodes: Episodes) -> tuple[list[Tensor], Episodes]:
    """A copy of the rows that the episodes use, and the episodes numbered to match."""
    rows, episodes = rows_to_compute(bank[0], episodes)
    return [x[rows] for x in bank], episodes


def on_rows_in_use(function: Callable[[Tensor], Tensor], x: Tensor, episodes: Episodes, at_once: int) -> Tensor:
    """`function` of the rows of `x` that the episodes use; the rest may be zeros. `x` may be larger than memory."""
    rows = rows_to_compute(x, episodes)[0]
    found = torch.cat([function(x[some]) for some in rows.split(at_once)])
    return found.new_zeros(len(x), found.shape[1]).index_copy(0, rows, found)


def wrong_size(part: Part, trained: object, given: object) -> InputError:
    return InputError(
        f"'{part.name}' was learned on {trained}, and these images give {given}: "
        "use the `image_size` that the model was trained at, or a head without learned parts."
    )
