"""Random calls to each of the engine's layers, held to NumPy in float64, and then spoilt."""

import random
from collections import Counter
from unittest import mock

import numpy as np
import torch
from scipy.special import expit, ndtr, softmax
from torch.utils import _pytree as pytree

from fsl_fast.runtime import engine as engine_module
from fsl_fast.runtime.engine import NO_NORM, NO_ROTATION, Engine, Layers, Norm, Rotation, own_threads
from python_tests.ops import fuzzer
from python_tests.runtime.convnet_cases import network_of_large_maps, small_network

ROWS = [1, 1, 2, 5, 8, 9, 17, 33, 75, 150]
WIDTHS = [1, 2, 3, 15, 16, 17, 33, 64, 100, 384, 385, 800]
ACTIVATIONS = {
    "gelu": lambda z: z * ndtr(z),
    "gelu_tanh": lambda z: z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "quick_gelu": lambda z: z * expit(1.702 * z),
    "silu": lambda z: z * expit(z),
}


class Draw(random.Random):
    def __init__(self, seed, engine):
        super().__init__(seed)
        self.numbers, self.engine = np.random.default_rng(seed), engine
        # Of a product, as a share of the product of its factors' norms. Rounding is to a few parts in 100,000.
        self.rounding = 2e-4 if engine.arithmetic == "int16" else 8e-3

    def normal(self, *shape):
        return self.numbers.standard_normal(shape, np.float32)

    def hard(self, rows, width):
        """Among the rows are zeros, outliers, the constants that make the largest sums, and every magnitude."""
        x = self.normal(rows, width)
        for row in x:
            kind = self.choice(["plain", "plain", "zeros", "outlier", "constant", "magnitude"])
            if kind == "outlier":
                row[self.randrange(width)] *= 1e4
            elif kind == "magnitude":
                row *= 10.0 ** self.randint(-17, 17)
            elif kind != "plain":
                row[:] = 0 if kind == "zeros" else self.choice([-1, 1])
        return x

    def strided(self, x):
        return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 3)])[..., :-3] if self.random() < 0.5 else x

    def norm(self, width):
        return Norm(self.normal(width), self.normal(width), 1e-3) if self.random() < 0.5 else NO_NORM

    def layer(self, inputs, outputs, norm=NO_NORM):
        """The engine's, and the same as a function."""
        weight, (bias, factors) = self.normal(outputs, inputs) / np.float32(inputs**0.5), self.normal(2, outputs)
        packed = self.engine.layer(weight, bias, norm, factors)
        return packed, lambda x: factors * (layer_norm(x, norm) @ weight.T.astype(float) + bias)

    def assert_close(self, found, wanted, products=1):
        """Relative to the largest value, or to 1, the size of the inputs."""
        assert found.shape == wanted.shape
        assert np.abs(found - wanted).max() <= 8 * products * self.rounding * max(1, np.abs(wanted).max())


def layer_norm(x, norm):
    x = x.astype(float)
    if norm is NO_NORM:
        return x
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + norm.eps) * norm.gamma + norm.beta


def bare_product(draw):
    rows, (inputs, outputs) = draw.choice(ROWS), draw.choices(WIDTHS, k=2)
    x, weight = draw.hard(rows, inputs), draw.hard(outputs, inputs)
    found = draw.engine.linear(draw.strided(x), draw.engine.layer(weight, np.zeros(outputs, np.float32)))
    x, weight = x.astype(float), weight.astype(float)
    room = draw.rounding * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1)) + 1e-36
    assert (np.abs(found - x @ weight.T) <= 3 * room).all()


def spoilt_rows_stay_apart(draw):
    rows, (inputs, outputs) = draw.choice(ROWS[2:]), draw.choices(WIDTHS[2:], k=2)
    x, row, layer = draw.normal(rows, inputs), draw.randrange(rows), draw.layer(inputs, outputs, draw.norm(inputs))[0]
    clean = draw.engine.linear(x, layer)
    x[row, draw.randrange(inputs)] = draw.choice([np.nan, np.inf, -np.inf])
    found = draw.engine.linear(x, layer)
    assert not np.isfinite(found[row]).any()
    np.testing.assert_array_equal(np.delete(found, row, 0), np.delete(clean, row, 0))


def linear(draw):
    rows, (inputs, outputs) = draw.choice(ROWS), draw.choices(WIDTHS, k=2)
    x, y, norm = draw.normal(rows, inputs) + 1, draw.normal(rows, outputs), draw.norm(inputs)
    layer, plain = draw.layer(inputs, outputs, norm)
    draw.engine.add_linear(draw.strided(x), layer, found := draw.strided(y.copy()))
    draw.assert_close(found, y + plain(x))
    if norm is not NO_NORM:
        np.testing.assert_allclose(draw.engine.layer_norm(x, norm), layer_norm(x, norm), atol=1e-4, rtol=1e-4)


