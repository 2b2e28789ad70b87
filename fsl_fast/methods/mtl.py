"""MTL (Sun et al. 2019, "Meta-Transfer Learning for Few-Shot Learning"), without hard-task mining."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from fsl_fast.common.options import Positive
from fsl_fast.methods.anil import ANIL, ANILRecipe


@dataclass(frozen=True, kw_only=True)
class MTLRecipe(ANILRecipe):
    former_defaults: ClassVar[dict[str, Any]] = {"frozen_start": "backbone"}

    pretrain: bool = True
    frozen_start: Literal["uniform", "backbone"] = "uniform"  # how convolutions that were never trained are drawn
    lr: Positive = 0.005
    inner_rate: float = 0.01
    inner_steps: int = 10
    first_order: bool = True


class ScaleAndShift(nn.Module):
    """A frozen convolution's weights, times a scale for each pair of channels, and its bias plus a shift."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        conv.requires_grad_(False)
        self.register_buffer("weight", conv.weight.clone())
        self.register_buffer("bias", None if conv.bias is None else conv.bias.clone())
        self.scale = nn.Parameter(torch.ones_like(conv.weight[:, :, :1, :1]))
        self.shift = None if conv.bias is None else nn.Parameter(torch.zeros_like(conv.bias))

    def forward(self) -> dict[str, Tensor]:
        shifted = {} if self.bias is None or self.shift is None else {"bias": self.bias + self.shift}
        return {"weight": self.weight * self.scale, **shifted}


class MTL(ANIL):
    recipe_type = MTLRecipe
    static_loss = True
    recipe: MTLRecipe

    def build(self) -> None:
        super().build()
        nn.init.kaiming_normal_(self.head.start.weight)
        nn.init.zeros_(self.head.start.bias)
        convolutions = {name: layer for name, layer in self.backbone.named_modules() if isinstance(layer, nn.Conv2d)}
        if self.recipe.frozen_start == "uniform" and not self.backbone.pretrained:
            for conv in convolutions.values():
                conv.reset_parameters()  # within 1 / sqrt(fan-in), as the published code's own layers start
        self.names = list(convolutions)
        self.transfers = nn.ModuleList(map(ScaleAndShift, convolutions.values()))

    def transferred(self) -> dict[str, Tensor]:
        pairs = zip(self.names, self.transfers, strict=True)
        return {f"{name}.{key}": tensor for name, transfer in pairs for key, tensor in transfer().items()}

    def embed(self, images: Tensor) -> Tensor:
        return self.projector(torch.func.functional_call(self.backbone, self.transferred(), images))

    def sync_backbone(self) -> None:
        self.backbone.load_state_dict(self.transferred(), strict=False)
