"""Parts of a loss that mixed precision must not reach."""

from __future__ import annotations

import torch
from torch import Tensor


def full_precision(like: Tensor) -> torch.autocast:
    """Turns off the trainer's autocast on that tensor's device.

    A step taken within a loss starts from the rounded result of the last, so bfloat16's error compounds. It left the
    gradients of MAML, BOIL and ATA, and also RelationNet's, at a cosine of as little as 0.5 to 0.9 to the true ones.
    """
    return torch.autocast(like.device.type, enabled=False)