def mlp(draw):
    rows, (width, hidden), name = draw.choice(ROWS), draw.choices(WIDTHS[3:], k=2), draw.choice([*ACTIVATIONS])
    x, norm = draw.normal(rows, width), draw.norm(width)
    (up, plain_up), (down, plain_down) = draw.layer(width, hidden, norm), draw.layer(hidden, width, draw.norm(hidden))
    values, plain_values = draw.layer(width, hidden) if draw.random() < 0.5 else (None, lambda _: 1)
    draw.engine.add_mlp(found := x.copy(), up, values, name, down)
    draw.assert_close(found, x + plain_down(ACTIVATIONS[name](plain_up(x)) * plain_values(layer_norm(x, norm))), 2)


def attention(draw):
    images, heads, width = draw.randint(1, 2), draw.randint(1, 3), draw.choice([2, 6, 16, 34, 64, 72])
    tokens = draw.choice([*ROWS, 400])
    asking, halves = draw.choice([1, tokens]), draw.random() < 0.5
    inner = draw.normal(images, tokens, 3, heads, width)
    queries, keys, values = inner.astype(float).transpose(2, 0, 3, 1, 4)
    rotation = Rotation(draw.normal(tokens, 2, width) / 1.4, halves) if draw.random() < 0.5 else NO_ROTATION
    if rotation is not NO_ROTATION:
        partners = np.roll(np.arange(width), width // 2) if halves else np.arange(width) ^ 1
        own, other = rotation.factors.transpose(1, 0, 2)
        queries, keys = (own * x + other * x[..., partners] for x in (queries, keys))
    wanted = softmax(queries[:, :, :asking] @ keys.swapaxes(2, 3) / width**0.5, -1) @ values
    flat = inner.reshape(images, tokens, 3, -1)
    run = lambda: draw.engine.attention(flat[:, :asking, 0], flat[:, :, 1], flat[:, :, 2], heads, rotation)  # noqa: E731
    draw.assert_close(run(), wanted.swapaxes(1, 2).reshape(images, asking, -1), 2)
    inner[0, draw.randrange(tokens), 1, 0, 0] = np.nan  # in a key, which every query of that head meets
    found = run()
    assert (
        np.isnan(found[0, :, :width]).all() and np.isfinite(found[0, :, width:]).all() and np.isfinite(found[1:]).all()
    )


def embed_patches(draw):
    images, side, (down, along) = draw.randint(1, 3), draw.choice([1, 3, 8, 14]), draw.choices([1, 2, 5], k=2)
    width, spare = draw.choice(WIDTHS[:9]), draw.randrange(side)
    pixels, filters = draw.normal(images, down * side + spare, along * side, 3) + 2, draw.normal(width, side, side, 3)
    filters /= side
    start = draw.normal(images, 1 + down * along, width)
    packed, colours = draw.engine.pack(filters.reshape(width, -1)), filters.sum((1, 2)).T.copy()
    found = draw.engine.run("embed_patches", pixels, side, packed, colours, start.copy()[:, 1:])
    patches = pixels[:, : down * side].reshape(images, down, side, along, side, 3).astype(float)
    draw.assert_close(found, start[:, 1:] + np.einsum("bhywxc,dyxc->bhwd", patches, filters).reshape(images, -1, width))


CASES = [bare_product, spoilt_rows_stay_apart, linear, mlp, attention, embed_patches]
CASES += [small_network, small_network, network_of_large_maps]


def as_tensors(arguments):
    return pytree.tree_map_only(
        np.ndarray, torch.from_numpy, tuple(list(a) if type(a) is Layers else a for a in arguments)
    )


def through(replayed):
    """A stand-in for `engine.call`, from one of python_tests/ops/targets.py."""
    return lambda _build, kernel, _threads, *arguments: replayed(kernel, *as_tensors(arguments))


def fuzz(build, rounds, call=engine_module.call, spoilt_for_each=2):
    """Each case that many times. Returns how many spoilt calls each kernel refused."""
    draw, refused = Draw(0, Engine(build, own_threads(3))), Counter()

    def also_spoilt(build, kernel, threads, *arguments):
        for _ in range(spoilt_for_each):
            leaves, structure = pytree.tree_flatten(as_tensors(arguments))
            leaves = [fuzzer.copied(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
            change = fuzzer.spoil(draw, kernel, leaves)
            try:
                call(build, kernel, threads, *pytree.tree_unflatten([_as_array(leaf) for leaf in leaves], structure))
            except ValueError:
                refused[kernel] += 1
            else:  # another size may be a fair question, but it must then stay within its memory
                assert change.startswith(("size", "layout")) or kernel == "network", (kernel, change)
        call(build, kernel, threads, *arguments)

    with mock.patch.object(engine_module, "call", call):
        assert engine_module._passes_first_use.__wrapped__(build)
    with mock.patch.object(engine_module, "call", also_spoilt):
        for case in CASES * rounds:
            case(draw)
    return refused


def _as_array(leaf):
    return leaf.numpy() if torch.is_tensor(leaf) else leaf
