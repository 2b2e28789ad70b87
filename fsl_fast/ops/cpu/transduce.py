"""Launches csrc/cpu/transduce.h."""

from __future__ import annotations

from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.cpu.launching import floats, readable
from fsl_fast.ops.dispatch import kernel
from fsl_fast.ops.episodes import allocate_scores


@kernel("transduce", "cpu")
def transduce(
    branches: list[Tensor],
    hidden: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    ways: int,
    passes: int,
) -> Tensor:
    belief = allocate_scores(weight, support, labels, query, ways)
    # The hidden banks are narrow. Converting one whole costs less than copying the branches' rows along with it.
    banks, episodes = readable([*branches, *floats(*hidden)], support, labels, query, ways)
    split = len(branches)
    native.call("transduce", banks[:split], banks[split:], *floats(weight), float(bias), episodes, passes, belief)
    return belief
