"""The largest sizes that the ops take. Past them memory or time would run out, and a kernel cannot be interrupted."""

from __future__ import annotations

import torch

from fsl_fast.common.errors import InputError

INDICES = 2**28  # E (S + Q)
SCORES = 2**31  # E Q ways; and DN4's kept neighbours
ROW = 2**24  # numbers in one row of a bank
SUPPORT = 2**28  # S D, which a solver holds in float64; and DN4's S P
TRANSDUCED = 2**14  # ways + Q, the side of a Gram matrix
ROUNDS = 10**6  # passes or epochs
LAYER = 2**32  # numbers in any one tensor of a layer
CHANNELS = 2**17


def require_at_most(limit: int, size: int, what: str) -> None:
    if not torch.compiler.is_exporting() and size > limit:  # there a size is a symbol, which this would constrain
        raise InputError(f"Too many {what}: {size:,}, where the limit is {limit:,}.")


def check_layer(places: int, inputs: int, outputs: int, taps: int = 1) -> None:
    """Of a layer that takes `inputs` channels to `outputs` at each of `places`, with `taps` weights a pair."""
    for channels in inputs, outputs:
        require_at_most(CHANNELS, channels, "channels")
        require_at_most(LAYER, places * channels, "numbers in a batch")
    require_at_most(LAYER, taps * inputs * outputs, "weights")
