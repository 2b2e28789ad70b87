"""Scores for support images from a head that was fitted without them, and without their near-copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast.classifier.file import Examples
from fsl_fast.classifier.near_copies import class_sizes
from fsl_fast.common.transfers import to_device
from fsl_fast.heads.base import LARGE_SUPPORT, QUERIES_AT_ONCE, Head, score_inductively
from fsl_fast.ops import Episodes

MOST_LEFT_OUT_SINGLY = 256  # beyond that, a fit for each image costs more than embedding it did
FOLDS_BEYOND = 20
THINNINGS = 24
ENOUGH_HELD_EVENLY = 300  # images


class HeldOut(NamedTuple):
    rows: Tensor  # [n] of the examples
    scores: Tensor  # [n,ways]
    method: str


def stratified_folds(labels: Tensor, folds: int) -> list[Tensor]:
    """Rows, dealt round so that no fold takes a whole class. A class's only example is in no fold."""
    spare = (labels.bincount()[labels] > 1).nonzero()[:, 0]
    return [spare[first::folds] for first in range(min(folds, len(spare)))]


def all_but(rows: Tensor, count: int) -> Tensor:
    """[E,count-n]: the numbers below `count` that each of `rows [E,n]` lacks. A mask would wait for a GPU."""
    taken = rows.new_zeros(len(rows), count).scatter_(1, rows, 1)
    return taken.argsort(dim=1, stable=True)[:, : count - rows.shape[1]]


def thinned(labels: Tensor, most: int, draws: int, seed: int) -> Tensor:
    """[draws,n]: the rows of random supports that have at most `most` of each class."""
    generator = torch.Generator().manual_seed(seed)
    members = torch.arange(len(labels)).split(class_sizes(labels))
    chosen = [rows[torch.rand(draws, len(rows), generator=generator).argsort(1)[:, :most]] for rows in members]
    return to_device(torch.cat(chosen, 1), labels.device)


def score_supports(head: Head, examples: Examples, support: Tensor, query: Tensor, seed: int) -> Tensor:
    """[E,Q,ways] from the rows `support [E,S]`, each of `query [E,Q]` on its own, as a fitted classifier scores it."""
    bank, labels, ways = examples.bank[: len(head.needs)], examples.labels[support], int(examples.labels.max()) + 1
    episodes = Episodes(support, labels, examples.held[query], ways, torch.full_like(query[:, 0], seed))
    return score_inductively(head, bank, episodes) if head.transductive else head(bank, episodes)


def score_folds(head: Head, examples: Examples, folds: Sequence[Tensor], seed: int) -> Tensor:
    """[n,ways] for the rows of the folds, in their order. Larger folds must come first."""
    scores = []
    for size in dict.fromkeys(map(len, folds)):
        query = torch.stack([fold for fold in folds if len(fold) == size])
        support = all_but(query, len(examples.labels))
        scores.append(score_supports(head, examples, support, query, seed).flatten(0, 1))
    return torch.cat(scores)


def hold_out(head: Head, examples: Examples, seed: int) -> HeldOut | None:
    """The head is fitted anew for each fold, so nothing that it chooses has seen the fold's labels."""
    count = len(examples.labels)
    singly = count <= MOST_LEFT_OUT_SINGLY
    if not (folds := stratified_folds(examples.labels, count if singly else FOLDS_BEYOND)):
        return None
    rows = torch.cat(folds)
    if count > LARGE_SUPPORT and (scores := _from_one_fit(head, examples)) is not None:
        return HeldOut(rows, scores[rows], "leave-one-out")
    method = "leave-one-out" if singly else f"{len(folds)}-fold"
    return HeldOut(rows, score_folds(head, examples, folds, seed), method)


def _from_one_fit(head: Head, examples: Examples) -> Tensor | None:
    needed, ways = len(head.needs), int(examples.labels.max()) + 1
    if (found := head.leave_one_out(examples.features[:needed], examples.labels, ways)) is None:
        return None
    fitted, scores = found
    # Leaving a group out hardly changes how the score of one of its images differs from that of their mean.
    for groups in (examples.held >= len(scores)).nonzero()[:, 0].split(QUERIES_AT_ONCE):
        image, mean = (
            head.score(fitted, [x[rows] for x in examples.bank[:needed]]) for rows in (examples.held[groups], groups)
        )
        scores[groups] += image - mean
    return scores


def hold_out_evenly(head: Head, examples: Examples, seed: int) -> HeldOut | None:
    """For classes of one small size, an image of each at a time: a lone image's class is short, and scores too low."""
    counts = examples.labels.bincount()
    if not 1 < int(counts.min()) == int(counts.max()) <= FOLDS_BEYOND:
        return None
    folds = stratified_folds(examples.labels, int(counts.max()))
    if len(examples.labels) > LARGE_SUPPORT:  # each fold costs a whole fit, and only one number is to come of them
        folds = folds[: math.ceil(ENOUGH_HELD_EVENLY / len(counts))]
    return HeldOut(torch.cat(folds), score_folds(head, examples, folds, seed), f"{len(folds)}-fold")
