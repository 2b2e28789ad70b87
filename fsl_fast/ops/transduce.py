"""Meta-confidence transduction (Kye et al., "Meta-Learned Confidence for Few-shot Learning")."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.ops import limits
from fsl_fast.ops.dispatch import define, is_exporting, reference_gradients, use_kernel
from fsl_fast.ops.episodes import EPISODES, Episodes, allocate_scores, in_chunks, membership, score_dtype
from fsl_fast.ops.prototype_logits import prototype_scores


def transduce(
    branches: Sequence[Tensor],
    hidden: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    episodes: Episodes,
    passes: int = 11,
) -> Tensor:
    """Probabilities q [E,Q,ways] after the queries have refined the prototypes. The gradient is the reference's.

    In each pass,

        P_c    = (sum of class c's support + sum_j q[j,c] x_j) / (shots_c + sum_j q[j,c]), and hidden likewise
        q[j,:] = mean over branches of softmax_c(-|unit(x_j)/s_j - unit(P_c)/s_c|^2)

    Args:
        branches, hidden: For each branch, the banks [M,D_b] and [M,H] whose rows `episodes` name.
        weight, bias: [H] and one number. A row's length scale is s = softplus(<weight, relu(hidden)> + bias).
        passes: q starts at 0, so one pass is inductive.

    >>> q = transduce([torch.randn(100, 64)], [torch.randn(100, 16)], torch.randn(16), torch.zeros(()), episodes)
    """
    if not branches or len(branches) != len(hidden):
        raise InputError(f"transduce needs a hidden bank for each branch, not {len(hidden)} for {len(branches)}.")
    for i, (branch, h) in enumerate(zip(branches, hidden, strict=True)):
        episodes = episodes.over(branch, f"branches[{i}]").over(h, f"hidden[{i}]", "M,H")
        if h.shape[1:] != weight.shape:
            raise InputError(f"weight must be [{h.shape[1]}] to match hidden[{i}], not {list(weight.shape)}.")
    if bias.numel() != 1:
        raise InputError(f"bias must be one number, not {list(bias.shape)}.")
    if passes < 1:
        raise InputError(f"passes must be at least 1, not {passes}.")
    limits.require_at_most(limits.ROUNDS, passes, "passes")
    limits.require_at_most(limits.TRANSDUCED, episodes.ways + episodes.query.shape[1], "classes and queries together")
    tensors = *branches, *hidden, weight, bias
    if any(tensor.device != weight.device for tensor in tensors):
        raise InputError("branches, hidden, weight and bias must be on one device.")
    run = operator if use_kernel("transduce", *tensors, episodes=episodes, passes=passes) else reference
    return run(list(branches), list(hidden), weight, bias.reshape(()), *episodes.arguments, passes)


def prototype_shares(members: Tensor, belief: Tensor) -> Tensor:
    """[...,ways,S+Q]: each image's weight in each prototype, from `members [...,ways,S]` and `belief [...,Q,ways]`."""
    shares = torch.cat([members, belief.mT], -1)
    return shares / shares.sum(-1, keepdim=True)


def distance_logits(query: Tensor, centres: Tensor) -> Tensor:
    """[...,Q,ways]: -|z - P|^2 by one product, less the query's own term, which no softmax sees."""
    return 2 * query @ centres.mT - centres.square().sum(-1).unsqueeze(-2)


def reference(
    branches: Sequence[Tensor],
    hidden: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    ways: int,
    passes: int,
) -> Tensor:
    dtype = score_dtype(branches[0])
    # An exported graph would hold the differences to all the classes at once, and branches are wide.
    logits = distance_logits if is_exporting() else prototype_scores

    def embed(x: Tensor, h: Tensor) -> Tensor:
        return F.normalize(x, dim=-1) / F.softplus(h.relu() @ weight.to(dtype) + bias.to(dtype)).unsqueeze(-1)

    def score(part: slice) -> Tensor:
        rows, first_query = torch.cat([support[part], query[part]], 1), support.shape[1]
        banks = [(x[rows].to(dtype), h[rows].to(dtype)) for x, h in zip(branches, hidden, strict=True)]
        queries = [embed(x[:, first_query:], h[:, first_query:]) for x, h in banks]
        members = membership(labels[part], ways).to(dtype)
        belief = members.new_zeros(*query[part].shape, ways)
        for _ in range(passes):
            shares = prototype_shares(members, belief)
            centres = [embed(shares @ x, shares @ h) for x, h in banks]
            votes = [logits(z, p).softmax(-1) for z, p in zip(queries, centres, strict=True)]
            belief = torch.stack(votes).mean(0)
        return belief

    return in_chunks(score, support, query, sum(branch.shape[1] for branch in branches))


def allocate(branches: list[Tensor], hidden: list[Tensor], weight: Tensor, bias: Tensor, *episodes: Any) -> Tensor:
    return allocate_scores(weight, *episodes)


operator = define(
    "transduce",
    f"(Tensor[] branches, Tensor[] hidden, Tensor weight, Tensor bias, {EPISODES}, int passes) -> Tensor",
    allocate,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    branches, hidden, *tensors, ctx.ways, ctx.passes = inputs
    ctx.save_for_backward(*branches, *hidden, *tensors)
    ctx.branches = len(branches)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    def regroup(flat: Sequence[Any]) -> tuple[Any, ...]:
        count = ctx.branches
        return list(flat[:count]), list(flat[count : 2 * count]), *flat[2 * count :]

    def run(*flat: Tensor) -> Tensor:
        arguments = *regroup(flat), ctx.ways, ctx.passes
        return reference(*arguments)

    return *regroup(reference_gradients(run, ctx.saved_tensors, grad)), None, None


torch.library.register_autograd(operator, _backward, setup_context=_save)
