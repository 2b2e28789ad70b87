"""Each CPU kernel's contest, the work that it cannot avoid, and the ceilings of this machine."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import contests
import torch
import torch.nn.functional as F
from contests import Contest, Run
from torch import Tensor

from fsl_fast import ops
from fsl_fast.ops import native


def best_seconds(runs: list[Run], rounds: int = 3, seconds: float = 2.0) -> list[float]:
    """Each run's shortest time. They take turns, so that noise falls on all alike."""
    best, done, deadline = [float("inf")] * len(runs), 0, time.perf_counter() + seconds
    while done < rounds or time.perf_counter() < deadline:
        for place, run in enumerate(runs):
            started = time.perf_counter()
            run()
            best[place] = min(best[place], time.perf_counter() - started)
        done += 1
    return best


def ceilings() -> tuple[float, float]:
    """Float32 multiply-adds a second from registers, and bytes a second read from memory, on torch's threads."""
    counts, numbers = torch.empty(8 * native.threads()), torch.ones(2**26)
    arithmetic, reading = best_seconds([partial(native.call, "multiply_adds", 200_000, counts), numbers.sum])
    return counts.sum().item() / arithmetic, numbers.nbytes / reading


def _both_ways(ours: Callable[..., Tensor], eager: Callable[..., Tensor], *inputs: Tensor) -> Contest:
    """Forward and backward, with both sides channels-last."""
    leaves = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    upstream = torch.randn_like(eager(*leaves))

    def step(layer: Callable[..., Tensor]) -> Run:
        return lambda: torch.autograd.grad(layer(*[leaf.requires_grad_() for leaf in leaves]), leaves, upstream)

    return Contest(step(ours), step(eager), lambda wrap: step(wrap(eager)))


def conv3x3(channels: int, side: int) -> Contest:
    inputs = torch.randn(16, channels, side, side), torch.randn(channels, channels, 3, 3)
    return _both_ways(ops.conv3x3, partial(F.conv2d, padding=1), *inputs)


def bn_pool_relu() -> Contest:
    def eager(z: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return F.max_pool2d(F.batch_norm(z, None, None, gamma, beta, True).relu_(), 2)

    return _both_ways(partial(ops.bn_pool_relu, pool="floor"), eager, torch.randn(64, 64, 84, 84), *torch.rand(2, 64))


@dataclass(frozen=True)
class Kernel:
    contest: Callable[[], Contest]
    multiply_adds: float  # of its own algorithm, with one in float64 counted as two
    memory_bytes: float = 0  # where its data is larger than a cache

    def share_of_ceiling(self, seconds: float, arithmetic: float, bandwidth: float) -> str:
        least, bound = max((self.multiply_adds / arithmetic, "arithmetic"), (self.memory_bytes / bandwidth, "memory"))
        return f"{least / seconds:.0%} of {bound}"


MAP_BYTES = 4 * 64 * 64 * 84**2
SOLVER = 2 * (25 * 13 + 75 * 25) * 640  # the products with the support; the iterations are too small to count
KERNELS = {
    "prototype_logits": Kernel(partial(contests.prototype_logits, ops, 600, 640), 600 * 75 * 5 * 640),
    "transduce": Kernel(partial(contests.transduce, ops, 2, (18432, 30976) * 2), 2 * 3240 * 98816, 800 * 98816),
    "dn4_logits-64": Kernel(partial(contests.dn4_logits, ops, 1, 441, 64), 75 * 25 * 441**2 * 64),
    "dn4_logits-640": Kernel(partial(contests.dn4_logits, ops, 8, 25, 640), 8 * 75 * 25 * 25**2 * 640),
    "linear_bn_relu-64": Kernel(partial(contests.linear_bn_relu, ops, 40_000, 64), 3 * 40_000 * 64**2),
    "linear_bn_relu-640": Kernel(partial(contests.linear_bn_relu, ops, 128, 640), 3 * 128 * 640**2),
    "logistic_logits": Kernel(partial(contests.logistic_logits, ops, 600, 640), 600 * SOLVER),
    "sgd_logits": Kernel(partial(contests.sgd_logits, ops, 600, 640, 100), 600 * SOLVER),
    # Three convolutions of 81 products a tile of 7 x 7.
    "conv3x3-64": Kernel(partial(conv3x3, 64, 84), 3 * 16 * 12**2 * 81 * 64**2),
    "conv3x3-320": Kernel(partial(conv3x3, 320, 21), 3 * 16 * 3**2 * 81 * 320**2),
    # Four readings and one writing of the maps, and three passes over the pooled ones.
    "bn_pool_relu": Kernel(bn_pool_relu, 0, (5 + 3 / 4) * MAP_BYTES),
}
