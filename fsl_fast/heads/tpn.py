"""Label propagation (Liu et al. 2019, "Learning to Propagate Labels: Transductive Propagation Network")."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.backbones import MAP
from fsl_fast.backbones.layers import Conv
from fsl_fast.common.arrays import squared_distances, unit
from fsl_fast.common.options import Count, Fraction, Positive
from fsl_fast.heads.base import Features, Fitted, Shapes, VectorHead, check_side, nearest, on_rows_in_use
from fsl_fast.ops import Episodes
from fsl_fast.ops.episodes import membership
from fsl_fast.ops.solving import solved

ROWS_AT_ONCE = 256
LEAST_FACTOR = 1e-3


def sigma_network(channels: int, side: int) -> nn.Sequential:
    """A factor for each map's length scale, which starts near 1."""
    layers: list[nn.Module] = []
    for width in channels, 1:
        layers += [Conv(channels, width, 3, 1, 1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2, padding=1)]
        side = side // 2 + 1
    out = nn.Linear(2 * side**2, 1)
    nn.init.normal_(out.weight, std=0.01)
    nn.init.ones_(out.bias)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(side**2, 2 * side**2), nn.ReLU(), out)


class TPN(VectorHead):
    """Labels spread over the graph of each image's nearest `neighbours`, of which it is the first.

    Unit vectors have the length scale `sigma`. `channels` and `side` make a learned factor on it, for such maps.
    Alone, a query scores the logarithm of its mean affinity with each class.
    With `statistics=query`, the learned factor's BN normalises over the episode's support and queries, as the published
    code does. The adapter `batch-statistics` does the same for the backbone.
    """

    needs = (MAP,)
    transductive = True
    widening = 1.0  # of the length scale, in training only

    def __init__(
        self,
        *,
        neighbours: Count = 20,
        alpha: Fraction = 0.99,
        channels: Count | None = None,
        side: Count | None = None,
        sigma: Positive = 0.25,
        statistics: Literal["running", "query"] = "running",
    ) -> None:
        super().__init__()
        self.neighbours, self.alpha, self.side, self.sigma = neighbours, alpha, side, sigma
        self.scale = sigma_network(channels, side) if channels and side else None
        self.statistics, self.needs_every_class = statistics, statistics == "query"

    def describe(self) -> dict[str, Any]:
        """Results are keyed by this, so `statistics` is named only where it changes the formula that they had."""
        options = dict(self.options)
        if self.statistics == "running":
            del options["statistics"]
        return {"name": self.name, "options": options}

    def check(self, shapes: Shapes, ways: int) -> None:
        if self.scale is not None:
            check_side(self, self.side, shapes)

    def embed(self, maps: Tensor, together: bool = False) -> Tensor:
        """Points between which the affinity is exp(-|a - b|^2 / 2). `together`, BN takes these maps' statistics."""
        # Unit length lets one start suit every backbone. A graph with no edges, or only equal ones, has no gradient.
        points = unit(maps.mean((1, 2))) / (self.sigma * (self.widening if self.training else 1))
        if self.scale is None:
            return points
        factors = maps.permute(0, 3, 1, 2)
        for layer in self.scale:
            if together and isinstance(layer, nn.BatchNorm2d):
                factors = F.batch_norm(factors, None, None, layer.weight, layer.bias, training=True)
            else:
                factors = layer(factors)
        return points / factors.abs().clamp(min=LEAST_FACTOR)

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        members = membership(labels, ways).to(support[0].dtype)
        return {"points": self.embed(support[0]), "shares": members / members.sum(1, keepdim=True)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        origin, shares = fitted["points"].mean(0), fitted["shares"]
        distances = squared_distances(self.embed(queries[0]) - origin, fitted["points"] - origin)
        return (shares.log() - distances[:, None] / 2).logsumexp(-1)

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        # In float64: the inverse magnifies rounding by 1 / (1 - alpha).
        points = torch.cat([support, queries], 1).double()
        identity = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
        distances = squared_distances(points, points) * (1 - identity)
        near = nearest(distances, self.neighbours)
        weights = (-distances / 2).exp() * (near | near.mT)
        scaling = weights.sum(-1, keepdim=True).rsqrt()
        unknown = points.new_full((*queries.shape[:2], ways), 1 / ways)
        start = torch.cat([membership(labels, ways).mT.double(), unknown], 1)
        spread = solved(identity - self.alpha * scaling * weights * scaling.mT, start)
        return spread[:, support.shape[1] :]

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        if self.statistics == "query":
            return self.with_own_statistics(bank[0], episodes)
        at_once = len(bank[0]) if self.training else ROWS_AT_ONCE  # in training, the rows are BN's one batch
        return super().forward([on_rows_in_use(self.embed, bank[0], episodes, at_once)], episodes)

    def with_own_statistics(self, maps: Tensor, episodes: Episodes) -> Tensor:
        rows = torch.cat([episodes.support, episodes.query], 1)
        points = torch.stack([self.embed(maps[own], together=True) for own in rows])
        support, queries = points.tensor_split([episodes.support.shape[1]], 1)
        return self.solve(support, episodes.labels, episodes.ways, queries).to(points.dtype)
