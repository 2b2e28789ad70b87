"""BN statistics from the episode itself, support and queries together, as ANIL's and TPN's published code tests."""

from __future__ import annotations

import copy

import torch

from fsl_fast.adapt.base import Adapter, SupportSet, take_statistics
from fsl_fast.backbones import Backbone


class BatchStatistics(Adapter):
    transductive = True

    def forward(self, backbone: Backbone, support_set: SupportSet) -> Backbone:
        assert support_set.queries is not None
        adapted = copy.deepcopy(backbone).eval()
        take_statistics(adapted, torch.cat([support_set.support, support_set.queries]))
        return adapted
