"""Launches csrc/cpu/prototype_logits.h."""

from __future__ import annotations

from torch import Tensor

from fsl_fast.ops import native
from fsl_fast.ops.cpu.launching import dense, floats, prepare
from fsl_fast.ops.dispatch import kernel


@kernel("prototype_logits", "cpu")
def prototype_logits(
    features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool
) -> Tensor:
    bank, episodes, logits = prepare(features, support, labels, query, ways)
    native.call("prototype_logits", bank, episodes, cosine, logits, logits.new_empty(0, 0))
    return logits


@kernel("prototype_logits_backward", "cpu")
def prototype_logits_backward(
    grad: Tensor, features: Tensor, support: Tensor, labels: Tensor, query: Tensor, ways: int, cosine: bool
) -> Tensor:
    grad, bank = floats(grad, features)
    episodes = dense(support), dense(labels), dense(query), ways
    logits, norms = grad.new_empty(grad.shape), grad.new_empty(len(query), query.shape[1] + ways)
    if cosine:  # computed again, so that the caller is free to change the first logits in place
        native.call("prototype_logits", bank, episodes, cosine, logits, norms)
    gradient = bank.new_zeros(bank.shape)
    native.call("prototype_logits_backward", grad, bank, episodes, cosine, logits, norms, gradient)
    return gradient.to(features.dtype)
