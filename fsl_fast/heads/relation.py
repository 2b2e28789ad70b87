"""A learned comparison of two maps (Sung et al. 2018, "Learning to Compare: Relation Network")."""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.backbones import MAP
from fsl_fast.backbones.layers import Conv, draw_convolutions
from fsl_fast.common.errors import InputError
from fsl_fast.common.options import Count
from fsl_fast.heads.base import Features, Fitted, Head, Shapes, check_side
from fsl_fast.ops import Episodes
from fsl_fast.ops.episodes import class_means

HIDDEN = 8


class Relation(Head):
    """Scores are the relations before their sigmoid.

    With `statistics=query`, BN normalises over all of an episode's pairs, as the published code does.
    """

    needs = (MAP,)

    def __init__(
        self,
        *,
        channels: Count | None = None,
        side: Count | None = None,
        statistics: Literal["running", "query"] = "running",
    ) -> None:
        super().__init__()
        if channels is None or side is None:
            raise InputError(
                "The head 'relation' is learned in training: it needs a model trained with `method='relationnet'`."
            )
        self.side = side
        self.transductive = self.needs_every_class = statistics == "query"
        # A convolution of two stacked maps is a sum of two, so each map is convolved once, not once for each pair.
        self.of_class, self.of_query, self.of_pair = (Conv(channels, channels, 3, 1, 1, bias=False) for _ in range(3))
        self.first_bn, self.second_bn = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        self.out = nn.Sequential(nn.Linear(channels * max(1, side // 4) ** 2, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))
        draw_convolutions(self)

    def check(self, shapes: Shapes, ways: int) -> None:
        check_side(self, self.side, shapes)

    def relate(self, classes: Tensor, queries: Tensor, together: bool) -> Tensor:
        def finish(maps: Tensor, bn: nn.BatchNorm2d) -> Tensor:
            maps = F.batch_norm(maps, None, None, bn.weight, bn.bias, training=True) if together else bn(maps)
            return F.max_pool2d(maps, min(2, maps.shape[-1])).relu()

        pairs = self.of_query(queries.permute(0, 3, 1, 2))[:, None] + classes
        maps = finish(self.of_pair(finish(pairs.flatten(0, 1), self.first_bn)), self.second_bn)
        return self.out(maps.flatten(1)).view(-1, classes.shape[0])

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        means = class_means(support[0].flatten(1), labels, ways).unflatten(1, support[0].shape[1:])
        return {"classes": self.of_class(means.permute(0, 3, 1, 2)).contiguous()}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return self.relate(fitted["classes"], queries[0], together=False)

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        scores = []
        for support, labels, query in zip(episodes.support, episodes.labels, episodes.query, strict=True):
            classes = self.fit([bank[0][support]], labels, episodes.ways)["classes"]
            scores.append(self.relate(classes, bank[0][query], together=self.transductive))
        return torch.stack(scores)
