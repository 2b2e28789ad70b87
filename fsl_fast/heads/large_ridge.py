"""mix-ridge on a large support, in float32, at a cost that is linear once the images outnumber the features.

`heads/mix_ridge.py` holds seven kernels of every pair. Here the mix comes from sums over the classes, and one system
is solved: of the images or of the features, whichever are fewer.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.heads.base import Features
from fsl_fast.ops.solving import solved
from fsl_fast.runtime.mix_ridge import standardise

BLOCK = 512  # rows at a time
SAMPLE = 1024  # images, whose pairs show how much a kernel varies


class CentredUnits:
    """The standardised features side by side in `rows [S,D]`, less their mean `origin` under `mass [S]`."""

    def __init__(self, support: Features, mass: Tensor) -> None:
        self.widths = [x.shape[1] for x in support]
        self.rows = mass.new_empty(len(mass), sum(self.widths))
        for part, x in zip(self.parts, support, strict=True):
            for block in _blocks(len(mass)):
                part[block] = standardise(x[block])
        first = self.rows[0].clone()  # measured from any one image, the mean of images that are much alike is exact
        shift = mass @ self.rows.sub_(first)
        self.rows -= shift
        self.origin = first + shift
        self.squares = torch.stack([torch.linalg.vector_norm(part, dim=1).square() for part in self.parts])  # [K,S]

    @property
    def parts(self) -> list[Tensor]:
        return [
            self.rows[:, end - width : end] for width, end in zip(self.widths, accumulate(self.widths), strict=True)
        ]

    def class_squares(self, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        """[K] each: the sum of a kernel over the pairs within a class, and over all pairs, both with the diagonal."""
        sums = self.rows.new_zeros(ways, self.rows.shape[1]).index_add_(0, labels, self.rows).split(self.widths, 1)
        return torch.stack([x.square().sum() for x in sums]), torch.stack([x.sum(0).square().sum() for x in sums])

    def agreement(self, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        """Each kernel's correlation [K] with "the labels are equal", over the pairs; and the number of equal pairs."""
        counts, size = labels.bincount().to(self.rows.dtype), len(labels)
        pairs, alike = size * (size - 1) / 2, (counts * (counts - 1)).sum() / 2
        within, overall = ((total - self.squares.sum(1)) / 2 for total in self.class_squares(labels, ways))
        some = torch.linspace(0, size - 1, min(size, SAMPLE), device=labels.device).long()
        first, second = torch.triu_indices(len(some), len(some), 1, device=labels.device)
        deviations = torch.stack([((x := part[some]) @ x.T)[first, second].std() for part in self.parts])
        lengths = deviations * (alike * (pairs - alike)).sqrt()
        return (within - overall * alike / pairs) / lengths.clamp(min=1e-12), alike

    def scale(self, factors: Tensor) -> Tensor:
        """Multiply each feature by its one of `factors [K]`. Returns those of the columns, [D]."""
        columns = torch.cat([factor.expand(width) for factor, width in zip(factors, self.widths, strict=True)])
        self.rows *= columns
        return columns


