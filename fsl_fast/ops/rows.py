"""Products with each episode's rows of a bank. On a CPU the rows are read where they lie, and never gathered."""

from __future__ import annotations

import torch
from torch import Tensor

from fsl_fast.ops import dispatch, native
from fsl_fast.ops.cpu.launching import dense
from fsl_fast.ops.episodes import gather

NORM_FLOOR = 1e-12  # as in `unit`


def reads_in_place(bank: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel without an operator of its own may run: nothing is to be traced, compiled or differentiated."""
    if not dispatch.allows_direct_calls():
        return False
    tensors = [one for one in (bank, *others) if one is not None]
    if torch.is_grad_enabled() and any(one.requires_grad for one in tensors):
        return False
    plain = all(type(one) is Tensor and one.is_cpu and one.dtype == torch.float32 for one in tensors)
    return bool(native.extension) and plain and bank.stride(-1) == 1


def row_products(
    bank: Tensor, rows: Tensor, vectors: Tensor | None = None, origin: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Of x = bank[rows] - origin: its products [E,k,n] with the vectors, and its squared lengths [E,1,n].

    `rows` are [E,n], `vectors` [E,k,D] and `origin` [E,1,D].
    """
    if not reads_in_place(bank, vectors, origin):
        x = _gathered(bank, rows, origin)
        return (x[:, :0] if vectors is None else vectors) @ x.mT, x.square().sum(2)[:, None]
    vectors = bank.new_empty(len(rows), 0, bank.shape[1]) if vectors is None else dense(vectors)
    products, squares = bank.new_empty(*vectors.shape[:2], rows.shape[1]), bank.new_empty(rows.shape)
    native.call("row_products", bank, dense(rows), vectors, _origins(bank, origin), products, squares)
    return products, squares[:, None]


def row_sums(bank: Tensor, rows: Tensor, weights: Tensor, origin: Tensor | None = None) -> Tensor:
    """[E,k,D]: `weights [E,k,n]` times bank[rows] - origin."""
    if not reads_in_place(bank, weights, origin):
        return weights @ _gathered(bank, rows, origin)
    sums = bank.new_empty(*weights.shape[:2], bank.shape[1])
    native.call("row_sums", bank, dense(rows), dense(weights), _origins(bank, origin), sums)
    return sums


def row_gram(bank: Tensor, rows: Tensor) -> Tensor:
    """[E,n,n]: the products of bank[rows] with each other."""
    if not reads_in_place(bank) or len(rows) < native.threads():  # the kernel gives each thread whole episodes
        return (x := gather(bank, rows)) @ x.mT
    native.call("row_gram", bank, dense(rows), gram := bank.new_empty(*rows.shape, rows.shape[1]))
    return gram


def inverse_lengths(squares: Tensor) -> Tensor:
    return squares.clamp(min=NORM_FLOOR**2).rsqrt()


def _gathered(bank: Tensor, rows: Tensor, origin: Tensor | None) -> Tensor:
    return gather(bank, rows) if origin is None else gather(bank, rows) - origin


def _origins(bank: Tensor, origin: Tensor | None) -> Tensor:
    return bank.new_empty(0, 0) if origin is None else dense(origin[:, 0])
