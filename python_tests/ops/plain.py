"""Each op as published code writes it, one episode at a time and sharing nothing with fsl_fast.

In float64 these are the truth. In float32 they set how much error an op may have.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image


def _each(episodes):
    """Each episode's support rows, class by class, and its query rows."""
    for support, labels, query in zip(episodes.support, episodes.labels, episodes.query, strict=True):
        yield [support[labels == c] for c in range(episodes.ways)], query


def prototype_logits(features, episodes, metric="euclidean"):
    def score(classes, query):
        centres = torch.stack([features[rows].mean(0) for rows in classes])
        if metric == "cosine":
            return F.normalize(features[query]) @ F.normalize(centres).T
        return -(features[query][:, None] - centres).pow(2).sum(-1)

    return torch.stack([score(*episode) for episode in _each(episodes)])


def transduce(branches, hidden, weight, bias, episodes, passes=11):
    def scaled(x, h):
        return F.normalize(x) / F.softplus(h.relu() @ weight + bias)[:, None]

    def score(classes, query):
        def centres(bank):
            sums = torch.stack([bank[rows].sum(0) for rows in classes]) + belief.T @ bank[query]
            return sums / (torch.tensor([len(rows) for rows in classes]) + belief.sum(0))[:, None]

        belief = weight.new_zeros(len(query), len(classes))
        for _ in range(passes):
            pairs = [
                (scaled(x[query], h[query]), scaled(centres(x), centres(h)))
                for x, h in zip(branches, hidden, strict=True)
            ]
            belief = torch.stack([(-(z[:, None] - p).pow(2).sum(-1)).softmax(1) for z, p in pairs]).mean(0)
        return belief

    return torch.stack([score(*episode) for episode in _each(episodes)])


def dn4_logits(descriptors, episodes, k=3):
    unit = F.normalize(descriptors, dim=-1)

    def score(classes, query):
        return torch.stack(
            [(unit[query] @ unit[rows].flatten(0, 1).T).topk(k).values.sum((1, 2)) for rows in classes], 1
        )

    return torch.stack([score(*episode) for episode in _each(episodes)])


def linear_bn(x, weight, bias, gamma, beta, mean, var, training, momentum=0.1, eps=1e-5):
    return F.batch_norm(F.linear(x, weight, bias), mean, var, gamma, beta, training, momentum, eps)


def sgd_head(support, labels, query, start, order, cosine, batch=4, **settings):
    """One episode's logits after torch.optim.SGD has run from `start [ways,D+1]` in `order [epochs,S]`."""
    settings = {"lr": 0.01, "momentum": 0.9, "dampening": 0.9, "weight_decay": 0.001, **settings}
    weight = start[:, :-1].clone().requires_grad_()
    other = (weight.detach().norm(dim=1) if cosine else start[:, -1].clone()).requires_grad_()

    def head(x):
        if not cosine:
            return F.linear(x, weight, other)
        scale = 2 if len(weight) <= 200 else 10
        return scale * F.linear(x / (x.norm(dim=1, keepdim=True) + 1e-5), other[:, None] * F.normalize(weight))

    optimiser = torch.optim.SGD([weight, other], **settings)
    with torch.enable_grad():
        for permutation in order:
            for items in permutation.split(batch):
                optimiser.zero_grad()
                F.cross_entropy(head(support[items]), labels[items]).backward()
                optimiser.step()
    return head(query).detach()


def ending(y, skip, slope, pool):
    """In the published order, with the activation before the pooling."""
    y = F.leaky_relu(y if skip is None else y + skip, slope)
    return y if pool == "none" else F.max_pool2d(y, 2, ceil_mode=pool == "ceil")


def winners(maps, pool):
    """The largest value in each window of the pooling, and how far the next is behind."""
    if pool == "none":
        return maps, torch.full_like(maps, torch.inf)
    if pool == "ceil":
        maps = F.pad(maps, [0, maps.shape[3] % 2, 0, maps.shape[2] % 2], value=-torch.inf)
    first, second = maps.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4).topk(2).values.unbind(4)
    return first, first - second


def resize(image, height, width):
    return torch.tensor(np.asarray(Image.fromarray(image.numpy()).resize((width, height), Image.Resampling.BILINEAR)))
