"""Attention over the support (Vinyals et al. 2016, "Matching Networks for One Shot Learning")."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fsl_fast.common.arrays import unit
from fsl_fast.common.options import Count
from fsl_fast.heads.base import Features, Fitted, Shapes, VectorHead, wrong_size
from fsl_fast.ops.episodes import membership

SCALE = 100
FLOOR = 1e-6


class Context(nn.Module):
    """The paper's full context embeddings. Cells, since cuDNN's LSTM has no gradient in eval mode, which ATA needs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.onward, self.backward = nn.LSTMCell(width, width), nn.LSTMCell(width, width)
        self.reader = nn.LSTMCell(2 * width, width)

    def of_support(self, support: Tensor) -> Tensor:
        """[E,S,D], plus both directions of an LSTM that reads it in order."""
        return support + _run(self.onward, support) + _run(self.backward, support.flip(1)).flip(1)

    def of_queries(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[E,Q,D], each after as many looks at `keys [E,S,D]` as they have rows."""
        hidden, cell = queries, torch.zeros_like(queries).flatten(0, 1)
        for _ in range(keys.shape[1]):
            read = (hidden @ keys.mT).softmax(-1) @ keys
            output, cell = self.reader(torch.cat([queries, read], 2).flatten(0, 1), (hidden.flatten(0, 1), cell))
            hidden = queries + output.view_as(queries)
        return hidden


def _run(cell: nn.LSTMCell, sequences: Tensor) -> Tensor:
    state, outputs = None, []
    for item in sequences.unbind(1):
        state = cell(item, state)
        outputs.append(state[0])
    return torch.stack(outputs, 1)


class Matching(VectorHead):
    """`width` makes learned context embeddings for vectors of that length; without it they are compared as they are."""

    def __init__(self, *, width: Count | None = None) -> None:
        super().__init__()
        self.width = width
        self.context = Context(width) if width else None

    def check(self, shapes: Shapes, ways: int) -> None:
        if self.width not in (None, shapes[0][0]):
            raise wrong_size(self, f"{self.width} features", shapes[0][0])

    def keys(self, support: Tensor) -> Tensor:
        return self.context.of_support(support) if self.context else support

    def attend(self, keys: Tensor, members: Tensor, queries: Tensor) -> Tensor:
        queries = self.context.of_queries(queries, keys) if self.context else queries
        # No ReLU on the cosines: centred features can make all of a query's negative, which would leave no gradient.
        attention = (SCALE * unit(queries) @ unit(keys).mT).softmax(-1)
        return (attention @ members.mT + FLOOR).log()

    def fit(self, support: Features, labels: Tensor, ways: int, seed: int = 0) -> Fitted:
        return {"keys": self.keys(support[0][None]), "members": membership(labels, ways).to(support[0].dtype)}

    def score(self, fitted: Fitted, queries: Features) -> Tensor:
        return self.attend(fitted["keys"], fitted["members"], queries[0][None])[0]

    def solve(self, support: Tensor, labels: Tensor, ways: int, queries: Tensor) -> Tensor:
        return self.attend(self.keys(support), membership(labels, ways).to(support.dtype), queries)