class Regression:
    """The `weight [outputs,D]` that minimises |rows weight^T - targets|^2 + penalty |weight|^2."""

    def __init__(self, rows: Tensor, targets: Tensor, penalty: float) -> None:
        # A penalty under the rounding of the products would leave no factor.
        penalty = max(penalty, torch.finfo(rows.dtype).eps * torch.linalg.vector_norm(rows).item() ** 2)
        self.rows, self.penalty, self.by_images = rows, penalty, len(rows) <= rows.shape[1]
        self.factor = _factor(rows if self.by_images else rows.T, penalty)
        self.weight, self.residuals = self._fitted(targets)

    def _fitted(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.by_images:
            dual = self._divided(targets)
            return dual.T @ self.rows, self.penalty * dual
        weight = self._divided(self.rows.T @ targets).T
        return weight, targets - self.rows @ weight.T

    def unexplained(self, some: Tensor) -> Tensor:
        """[n,n]: the identity less the hat matrix, among those rows."""
        if not self.by_images:
            whitened = torch.linalg.solve_triangular(self.factor, self.rows[some].T, upper=False)
            return torch.eye(len(some), dtype=whitened.dtype, device=some.device) - whitened.T @ whitened
        first = int(some.min())  # the inverse's columns are zeros above the diagonal
        units = F.one_hot(some - first, len(self.rows) - first).T.to(self.rows.dtype)
        whitened = torch.linalg.solve_triangular(self.factor[first:, first:], units, upper=False)
        return self.penalty * whitened.T @ whitened

    def left_out(self, labels: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, of a fit without it: its own residual, and the change in the sum of w^2 residual over the rows.

        Rows come multiplied by the root of their weight w = S `mass`, as that residual does. The fit has an intercept,
        and the rest of the row's class of n gains the share a = 1 / (n - 1) in weight. With U the `unexplained` among
        the class and M = I + a (I - U), Sherman and Morrison's formula gives both from M^-1 U and M^-1 residuals.
        A class beyond a block is taken in parts, as M is then near I.
        """
        counts, weights = labels.bincount(), mass * len(mass)
        of_weights = self._fitted((weights.sqrt() * (weights - mass @ weights))[:, None])[1][:, 0]
        residuals, changes = torch.empty_like(self.residuals), torch.empty_like(self.residuals)
        for some in labels.argsort(stable=True).split(_whole_classes(counts.tolist())):
            own, roots = labels[some], mass[some].sqrt()
            alike, shares = (own[:, None] == own).to(mass.dtype), 1 / (counts[own] - 1).clamp(min=1)
            unexplained = (self.unexplained(some) - roots[:, None] * roots) * alike
            identity = torch.eye(len(some), dtype=mass.dtype, device=some.device)
            both = torch.cat([unexplained, self.residuals[some]], 1)
            kept, shifted = solved(identity + shares[:, None] * (identity - unexplained), both).tensor_split(
                [len(some)], 1
            )
            residuals[some] = shifted / kept.diagonal().clamp(min=1e-12)[:, None]
            gains = shares * ((1 + shares) * weights[some] ** 1.5 + of_weights[some])
            changes[some] = (alike * gains) @ shifted - (of_weights[some] + gains @ kept)[:, None] * residuals[some]
        return residuals, changes

    def _divided(self, x: Tensor) -> Tensor:
        halfway = torch.linalg.solve_triangular(self.factor, x, upper=False)
        return torch.linalg.solve_triangular(self.factor.T, halfway, upper=True)


def class_mass(labels: Tensor, ways: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The one-hot `members [S,ways]`, and `mass [S]`, summing to 1, under which each class counts alike."""
    members = F.one_hot(labels, ways).to(torch.promote_types(like.dtype, torch.float32))
    return members, 1 / (ways * members.sum(0)[labels])


def _factor(rows: Tensor, penalty: float) -> Tensor:
    """Cholesky's, of rows rows^T + penalty I. Only one triangle is multiplied, and the factor takes its place."""
    gram = rows.new_zeros(len(rows), len(rows)).T  # by columns, as LAPACK has it
    for block in _blocks(len(rows)):
        gram[block.start :, block] = rows[block.start :] @ rows[block].T
    gram.diagonal().add_(penalty)
    return torch.linalg.cholesky_ex(gram, out=(gram, gram.new_empty((), dtype=torch.int32))).L


def _whole_classes(counts: list[int]) -> list[int]:
    """The sizes of blocks that cut no class, unless it is larger than a block."""
    sizes = [0]
    for part in (min(BLOCK, count - first) for count in counts for first in range(0, count, BLOCK)):
        if sizes[-1] + part > BLOCK:
            sizes.append(0)
        sizes[-1] += part
    return sizes


def _blocks(count: int) -> Iterator[slice]:
    return (slice(first, first + BLOCK) for first in range(0, count, BLOCK))
