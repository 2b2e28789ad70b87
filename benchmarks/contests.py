"""Each head's op beside plain PyTorch, on the default device. `ops` is passed in, since a build may come first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import getmodule
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WAYS, SHOTS, QUERIES = 5, 5, 15

Run = Callable[[], Any]


@dataclass
class Contest:
    """`eager` is the form in published few-shot code, and `batched(wrap)` the fastest one known in plain PyTorch.

    It passes the function that torch.compile can take through `wrap`.
    """

    ours: Run
    eager: Run
    batched: Callable[[Callable[..., Any]], Run]
    eager_share: float = 1.0  # of the episodes, where all of them would take too long


def features(*shape: int) -> Tensor:
    """Non-negative and correlated, as a trained backbone's are."""
    mixed = torch.randn(*shape[:-1], 12) @ torch.randn(12, shape[-1]) / 4
    return (mixed + 0.5 * torch.randn(*shape) + 0.3).relu()


def sample(rows: int, count: int, ways: int = WAYS, shots: int = SHOTS) -> Any:
    from fsl_fast import Episodes

    picks = torch.rand(count, rows).argsort()[:, : ways * (shots + QUERIES)]
    labels = torch.arange(ways).repeat_interleave(shots).repeat(count, 1)
    return Episodes(picks[:, : ways * shots], labels, picks[:, ways * shots :], ways)


def prototype_logits(ops: Any, count: int, width: int) -> Contest:
    bank, episodes = features(2000, width), sample(2000, count)

    def eager() -> Tensor:
        pairs = zip(episodes.support, episodes.query, strict=True)
        return torch.stack(
            [-(bank[q][:, None] - bank[s].view(WAYS, SHOTS, -1).mean(1)).pow(2).sum(-1) for s, q in pairs]
        )

    def batched() -> Tensor:
        centres = F.embedding(episodes.support, bank).view(count, WAYS, SHOTS, -1).mean(2)
        dots = F.embedding(episodes.query, bank) @ centres.mT
        return 2 * dots - bank.square().sum(1)[episodes.query][..., None] - centres.square().sum(-1)[:, None]

    return Contest(partial(ops.prototype_logits, bank, episodes), eager, lambda wrap: wrap(batched))


def transduce(ops: Any, count: int, widths: tuple[int, ...], ways: int = WAYS, shots: int = SHOTS) -> Contest:
    rows = 2 * ways * (shots + QUERIES)
    branches, hidden = [features(rows, width) for width in widths], [torch.randn(rows, 16) for _ in widths]
    weight, bias, episodes = 0.05 * torch.randn(16), torch.tensor(-1.0), sample(rows, count, ways, shots)
    identity = torch.eye(ways).expand(count, -1, -1)

    def scale(h: Tensor) -> Tensor:
        return F.softplus(h.relu() @ weight + bias)

    def alone(support: Tensor, query: Tensor) -> Tensor:
        parts = [
            [(x[support].view(ways, shots, -1).sum(1), x[query]) for x in both]
            for both in zip(branches, hidden, strict=True)
        ]
        scaled = [F.normalize(x) / scale(h)[:, None] for (_, x), (_, h) in parts]
        belief = weight.new_zeros(len(query), ways)
        for _ in range(11):
            mass, votes = shots + belief.sum(0)[:, None], []
            for ((x_sum, x), (h_sum, h)), z in zip(parts, scaled, strict=True):
                centres = F.normalize(x_sum + belief.T @ x) / scale((h_sum + belief.T @ h) / mass)[:, None]
                votes.append((-(z[:, None] - centres).pow(2).sum(-1)).softmax(1))
            belief = torch.stack(votes).mean(0)
        return belief

    def gather(x: Tensor) -> Tensor:
        sums = F.embedding(episodes.support, x).view(count, ways, shots, -1).sum(2)
        return torch.cat([sums, F.embedding(episodes.query, x)], 1)

    def one_pass(gram: Tensor, h: Tensor, factors: Tensor, belief: Tensor) -> Tensor:
        shares = torch.cat([identity, belief], 1) / (shots + belief.sum(1, keepdim=True))
        dots, scales = gram @ shares, scale(shares.mT @ h)[:, :, None]
        cosines = dots[:, :, ways:] * factors[..., None] / (dots * shares).sum(2, keepdim=True).sqrt()
        return (2 * cosines / scales - scales**-2).softmax(-1).mean(0)

    def on_gram(step: Callable[..., Tensor]) -> Tensor:
        gram, h = torch.stack([x @ x.mT for x in map(gather, branches)]), torch.stack(list(map(gather, hidden)))
        factors = 1 / (gram.diagonal(dim1=2, dim2=3)[..., ways:].sqrt() * scale(h[:, :, ways:]))
        belief = gram.new_zeros(*episodes.query.shape, ways)
        for _ in range(11):
            belief = step(gram, h, factors, belief)
        return belief

    return Contest(
        partial(ops.transduce, branches, hidden, weight, bias, episodes),
        lambda: torch.stack(list(map(alone, episodes.support, episodes.query))),
        lambda wrap: partial(on_gram, wrap(one_pass)),
    )


