"""Ridge regression on a mix of layers, which the support set chooses. docs/mix-ridge.md has the reasons."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.common.options import Positive
from fsl_fast.common.transfers import to_device
from fsl_fast.heads.base import LARGE_SUPPORT, Features, Fitted, Head, score_inductively
from fsl_fast.heads.large_ridge import CentredUnits, Regression, class_mass
from fsl_fast.ops import Episodes
from fsl_fast.ops.episodes import in_chunks
from fsl_fast.ops.linear_head import in_solver_dtype
from fsl_fast.ops.solving import solved
from fsl_fast.runtime import mix_ridge
from fsl_fast.runtime.mix_ridge import PRIORS, standardise

EVEN_RATIO, GATE_SLOPE, LOWEST_GATE = 0.7, 10.0, -1.5
AGREEMENT_GAIN, HALF_TRUSTED_PAIRS = 9.0, 10
LEAST_SPREAD = 1e-8  # below it, images differ by rounding alone
SCALE = 10.0  # makes the scores usable as logits
SHARED_ROWS = 2048  # the most rows whose cosines are tabled: 235 MB
LAST_STAGE, YARDSTICK = slice(0, 3), 4  # places in PRIORS


class Solution(NamedTuple):
    mix: Tensor  # [E,K], summing to 1
    scales: Tensor  # [E,K], the factor on each feature's cosines
    mass: Tensor  # [E,S], summing to 1, under which each class counts alike
    dual: Tensor  # [E,S,ways]; it and the offset apply to cosines centred on the support
    offset: Tensor  # [E,1,ways]


def points(x: Tensor, origin: Tensor) -> Tensor:
    """Standardised rows, whose products stand for cosines once `centre` has taken them. `origin` is any image's row.

    The cosines of images that are much alike differ beyond float32's last digit. Products measured from `origin` do
    not, and centring takes the shift away again.
    """
    units = standardise(in_solver_dtype(x))
    return units if units.dtype == torch.float64 else units - standardise(in_solver_dtype(origin))


def centre(cosines: Tensor, mass: Tensor) -> Tensor:
    """[...,n,S], whose first S rows are the support's, as if its mean under `mass [...,S]` were the origin."""
    cosines = cosines - cosines @ mass[..., None]
    return cosines - mass[..., None, :] @ cosines[..., : mass.shape[-1], :]


