"""Other libraries' outputs as the stages and the vector of `Backbone.run`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

MOST_PREFIX_TOKENS = 8  # a class token, and registers or a distillation token


def as_stage(output: object) -> Tensor | None:
    """A square map in either order of axes, or a square of tokens. None for anything else."""
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return None
    if output.ndim == 4:
        if output.shape[2] == output.shape[3]:
            return output
        return output.permute(0, 3, 1, 2) if output.shape[1] == output.shape[2] else None
    side = math.isqrt(output.shape[1])
    prefix = output.shape[1] - side**2
    if prefix == 0:
        return output.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    if prefix > MOST_PREFIX_TOKENS:
        return None
    return output if prefix == 1 else torch.cat([output[:, :1], output[:, prefix:]], 1)


def as_vector(output: Tensor) -> Tensor:
    """A map's mean; of tokens, the class token, or their mean where there is none."""
    if output.ndim == 2:
        return output
    stage = as_stage(output)
    if stage is None:
        return output.mean(1) if output.ndim == 3 else output.flatten(2).mean(2)
    return stage[:, 0] if stage.ndim == 3 else stage.mean((2, 3))
