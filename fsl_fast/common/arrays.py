"""The few operations that NumPy and torch spell differently, for code that serves both. Imports no torch."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

Array = Any  # an ndarray or a Tensor. torch takes NumPy's `axis` and `keepdims`.


def is_tensor(x: Array) -> bool:
    return hasattr(x, "detach")


def library(x: Array) -> Any:
    return sys.modules["torch"] if is_tensor(x) else np


def constant(values: np.ndarray, like: Array) -> Array:
    """`values` in the library and on the device of `like`; floats take its dtype too."""
    is_float = values.dtype.kind == "f"
    if not is_tensor(like):
        return values.astype(like.dtype) if is_float else values
    from fsl_fast.common.transfers import to_device

    return to_device(library(like).tensor(values.tolist(), dtype=like.dtype if is_float else None), like.device)


def row_products(x: Array, y: Array) -> Array:
    """[...,m,D] and [...,n,D] -> [...,m,n]. Not by NumPy's BLAS, whose threads then spin on the network's cores."""
    return x @ y.mT if is_tensor(x) else np.einsum("...ik,...jk->...ij", x, y)


def take(x: Array, places: np.ndarray, axis: int) -> Array:
    return x.index_select(axis, constant(places, x)) if is_tensor(x) else x.take(places, axis)


def padded(x: Array, count: int) -> Array:
    """With that many zeros at the end of the last axis."""
    if not is_tensor(x):
        return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count)])
    return library(x).nn.functional.pad(x, (0, count))


def softmax(x: Array) -> Array:
    if is_tensor(x):
        return x.softmax(-1)
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def unit(x: Array) -> Array:
    """Each row over its length. Zeros stay zeros."""
    if not is_tensor(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(min=1e-12)
    return library(x).nn.functional.normalize(x, dim=-1)


def squared_distances(x: Array, y: Array) -> Array:
    """[...,m,D] and [...,n,D] -> [...,m,n], by one product, which cancels far from the origin."""
    return ((x**2).sum(-1)[..., None] - row_products(2 * x, y) + (y**2).sum(-1)[..., None, :]).clip(min=0)