def _agreement(kernels: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Of centred kernels [E,K,S,S] with the labels, [E,K], and the number [E,1] of pairs within a class."""
    diagonals, counts = kernels.diagonal(dim1=2, dim2=3), members.sum(1)
    pairs, trace = kernels.shape[2] * (kernels.shape[2] - 1), diagonals.sum(2)
    mean = (kernels.sum((2, 3)) - trace) / max(1, pairs)
    deviations = kernels - mean[..., None, None]
    deviations.diagonal(dim1=2, dim2=3).zero_()
    within = (deviations.flatten(2) @ (members @ members.mT).flatten(1)[..., None])[..., 0]
    alike = (counts * (counts - 1)).sum(1, keepdim=True)  # in both orders, as `pairs` is
    lengths = (
        torch.linalg.vector_norm(deviations, dim=(2, 3)).clamp(min=1e-12) * (alike * (1 - alike / max(1, pairs))).sqrt()
    )
    return within / lengths.clamp(min=1e-12), alike / 2


def _shares(agreement: Tensor, count: Tensor, spreads: Tensor) -> Tensor:
    """[E,K], from each kernel's agreement with the labels, the `count [E,1]` of pairs in a class, and the spreads."""
    logits = to_device(torch.tensor([*PRIORS.values()], dtype=spreads.dtype), spreads.device).log()
    logits = logits + AGREEMENT_GAIN * agreement * count / (count + HALF_TRUSTED_PAIRS)
    # The last stage pulls apart things that the network knows, and lumps together a domain that it does not.
    # That shows without labels, so it serves at one shot too.
    ratio = spreads[:, :1] / spreads[:, YARDSTICK, None]
    logits[:, LAST_STAGE] += (GATE_SLOPE * (ratio / EVEN_RATIO).log()).clamp(min=LOWEST_GATE)
    return logits.softmax(1)


def solve(cosines: Tensor, labels: Tensor, ways: int, penalty: float) -> Solution:
    """From the cosines [E,K,S,S] between support images."""
    size, members = labels.shape[1], F.one_hot(labels, ways).to(cosines.dtype)
    averages = members / members.sum(1, keepdim=True)
    mass = averages.sum(2) / ways
    kernels = centre(cosines, mass[:, None])
    spreads = (kernels.diagonal(dim1=2, dim2=3) * mass[:, None]).sum(2).clamp(min=LEAST_SPREAD)
    mix = _shares(*_agreement(kernels, members), spreads)
    scales = mix / spreads
    kernel = (scales[..., None, None] * kernels).sum(1)
    ridge = torch.diag_embed(penalty / (mass * size))
    dual = solved(kernel + ridge, SCALE * (members - 1 / ways))
    # A support image matches itself as no query will, and so shifts the origin, the more the smaller its class.
    scatter = kernel.diagonal(dim1=1, dim2=2).sum(1) - (kernel @ averages * members).sum((1, 2))
    offset = scatter[:, None, None] / max(1, size - ways) * (mass[:, None] @ dual)
    return Solution(mix, scales, mass, dual, offset)


class LargeFit:
    """`solve` and `MixRidge.fit` by way of `heads/large_ridge.py`."""

    def __init__(self, support: Features, labels: Tensor, ways: int, penalty: float) -> None:
        size, (members, self.mass) = len(labels), class_mass(labels, ways, support[0])
        units = CentredUnits(support, self.mass)
        spreads = (units.squares @ self.mass).clamp(min=LEAST_SPREAD)
        agreement, count = units.agreement(labels, ways)
        mix = _shares(agreement[None], count.view(1, 1), spreads[None])[0]
        columns, rows = units.scale((mix / spreads).sqrt()), units.rows
        explained = ((members.T @ rows).square().sum(1) / members.sum(0)).sum()
        scatter = (mix / spreads) @ units.squares.sum(1) - explained
        self.targets, self.roots = SCALE * (members - 1 / ways), (self.mass * size).sqrt()[:, None]
        self.regression = Regression(rows.mul_(self.roots), self.targets * self.roots, penalty)
        self.offset_factor = scatter / max(1, size - ways) / (size * self.regression.penalty)
        bias = self.offset_factor * (self.roots**3 * self.regression.residuals).sum(0)
        fitted = {"origin": units.origin, "weight": self.regression.weight * columns, "bias": bias, "mix": mix}
        self.fitted = {name: tensor.float() for name, tensor in fitted.items()}

    def left_out(self, labels: Tensor) -> Tensor:
        """The mix and the spreads stay those of the whole, which one image among so many hardly moves."""
        residuals, changes = self.regression.left_out(labels, self.mass)
        return (self.targets - residuals / self.roots + self.offset_factor * changes).float() + self.fitted["bias"]


def from_cosines(
    score: Callable[[Tensor, Tensor], Tensor], bank: Features, episodes: Episodes, columns: int, copies: int = 1
) -> Tensor:
    """`score(cosines, labels)` for a chunk of episodes at a time, with room for that many `copies` of the cosines.

    They are [E,K,S+Q,columns]: of each feature, between an episode's images and the first `columns` of them.
    """
    rows = torch.cat([episodes.support, episodes.query], 1)
    used, compacted = episodes.compact(bank[0])
    places = torch.cat([compacted.support, compacted.query], 1)

    def cosines_among(some: Tensor, origin: Tensor, count: int) -> Tensor:
        units = (points(x[some], x[origin]) for x in bank)
        return torch.stack([x @ x[..., :count, :].mT for x in units], -3)

    # Where episodes share their images, as leave-one-out's do, one table of cosines is less work.
    shared = len(used) <= SHARED_ROWS and len(used) ** 2 < rows.numel() * columns
    table = cosines_among(used, rows[:1, 0], len(used)) if shared else None

    def score_part(part: slice) -> Tensor:
        if table is None:
            cosines = cosines_among(rows[part], rows[part, :1], columns)
        else:
            cosines = table[:, places[part, :, None], places[part, None, :columns]].transpose(0, 1)
        return score(cosines, episodes.labels[part]).float()

    gathered = 0 if shared else max(x.shape[1] for x in bank)
    return in_chunks(score_part, episodes.support, episodes.query, copies * len(bank) * columns + gathered)


class MixRidge(Head):
    needs = tuple(PRIORS)

    def __init__(self, *, penalty: Positive = 0.1) -> None:
        super().__init__()
        self.penalty = penalty

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        if len(labels) > LARGE_SUPPORT:
            return LargeFit(support, labels, ways, self.penalty).fitted
        units = [standardise(in_solver_dtype(x)) for x in support]
        shifted = (points(x, x[:1]) for x in support)
        cosines = torch.stack([x @ x.T for x in shifted])
        solution = solve(cosines[None], labels[None], ways, self.penalty)
        mix, scales, mass, dual, offset = (tensor[0] for tensor in solution)
        weight = torch.cat([scale * dual.T @ (x - mass @ x) for scale, x in zip(scales, units, strict=True)], 1)
        # The origin stays out of the bias, where it would cancel in float32 if the images were much alike.
        fitted = {"origin": mass @ torch.cat(units, 1), "weight": weight, "bias": offset[0], "mix": mix}
        return {name: tensor.float() for name, tensor in fitted.items()}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return mix_ridge.score(fitted, queries)

    def leave_one_out(self, support: Features, labels: Tensor, ways: int) -> tuple[Fitted, Tensor]:
        whole = LargeFit(support, labels, ways, self.penalty)
        return whole.fitted, whole.left_out(labels)

    def forward(self, bank: Features, episodes: Episodes) -> Tensor:
        size = episodes.support.shape[1]
        if size > LARGE_SUPPORT or (episodes.query.shape[1] > LARGE_SUPPORT and bank[0].is_cpu):
            return score_inductively(self, bank, episodes.over(bank[0]))

        def score(cosines: Tensor, labels: Tensor) -> Tensor:
            solution = solve(cosines[:, :, :size], labels, episodes.ways, self.penalty)
            kernel = centre((solution.scales[..., None, None] * cosines).sum(1), solution.mass)
            return kernel[:, size:] @ solution.dual + solution.offset

        return from_cosines(score, bank, episodes.over(bank[0]), columns=size)
