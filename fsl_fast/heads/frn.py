"""FRN (Wertheimer et al. 2021, "Few-Shot Classification with Feature Map Reconstruction Networks")."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.backbones import MAP
from fsl_fast.common.arrays import unit
from fsl_fast.common.options import Positive
from fsl_fast.heads.base import CACHE_MARGIN, Features, Fitted, Head
from fsl_fast.ops import Episodes
from fsl_fast.ops.episodes import gather, in_chunks, membership
from fsl_fast.ops.linear_head import in_solver_dtype
from fsl_fast.ops.rows import inverse_lengths
from fsl_fast.ops.solving import inverted, solved


class FRN(Head):
    """Less the mean squared error when ridge regression rebuilds a query's descriptors from a class's.

    Descriptors have unit length, so that one `penalty`, in units of descriptors per channel, suits every backbone.
    """

    needs = (MAP,)

    def __init__(self, *, penalty: Positive = 1.0) -> None:
        super().__init__()
        self.penalty = penalty

    def basis(self, descriptors: Tensor) -> Tensor:
        """B [...,min(n,C),C] such that the error of q is |q|^2 - |Bq|^2, which spares the reconstruction itself.

        Along an axis of the descriptors with variance v, ridge regression leaves the share ridge / (v + ridge) of q.
        So the square of B is v (v + 2 ridge) / (v + ridge)^2 there.
        """
        count, channels = descriptors.shape[-2:]
        rows, ridge = descriptors.double(), self.penalty * count / channels
        if count > channels:
            rows = torch.linalg.qr(rows, mode="r").R
        shift = ridge * torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
        gram = rows @ rows.mT + shift
        mixture = solved(gram, torch.linalg.cholesky_ex(gram + shift).L)
        return mixture.mT.to(descriptors.dtype) @ (rows.to(descriptors.dtype) if count > channels else descriptors)

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        descriptors = unit(support[0])
        return {f"class{label}": self.basis(descriptors[labels == label].flatten(0, 2)) for label in range(ways)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        descriptors = unit(queries[0].flatten(1, 2))
        rebuilt = [(descriptors @ fitted[f"class{label}"].T).square().sum(2) for label in range(len(fitted))]
        return (torch.stack(rebuilt, 2) - descriptors.square().sum(2, keepdim=True)).mean(1)

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        maps, ways = bank[0], episodes.ways
        if not maps.is_cpu:  # there a few large systems take less time than many small ones
            return self.by_inverses(maps, episodes)
        episodes = episodes.over(maps, "maps", "M,H,W,C")
        if episodes.fewest_shots * ways != episodes.support.shape[1]:
            return super().forward(bank, episodes)
        positions, channels = maps.shape[1] * maps.shape[2], maps.shape[3]
        by_class = episodes.support.gather(1, episodes.labels.argsort(dim=1, stable=True))

        def score(part: slice) -> Tensor:
            known, unknown = unit(gather(maps, by_class[part])), gather(maps, episodes.query[part]).flatten(1, 3)
            bases = self.basis(known.view(len(known), ways, episodes.fewest_shots * positions, channels))
            products = (unknown @ bases.flatten(1, 2).mT).unflatten(2, bases.shape[1:3])
            rebuilt, squares = (torch.linalg.vector_norm(x, dim=3).square() for x in (products, unknown[:, :, None]))
            errors = (rebuilt - squares) * inverse_lengths(squares).square()
            return errors.unflatten(1, (episodes.query.shape[1], positions)).mean(2)

        return in_chunks(score, episodes.support, episodes.query, CACHE_MARGIN * positions * channels)

    def by_inverses(self, maps: Tensor, episodes: Episodes) -> Tensor:
        """Of q, ridge regression on a class's descriptors S leaves (S^T S / ridge + I)^-1 q."""
        episodes = episodes.over(maps, "maps", "M,H,W,C")
        descriptors, ways = maps.flatten(1, 2), episodes.ways
        positions, channels = descriptors.shape[1:]

        def score(part: slice) -> Tensor:
            known, unknown = (unit(gather(descriptors, rows[part])) for rows in (episodes.support, episodes.query))
            known, errors = in_solver_dtype(known), []
            identity = torch.eye(channels, dtype=known.dtype, device=known.device)
            for members in membership(episodes.labels[part], ways).to(known.dtype).unbind(1):
                ridge = self.penalty * positions / channels * members.sum(1, keepdim=True)
                scatter = (known * (members / ridge)[..., None, None]).flatten(1, 2).mT @ known.flatten(1, 2)
                left = inverted(scatter + identity).to(unknown.dtype)
                errors.append((unknown.flatten(1, 2) @ left).square().view_as(unknown).sum(3).mean(2))
            return -torch.stack(errors, 2)

        images = episodes.support.shape[1] + episodes.query.shape[1]
        return in_chunks(score, episodes.support, episodes.query, positions * channels + channels**2 // images)