def dn4_logits(ops: Any, count: int, positions: int, width: int) -> Contest:
    bank, episodes = features(200, positions, width), sample(200, count)

    def broadcast(support: Tensor, query: Tensor) -> Tensor:
        classes = F.normalize(bank[support], dim=-1).view(WAYS, -1, width)
        return (F.normalize(bank[query], dim=-1)[:, None] @ classes.mT).topk(3).values.sum((2, 3))

    def one_product(support: Tensor, query: Tensor) -> Tensor:
        cosines = F.normalize(bank[query], dim=-1) @ F.normalize(bank[support], dim=-1).flatten(0, 1).T
        return cosines.unflatten(2, (WAYS, -1)).topk(3).values.sum((1, 3))

    def each(score: Callable[..., Tensor]) -> Run:
        return lambda: torch.stack(list(map(score, episodes.support, episodes.query)))

    return Contest(partial(ops.dn4_logits, bank, episodes), each(broadcast), lambda wrap: each(wrap(one_product)))


def linear_bn_relu(ops: Any, rows: int, width: int) -> Contest:
    """Forward and backward in training. The result is the weight's gradient."""
    given = features(rows, width), torch.randn(width, width) / width**0.5, *(torch.rand(3, width) + 0.5)
    leaves, running = [tensor.clone().requires_grad_() for tensor in given], (torch.zeros(width), torch.ones(width))
    upstream = torch.randn(rows, width)

    def plain(x: Tensor, weight: Tensor, bias: Tensor, gamma: Tensor, beta: Tensor, *rest: Any) -> Tensor:
        return F.batch_norm(F.linear(x, weight, bias), *running, gamma, beta, True).relu()

    def step(layer: Callable[..., Tensor]) -> Run:
        return lambda: torch.autograd.grad(layer(*leaves, *running, True), leaves, upstream)[1]

    return Contest(step(ops.linear_bn_relu), step(plain), lambda wrap: step(wrap(plain)))


def logistic_logits(ops: Any, count: int, width: int, ways: int = WAYS, shots: int = SHOTS) -> Contest:
    from sklearn.linear_model import LogisticRegression

    bank, episodes = F.normalize(features(2000, width)), sample(2000, count, ways, shots)
    few = episodes[: min(count, 20)]

    def eager() -> None:
        for support, labels, query in zip(few.support, few.labels, few.query, strict=True):
            model = LogisticRegression(max_iter=1000).fit(bank[support].cpu().numpy(), labels.cpu().numpy())
            model.decision_function(bank[query].cpu().numpy())

    arguments = bank, episodes.support, episodes.labels, episodes.query, ways, 1.0
    ours, reference = partial(ops.logistic_logits, bank, episodes), getmodule(ops.logistic_logits).reference
    return Contest(ours, eager, lambda wrap: partial(wrap(reference), *arguments), len(few) / count)


def sgd_logits(ops: Any, count: int, width: int, epochs: int) -> Contest:
    bank, episodes = F.normalize(features(2000, width)), sample(2000, count)
    start, order = torch.randn(count, WAYS, width + 1) / width**0.5, torch.rand(count, epochs, WAYS * SHOTS).argsort()
    targets = F.one_hot(episodes.labels, WAYS).float()

    def eager() -> None:
        head = torch.nn.Linear(width, WAYS, device=bank.device)
        optimizer = torch.optim.SGD(head.parameters(), 0.01, 0.9, 0.9, 0.001)
        for chosen in (chosen for epoch in order[0] for chosen in epoch.split(4)):
            optimizer.zero_grad()
            F.cross_entropy(head(bank[episodes.support[0, chosen]]), episodes.labels[0, chosen]).backward()
            optimizer.step()

    def slope(head: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
        x, wanted = (tensor.take_along_dim(chosen[..., None], 1) for tensor in (x, targets))
        return ((x @ head.mT).softmax(-1) - wanted).mT @ x / chosen.shape[1] + 0.001 * head

    def batched(slope: Callable[..., Tensor]) -> Tensor:
        head, velocity, x = start, None, F.pad(bank[episodes.support], (0, 1), value=1.0)
        for chosen in (chosen for epoch in order.unbind(1) for chosen in epoch.split(4, 1)):
            velocity = slope(head, x, chosen) if velocity is None else velocity.lerp(slope(head, x, chosen), 0.1)
            head = head.add(velocity, alpha=-0.01)
        return F.pad(bank[episodes.query], (0, 1), value=1.0) @ head.mT

    ours = partial(ops.sgd_logits, bank, episodes, epochs=epochs, start=start, order=order)
    return Contest(ours, eager, lambda wrap: partial(batched, wrap(slope)), 1 / count)
