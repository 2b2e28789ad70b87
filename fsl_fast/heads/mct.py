"""Meta-confidence transduction (Kye et al. 2020, "Meta-Learned Confidence for Few-shot Learning")."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast import ops
from fsl_fast.backbones import Feature
from fsl_fast.common.options import Count, Positive
from fsl_fast.heads.base import Features, Fitted, Head, on_rows_in_use
from fsl_fast.ops.episodes import class_means
from fsl_fast.ops.transduce import distance_logits

SIDE = 6  # of the map that the published length scale reads
HIDDEN = (SIDE - 2) ** 2
ROWS_AT_ONCE = 256


class LengthScale(nn.Module):
    """One positive number for each [H,W,C] map. Maps of another side are pooled or stretched to the published one."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, 1, 3)
        nn.init.kaiming_normal_(self.conv.weight, nonlinearity="linear")  # variance 1 / fan-in
        nn.init.zeros_(self.get_parameter("conv.bias"))
        self.bn = nn.BatchNorm2d(1, eps=2e-5)
        self.out = nn.Linear(HIDDEN, 1)

    def hidden(self, maps: Tensor) -> Tensor:
        """Affine in eval mode, so a prototype's is the weighted mean of its members'."""
        maps = maps.permute(0, 3, 1, 2)
        if maps.shape[2:] != (SIDE, SIDE):
            maps = F.adaptive_avg_pool2d(maps, SIDE)
        return self.bn(self.conv(maps)).flatten(1)

    def readout(self) -> tuple[Tensor, Tensor]:
        return self.out.weight[0], self.out.bias[0]

    def forward(self, maps: Tensor) -> Tensor:
        weight, bias = self.readout()
        return F.softplus(self.hidden(maps).relu() @ weight + bias)


class FixedScale(LengthScale):
    """The same length for every map, for a backbone that was trained without MCT."""

    raw: Tensor

    def __init__(self, length: float) -> None:
        nn.Module.__init__(self)
        before_softplus = length + math.log(-math.expm1(-length))
        self.register_buffer("raw", torch.tensor(before_softplus), persistent=False)

    def hidden(self, maps: Tensor) -> Tensor:
        return maps.new_zeros(maps.shape[0], 1)

    def readout(self) -> tuple[Tensor, Tensor]:
        return self.raw.new_zeros(1), self.raw


def branch_logits(queries: Tensor, prototypes: Tensor, query_scales: Tensor, prototype_scales: Tensor) -> Tensor:
    """-|unit(x)/s_x - unit(P)/s_P|^2 over whole maps, less the query's own term, which no softmax sees."""
    x = F.normalize(queries.flatten(1)) / query_scales[:, None]
    p = F.normalize(prototypes.flatten(1)) / prototype_scales[:, None]
    return distance_logits(x, p)


class MCT(Head):
    """Queries join the prototypes in proportion to their confidence, `passes` times over; one pass is inductive.

    `channels` makes a learned length scale for maps of that depth; without it every length is `scale`.
    `confidence` says whether augmented views share one confidence matrix, or each keeps its own.
    """

    needs = tuple(Feature("map", stage, mirrored) for mirrored in (False, True) for stage in (-1, -2))
    needs_every_class = exports_episodes = True

    def __init__(
        self,
        *,
        passes: Count = 11,
        confidence: Literal["shared", "per-view"] = "shared",
        channels: Count | None = None,
        scale: Positive = 0.25,
    ) -> None:
        super().__init__()
        self.passes, self.confidence = passes, confidence
        self.transductive = passes > 1
        self.scale = LengthScale(channels) if channels else FixedScale(scale)

    def vote(self, prototypes: Features, queries: Features) -> Tensor:
        """One pass: the mean of the branches' probabilities. An earlier stage borrows the last one's lengths."""
        votes = []
        for last in range(0, len(queries), 2):
            scales = self.scale(queries[last]), self.scale(prototypes[last])
            votes += [branch_logits(queries[b], prototypes[b], *scales).softmax(1) for b in (last, last + 1)]
        return torch.stack(votes).mean(0)

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        means = [class_means(maps.flatten(1), labels, ways).unflatten(1, maps.shape[1:]) for maps in support]
        return {f"branch{branch}": prototypes for branch, prototypes in enumerate(means)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return _log(self.vote([fitted[f"branch{branch}"] for branch in range(len(queries))], queries))

    def forward(self, bank: Features, episodes: ops.Episodes) -> Tensor:
        hidden = []
        for last in bank[::2]:
            of_last = on_rows_in_use(self.scale.hidden, last, episodes, ROWS_AT_ONCE)
            hidden += [of_last, of_last]  # the earlier stage borrows the last one's lengths
        branches = [maps.flatten(1) for maps in bank]
        return _log(ops.transduce(branches, hidden, *self.scale.readout(), episodes, self.passes))

    def over_views(self, banks: Sequence[Features], episodes: ops.Episodes) -> Tensor:
        if self.confidence == "per-view":
            return super().over_views(banks, episodes)
        return self([maps for bank in banks for maps in bank], episodes)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()
