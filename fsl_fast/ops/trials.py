"""Each op's kernels against its reference in float64, on seeded inputs that have the form of a given call.

`doctor` tries a fixed list of calls, and a GPU tries each class of call when it first meets one. No trial reads the
caller's numbers, so a NaN or an ill-conditioned problem there is never blamed on a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_fast.ops.bn_pool_relu import bn_pool_relu
from fsl_fast.ops.conv3x3 import conv3x3
from fsl_fast.ops.dispatch import backend
from fsl_fast.ops.dn4_logits import dn4_logits
from fsl_fast.ops.episodes import Episodes
from fsl_fast.ops.grouped_conv import grouped_conv
from fsl_fast.ops.linear_bn_relu import linear_bn_relu
from fsl_fast.ops.logistic_logits import logistic_logits
from fsl_fast.ops.prototype_logits import prototype_logits
from fsl_fast.ops.ridge_logits import ridge_logits
from fsl_fast.ops.sgd_logits import sgd_logits
from fsl_fast.ops.transduce import transduce

# Sound kernels are within 2e-5 (mostly 1e-6), 5e-4 and 4e-3. The last two are the rounding of the results themselves.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
# Large tensors repeat this many random numbers. It is a prime, so that no wrong stride finds the right ones again.
PERIOD = 262_139
# No gradient is sent through an output that is this near to a kink, since rounding may put it on either side.
LAYER_MARGIN = 0.1
COSINE_MARGIN = 2e-6


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    wants_gradient: bool = False
    channels_last: bool = False

    def __str__(self) -> str:
        notes = [" channels-last" if self.channels_last else "", " with gradient" if self.wants_gradient else ""]
        return f"{dtype_name(self.dtype)} {list(self.shape)}{''.join(notes)}"


class EpisodeSizes(NamedTuple):
    episodes: int
    items: int
    queries: int
    ways: int


class Call(NamedTuple):
    """The form of a call, without its numbers. `inputs` and `options` are as the op gives them to `use_kernel`."""

    op: str
    inputs: tuple[Input | None, ...]
    sizes: EpisodeSizes | None = None
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def first(self) -> Input:
        assert self.inputs[0] is not None
        return self.inputs[0]

    def __str__(self) -> str:
        sizes = self.sizes._asdict().items() if self.sizes else ()
        settings = [f"{name}={value}" for name, value in (*sizes, *self.options)]
        return f"{self.op}({', '.join([*map(str, self.inputs), *settings])})"


class Comparison(NamedTuple):
    """Of the output, gradient or statistic that is worst beside its tolerance."""

    error: float = 0.0
    tolerance: float = TOLERANCES[torch.float32]
    failure: Exception | None = None  # what a kernel raised

    @property
    def ok(self) -> bool:
        return self.failure is None and self.error <= self.tolerance


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Trial:
    """How an op is tried. `run` and `steady` take the episodes, if the op has any, then its inputs and its options."""

    run: Callable[..., Tensor]
    roles: tuple[str, ...] = ()  # of a layer's inputs, for `_values`
    steady: Callable[..., Tensor] | None = None  # which outputs are clear of every kink


def _transduce(episodes: Episodes, *inputs: Tensor, passes: int) -> Tensor:
    *banks, weight, bias = inputs
    return transduce(banks[: len(banks) // 2], banks[len(banks) // 2 :], weight, bias, episodes, passes)


def _sgd(
    episodes: Episodes, features: Tensor, has_start: bool, has_order: bool, has_momentum: bool, **options: Any
) -> Tensor:
    generator, (count, items) = torch.Generator().manual_seed(0), episodes.support.shape
    if has_start:
        options["start"] = _normal((count, episodes.ways, features.shape[1] + 1), features.device, generator) / 16
    if has_order:
        options["order"] = _normal((count, options["epochs"], items), features.device, generator).argsort()
    # A long step, so that a few epochs carry the head far from its start.
    return sgd_logits(features, episodes, lr=0.1, momentum=0.9 if has_momentum else 0.0, **options)


def _steady_neighbours(episodes: Episodes, descriptors: Tensor, k: int) -> Tensor:
    """Whether each of a query's descriptors has a k-th neighbour that is clearly nearer than the next."""
    units, steady = F.normalize(descriptors, dim=-1), []
    for support, labels, query in zip(episodes.support, episodes.labels, episodes.query, strict=True):
        for label in range(episodes.ways):
            cosines = units[query] @ units[support[labels == label]].flatten(0, 1).T
            nearest = F.pad(cosines, (0, 1), value=-2.0).topk(k + 1).values
            steady.append((nearest[..., -2] - nearest[..., -1]).amin(1) > COSINE_MARGIN)
    return torch.stack(steady).unflatten(0, (len(episodes), episodes.ways)).mT


