"""How episodes share a device: in one wide stack, in lanes of their own on a GPU's streams, or something between."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast.adapt.lane import Descent, Lane, Start
from fsl_fast.adapt.schedule import train
from fsl_fast.adapt.stack import can_stack, draws_from_common_stream
from fsl_fast.backbones import Backbone
from fsl_fast.common.parts import seeded
from fsl_fast.common.progress import logger
from fsl_fast.ops.gpu.verdicts import remembered

MOST_LANES = 8  # a GPU has as many queues for launches
TRIAL_RATE, TIMED_STEPS = 0.01, 20
# Of a weight's first change. Rounding flips some activations, whereas a wrong gradient is off by its whole size.
TOLERANCES = {"float32": 0.3, "bfloat16": 0.6}


class Arrangement(NamedTuple):
    lanes: int
    width: int  # the episodes in each lane's stack
    captured: bool


def arrange(backbone: Backbone, like: Start, descent: Descent, episodes: int) -> Arrangement:
    """For up to so many `episodes` at once."""
    size = like.support_set.support.shape[-1]
    if backbone.device.type != "cuda":
        return Arrangement(1, episodes if episodes > 1 and can_stack(backbone, size) else 1, False)
    if draws_from_common_stream(backbone, size):  # lanes would take its numbers in any order
        return Arrangement(1, 1, False)
    # A timing must not decide a result that has to be reproducible.
    if episodes <= MOST_LANES or torch.are_deterministic_algorithms_enabled() or not can_stack(backbone, size):
        return _of_width(1, episodes)
    question = f"stack width: {backbone.describe()} {size} {descent.batch} {descent.precision} {episodes}"
    width = remembered(backbone.device, question, lambda: str(_fastest_width(backbone, like, descent, episodes)))
    return _of_width(int(width), episodes)


def _of_width(width: int, episodes: int) -> Arrangement:
    return Arrangement(min(MOST_LANES, episodes // width), width, True)


def _fastest_width(backbone: Backbone, like: Start, descent: Descent, episodes: int) -> int:
    """Stacks win where our grouped convolution takes the layers. cuDNN's may lose to a stream for each episode."""
    descent = replace(descent, lr=TRIAL_RATE, head_lr=TRIAL_RATE)
    with seeded(0, backbone.device):  # a verdict must not depend on the user's images
        noise = replace(like.support_set, support=torch.randn_like(like.support_set.support))
    start, wide = replace(like, support_set=noise, order=like.order[:1, : descent.batch]), episodes // 2
    (alone_seconds, alone), (wide_seconds, together) = (
        _trial(backbone, start, descent, _of_width(width, episodes)) for width in (1, wide)
    )
    errors = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-20) for a, b in zip(together, alone, strict=True)])
    if not errors.max() <= TOLERANCES[descent.precision]:
        logger.warning("Stacked episodes get other gradients than single ones on this GPU, so none will be stacked.")
        return 1
    return wide if wide_seconds < alone_seconds else 1


def _trial(backbone: Backbone, start: Start, descent: Descent, arrangement: Arrangement) -> tuple[float, list[Tensor]]:
    """The seconds that an episode takes for a few steps, and how the first changes the last episode's weights."""
    lanes = [Lane(backbone, start, arrangement.width, descent, captured=True) for _ in range(arrangement.lanes)]
    episodes = arrangement.lanes * arrangement.width

    def seconds(steps: int) -> float:
        began = time.perf_counter()
        train(lanes, [replace(start, order=start.order.expand(steps, -1))] * episodes)
        torch.cuda.synchronize(backbone.device)
        return (time.perf_counter() - began) / episodes

    seconds(1)
    adapted = lanes[-1].stack.states()[-1]
    changes = [adapted[name] - before.detach() for name, before in backbone.named_parameters() if before.ndim > 1]
    seconds(3)  # captures the graphs
    return seconds(2 * TIMED_STEPS) - seconds(TIMED_STEPS), changes
