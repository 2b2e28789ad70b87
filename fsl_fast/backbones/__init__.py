"""The papers' networks, and any timm model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fsl_fast.backbones.base import LOGITS, MAP, VECTOR, Backbone, Feature
from fsl_fast.backbones.conv64f import Conv64F
from fsl_fast.backbones.layers import ConvBN
from fsl_fast.backbones.resnet import resnet10, resnet18
from fsl_fast.backbones.resnet12 import resnet12, resnet12_mct
from fsl_fast.common.errors import unknown
from fsl_fast.common.parts import build

__all__ = ["BACKBONES", "LOGITS", "MAP", "TIMM", "VECTOR", "Backbone", "Feature", "create", "freeze"]

TIMM = "timm/"
BACKBONES: dict[str, Callable[..., Backbone]] = {
    "conv64f": Conv64F,
    "resnet10": resnet10,
    "resnet12": resnet12,
    "resnet12-mct": resnet12_mct,
    "resnet18": resnet18,
}

Module = TypeVar("Module", bound=nn.Module)


def create(name: str, *, pretrained: bool = True, **options: Any) -> Backbone:
    """A module whose `forward` returns the feature vector. Only timm's models have `pretrained` weights to load."""
    if name.startswith(TIMM):
        from fsl_fast.backbones.timm_model import TimmModel  # importing timm takes seconds

        return build(name, TimmModel, options, name.removeprefix(TIMM), pretrained)
    if name not in BACKBONES:
        raise unknown("backbone", name, [*BACKBONES, f"{TIMM}NAME"])
    return build(name, BACKBONES[name], options)


def freeze(module: Module) -> Module:
    """A copy for inference: eval mode, channels last, and the papers' BN layers folded into their convolutions."""
    frozen = copy.deepcopy(module).eval()
    for layer in list(frozen.modules()):
        if isinstance(layer, ConvBN):
            layer.fold()
    return frozen.requires_grad_(False).to(memory_format=torch.channels_last)