def _steady_rows(x: Tensor, weight: Tensor, *vectors: Any, training: bool) -> Tensor:
    bias, gamma, beta, *running = vectors
    mean, var = (None, None) if training else running
    return F.batch_norm(F.linear(x, weight, bias), mean, var, gamma, beta, training).abs() > LAYER_MARGIN


def _steady_maps(z: Tensor, gamma: Tensor, beta: Tensor, *rest: Any, slope: float, pool: str) -> Tensor:
    y, skip = F.batch_norm(z, None, None, gamma, beta, True), rest[-1]
    y = y if skip is None else y + skip
    if pool == "none":
        return y.abs() > LAYER_MARGIN
    best, places = F.max_pool2d(y, 2, ceil_mode=pool == "ceil", return_indices=True)
    others = y.flatten(2).scatter(2, places.flatten(2), -1e9).reshape(y.shape)
    return (best.abs() > LAYER_MARGIN) & (best - F.max_pool2d(others, 2, ceil_mode=pool == "ceil") > LAYER_MARGIN)


TRIALS = {
    "prototype_logits": Trial(lambda episodes, x, metric: prototype_logits(x, episodes, metric)),
    "transduce": Trial(_transduce),
    "dn4_logits": Trial(lambda episodes, x, k: dn4_logits(x, episodes, k), steady=_steady_neighbours),
    "linear_bn_relu": Trial(
        partial(linear_bn_relu, momentum=1.0),
        ("batch", "weight", "shift", "gain", "shift", "statistic", "statistic"),
        _steady_rows,
    ),
    "conv3x3": Trial(conv3x3, ("batch", "weight", "shift", "batch")),
    "grouped_conv": Trial(grouped_conv, ("batch", "weight")),
    "bn_pool_relu": Trial(
        partial(bn_pool_relu, momentum=1.0),
        ("batch", "gain", "shift", "statistic", "statistic", "batch"),
        _steady_maps,
    ),
    "logistic_logits": Trial(lambda episodes, x: logistic_logits(x, episodes)),
    "ridge_logits": Trial(lambda episodes, x: ridge_logits(x, episodes)),
    "sgd_logits": Trial(_sgd),
}


def roles(call: Call) -> tuple[str, ...]:
    """What each input is to the op. The first axis of a "bank" or a "batch" counts examples."""
    return TRIALS[call.op].roles or tuple("bank" if one and len(one.shape) > 1 else "weight" for one in call.inputs)


@contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """Under hooks of its own, since those of activation checkpointing would count the tensors that a trial saves."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), hooks:
        yield


def compare(call: Call, device: torch.device) -> Comparison:
    """What the kernels raise is part of the answer. What anything else raises is no fault of theirs, and passes on."""
    trial, generator = TRIALS[call.op], torch.Generator().manual_seed(0)
    with _apart_from_the_caller(device):
        episodes, inputs = _make(call, device, generator)
        precise = [None if tensor is None else tensor.double() for tensor in inputs]

        def upstream(output: Tensor) -> Tensor:
            # With a mean, and a part along the output, since the terms that BN's gradient takes away are those two.
            noise = _normal(output.shape, device, generator)
            pull = noise + 0.5 + 0.5 * output / output.square().mean().sqrt().clamp_min(1e-30)
            if trial.steady:
                pull = pull * trial.steady(*episodes, *precise, **dict(call.options))
            pull = pull * min(1, 2**12 * output.shape[1] / output.numel())  # so that its sums fit in float16
            pulls.append(pull.to(call.first.dtype))
            return pulls[0]

        pulls: list[Tensor] = []
        wanted = _results(call, "reference", episodes, precise, upstream)
        torch.zeros(1, device=device).item()  # a GPU reports an error late, and an earlier one is not the kernels'
        try:
            found = _results(call, "native", episodes, inputs, lambda _: pulls[0])
            pairs = zip(found, wanted, strict=True)
            comparisons = [Comparison(_error(a, b), _tolerance(call, a, i > 0)) for i, (a, b) in enumerate(pairs)]
        except Exception as error:  # compilers and drivers fail in many ways
            return Comparison(failure=error)
    return max(comparisons, key=lambda one: math.inf if math.isnan(one.error) else one.error / one.tolerance)


def runner(call: Call, device: torch.device) -> Callable[[str], None]:
    """For timing: a function that makes the call on the back end that it is given, with any gradients."""
    with _apart_from_the_caller(device):
        episodes, inputs = _make(call, device, torch.Generator().manual_seed(0))

    def run(name: str) -> None:
        with _apart_from_the_caller(device):
            _results(call, name, episodes, inputs, lambda output: output)

    return run


def _results(
    call: Call, name: str, episodes: list[Episodes], inputs: list[Any], upstream: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """The output, then the gradients, and then the running statistics."""
    given, leaves, statistics = [], [], []
    for tensor, form, role in zip(inputs, call.inputs, roles(call), strict=True):
        if form and role == "statistic":
            statistics.append(tensor := tensor.clone())
        elif form and form.wants_gradient:
            leaves.append(tensor := tensor.detach().requires_grad_())
        given.append(tensor)
    with backend(name):
        output = TRIALS[call.op].run(*episodes, *given, **dict(call.options))
        gradients = torch.autograd.grad(output, leaves, upstream(output.detach()).to(output.dtype)) if leaves else ()
    return [output.detach(), *gradients, *statistics]


def _error(found: Tensor, wanted: Tensor) -> float:
    """The relative error in the norm or in the largest entry, which shows one wrong number among a million."""
    if found.shape != wanted.shape:
        return math.inf
    difference, largest = (found.double() - wanted).abs(), wanted.abs().max().item()
    if largest < 1e-9:  # it is zero but for rounding, as is the gradient of a bias before BN
        return difference.max().item()
    return torch.maximum(difference.norm() / wanted.norm(), difference.max() / largest).item()


def _tolerance(call: Call, found: Tensor, after_output: bool) -> float:
    if call.sizes:  # scores are float32, whatever the bank is
        return TOLERANCES[found.dtype]
    dtypes = [form.dtype for form in call.inputs if form]
    if call.op == "grouped_conv":
        dtypes += [torch.float16]  # TF32 has as many bits
    weight = call.inputs[1]
    if call.op == "linear_bn_relu" and weight and max(weight.shape) > 64 and after_output and found.ndim == 2:
        dtypes += [torch.float16] if found.is_cuda else []  # torch.mm made it, perhaps in TF32, which has as many bits
    return max(TOLERANCES[dtype] for dtype in dtypes)


def _make(call: Call, device: torch.device, generator: torch.Generator) -> tuple[list[Episodes], list[Any]]:
    """The episodes, in a list that is empty for a layer, and the inputs."""
    inputs: list[Tensor | None] = []
    for form, role in zip(call.inputs, roles(call), strict=True):
        if form is None:
            inputs.append(None)
        else:
            layout = torch.channels_last if form.channels_last else torch.contiguous_format
            inputs.append(_values(role, form.shape, device, generator).to(form.dtype).contiguous(memory_format=layout))
    if call.sizes is None:
        return [], inputs
    (count, items, queries, ways), bank_rows = call.sizes, call.first.shape[0]
    shuffled = torch.randperm(bank_rows, generator=generator, device="cpu")
    rows = shuffled[torch.arange(count * (items + queries), device="cpu").view(count, -1) % bank_rows]
    labels = torch.rand(count, items, generator=generator, device="cpu").argsort() % ways
    seeds = torch.randint(2**62, (count,), generator=generator, device="cpu")
    return [Episodes(rows[:, :items], labels, rows[:, items:], ways, seeds).to(device)], inputs


def _values(role: str, shape: tuple[int, ...], device: torch.device, generator: torch.Generator) -> Tensor:
    noise = _normal(shape, device, generator)
    match role:
        case "bank":
            # Rows of about unit length, half of which lies in a few directions. Were they noise alone, all wide rows
            # would be equally far apart, and all scores alike.
            few = _normal((*shape[:-1], 4), device, generator) @ _normal((4, shape[-1]), device, generator)
            return noise.add_(few, alpha=0.5).add_(0.5).div_(math.sqrt(2 * shape[-1]))
        case "batch":  # each channel has a mean of its own
            return noise.add_(_normal((shape[1], *[1] * len(shape[2:])), device, generator), alpha=0.5)
        case "weight":
            return noise / math.sqrt(max(1, math.prod(shape[1:])) if len(shape) > 1 else 4)
        case "gain":  # of either sign, and never so small that its channel lies within the margin
            return noise.sign() + noise / 4
        case "statistic":
            return noise.abs() + 0.5
    return noise / 2


def _normal(shape: tuple[int, ...], device: torch.device, generator: torch.Generator) -> Tensor:
    """Drawn on the CPU, so that they are the same on every device."""
    count = math.prod(shape)
    drawn = torch.randn(min(count, PERIOD), generator=generator, dtype=torch.float32, device="cpu").to(device)
    return drawn.repeat(-(-count // PERIOD))[:count].view(shape)
