"""FWT (Tseng et al. 2020, "Cross-Domain Few-Shot Classification via Learned Feature-Wise Transformation").

Scaling and shifting a normalisation's output is the same as changing its own scale and shift. So the noise goes into
those, and neither the backbone nor its fused kernels know of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast.backbones import Backbone
from fsl_fast.backbones.base import Staged
from fsl_fast.backbones.layers import ConvBN
from fsl_fast.common.errors import InputError

NORMALISATIONS = nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm


def block_ends(backbone: Backbone) -> Iterator[nn.Module | None]:
    """The last normalisation of each block's main path, and that of its skip path. A ResNet's stem is no block."""
    if not isinstance(backbone, Staged):
        for name, block in backbone.named_modules():
            if "." in name:  # below another library's network itself
                yield from [layer for layer in block.children() if isinstance(layer, NORMALISATIONS)][-1:]
    elif blocks := [block for block in backbone.modules() if hasattr(block, "skip")]:
        for block in blocks:
            main = [unit for unit in block.children() if isinstance(unit, ConvBN) and unit is not block.skip]
            yield from (unit.bn for unit in (main[-1], block.skip) if isinstance(unit, ConvBN))
    else:
        yield from (unit.bn for unit in backbone.modules() if isinstance(unit, ConvBN))


def perturbed(backbone: Backbone, scale: float, shift: float) -> dict[str, Tensor]:
    """Parameters under which each block's x becomes (1 + scale e1) x + shift e2, with e1 and e2 normal per channel."""
    ends, changed = set(block_ends(backbone)), {}
    layer: Any
    for name, layer in backbone.named_modules():
        if layer in ends and layer.bias is not None:
            factor = 1 + scale * torch.randn_like(layer.weight)
            changed[f"{name}.weight"] = factor * layer.weight
            changed[f"{name}.bias"] = factor * layer.bias + shift * torch.randn_like(layer.bias)
    if not changed:
        raise InputError(f"fwt acts on the normalisation layers of blocks, and {backbone.name} has none: turn it off.")
    return changed
