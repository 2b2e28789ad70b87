"""How many episodes to fine-tune at once."""

from __future__ import annotations

import copy
import os

import torch
from torch import Tensor

from fsl_fast.adapt.base import SupportSet
from fsl_fast.backbones import Backbone
from fsl_fast.common.memory import free_bytes
from fsl_fast.common.options import Count, checked
from fsl_fast.common.parts import seeded

# By then every layer fills a large GPU. More would only add to the work that an interruption loses.
MOST_AT_ONCE = 32
# The rest is for cuDNN's workspaces, and for embedding and scoring the finished episodes.
SHARE_OF_FREE_MEMORY = 0.6


def group_size(backbone: Backbone, like: SupportSet, batch: int) -> int:
    """FSL_FAST_GROUP, or as many as a GPU has room for. A CPU is busy enough with one."""
    if chosen := os.environ.get("FSL_FAST_GROUP"):
        return checked("FSL_FAST_GROUP", chosen, Count)
    if backbone.device.type != "cuda":
        return 1
    return fitting(
        free_bytes(backbone.device), episode_bytes(backbone, like.support.shape[-1], batch, len(like.support))
    )


def fitting(free: int, each: int) -> int:
    """A power of two, so that a job mostly finds the verdicts that an earlier one left for its shapes."""
    room = max(1, min(MOST_AT_ONCE, int(SHARE_OF_FREE_MEMORY * free / each)))
    return 2 ** (room.bit_length() - 1)


def kept_for_gradient(network: Backbone, images: Tensor) -> dict[int, int]:
    """The bytes of each storage that a pass keeps for its gradient, by its address."""
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # the tensor itself would make a cycle with its graph, and never be freed

    with seeded(0, network.device), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        network(images)
    return kept


def episode_bytes(backbone: Backbone, size: int, batch: int, images: int) -> int:
    """An estimate, from what one pass over a minibatch keeps for its gradient."""
    network = copy.deepcopy(backbone).train().requires_grad_()
    minibatch = next(network.parameters()).new_zeros(batch, 3, size, size)
    kept = kept_for_gradient(network, minibatch)
    # What is kept includes the weights. There is a gradient for each part of it, and a graph is checked beside an eager
    # step. Three groups' images are held at once, as numbers and, with the queries, as bytes.
    return 4 * sum(kept.values()) + 6 * images * minibatch[0].nbytes
