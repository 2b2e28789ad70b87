"""A convolutional network, described for the engine by the torch functions that one pass of it calls.

So no architecture is known by name, and Python's own branches and loops need no care. A tensor that does not come from
the images is a constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fsl_fast.backbones.description import Description, Tensors, Unrecognised, require
from fsl_fast.ops import dispatch
from fsl_fast.runtime.convnet import ConvnetSpec, OpSpec
from fsl_fast.runtime.features import EVERY_STAGE
from fsl_fast.runtime.layers import UNBOUNDED, Function

if TYPE_CHECKING:
    from fsl_fast.backbones.base import Backbone

LARGEST_WINDOW = 64  # as in csrc/engine/maps.h
SHAPE_QUESTIONS = {"size", "dim", "shape", "ndim", "dtype", "device", "numel", "len", "is_contiguous", "is_cuda"}
SHAPE_QUESTIONS |= {"is_cpu", "requires_grad", "is_floating_point"}
UNCHANGING = {"contiguous", "clone", "to", "float", "detach"}
RESHAPING = {"flatten", "view", "reshape", "squeeze", "unsqueeze"}
FUNCTIONS: dict[str, Function] = {
    "relu": ("clipped", 0.0, UNBOUNDED),
    "relu6": ("clipped", 0.0, 6.0),
    "silu": ("silu", 0.0, 0.0),
    "sigmoid": ("sigmoid", 0.0, 0.0),
    "hardsigmoid": ("hard_sigmoid", 0.0, 0.0),
    "hardswish": ("hard_swish", 0.0, 0.0),
}


def describe_convnet(backbone: Backbone, size: int) -> Description | None:
    """None if its pass, on images of that size, does anything that the engine cannot."""
    images = torch.zeros(1, 3, size, size, device=backbone.device).contiguous(memory_format=torch.channels_last)
    tracer = _Tracer(Tensors(backbone), images)
    try:
        with torch.no_grad(), dispatch.backend("reference"), tracer:
            vectors, stages = backbone.run(images, EVERY_STAGE)
        vector, maps = tracer.value(vectors), [tracer.value(stage) for stage in stages]
        require(vectors.ndim == 2 and maps and all(one.number and one.axes == "bchw" for one in maps))
    except Exception:  # a network may have no stages, or fail in any way, and then says so when it runs
        return None
    spec = ConvnetSpec(size=size, ops=tracer.ops, vector=vector.number, stages=[one.number for one in maps])
    return Description(spec, tracer.tensors.kept)


class Value(NamedTuple):
    number: int
    shape: tuple[int, int, int]  # height, width, channels
    axes: str  # what each of its tensor's axes is, as in "bchw"
    padding: int | None = None  # of zeros above and to the left, which a convolution is yet to take as its own


def _square(pair: Any) -> int:
    values = {pair} if isinstance(pair, int) else set(pair)
    require(len(values) == 1)
    return values.pop()


class _Tracer(TorchFunctionMode):
    """A method `on_NAME` takes the result of a torch function and its arguments, and gives the result's `Value`."""

    def __init__(self, tensors: Tensors, images: Tensor) -> None:
        super().__init__()
        self.tensors, self.ops = tensors, list[OpSpec]()
        # By id. Holding the tensor keeps that from being used again.
        self.values = {id(images): (images, Value(0, (images.shape[2], images.shape[3], 3), "bchw"))}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        # An attribute is read through its descriptor, and an operator or an in-place form differs by underscores.
        name = (cast(Any, func).__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name in SHAPE_QUESTIONS or not any(map(self.is_traced, pytree.tree_leaves((args, kwargs)))):
            return result
        require(isinstance(result, Tensor) and result.dtype == torch.float32 and result.shape[:1] == (1,))
        try:
            if name in FUNCTIONS:
                value = self.activation(args[0], FUNCTIONS[name])
            elif name in UNCHANGING or name in RESHAPING:
                value = self.reshaped(result, args[0])
            else:
                value = getattr(self, f"on_{name}")(result, *args, **kwargs)
        except (AttributeError, TypeError, IndexError) as error:  # another function, or another form of one
            raise Unrecognised from error
        self.values[id(result)] = result, value
        return result

    def is_traced(self, x: object) -> bool:
        return id(x) in self.values

    def value(self, x: object, axes: str | None = None, padded: bool = False) -> Value:
        require(self.is_traced(x))
        value = self.values[id(x)][1]
        require(axes in (None, value.axes) and (padded or value.padding is None))
        return value

    def constant(self, x: Any) -> str:
        require(isinstance(x, Tensor) and not self.is_traced(x))
        return self.tensors.keep(x)

    def emit(self, op: Any, *inputs: Value, shape: tuple[int, int, int] | None = None, **fields: Any) -> Value:
        shape = shape or inputs[0].shape
        self.ops.append(cast(OpSpec, {"op": op, "inputs": [one.number for one in inputs], "shape": shape, **fields}))
        return Value(len(self.ops), shape, inputs[0].axes)

    def activation(self, x: Tensor, function: Function) -> Value:
        return self.emit("activation", self.value(x), function=function)

    def affine(self, x: Value, factors: Any, bias: Any, **fields: Any) -> Value:
        """Either may be None, a number, or a tensor with one for each channel."""
        if factors is None and bias is None and not fields:
            return x
        found: dict[str, Any] = {}
        for name, given in ("factors", 1 if factors is None else factors), ("bias", 0 if bias is None else bias):
            require(not self.is_traced(given))
            if not (isinstance(given, Tensor) and given.shape == x.shape[2:] and given.dtype == torch.float32):
                given = torch.as_tensor(given, dtype=torch.float32).flatten().expand(x.shape[2]).contiguous()
            found[name] = self.constant(given)
        return self.emit("affine", x, **found, **fields)

    def along_channels(self, x: Value, constant: Any) -> Any:
        """The constant, which must broadcast to the same at every pixel."""
        sizes = constant.shape if isinstance(constant, Tensor) else ()
        require(len(sizes) <= len(x.axes))
        require(all(size == 1 or axis == "c" for size, axis in zip(sizes[::-1], x.axes[::-1], strict=False)))
        return constant

    def reshaped(self, result: Tensor, x: Tensor) -> Value:
        value = self.value(x)
        if result.shape == x.shape:
            return value
        require(value.shape[:2] == (1, 1) and result.ndim <= 4 and result.shape[1] == value.shape[2])
        return value._replace(axes="bchw"[: result.ndim])

    def windowed(self, op: str, result: Tensor, x: Value, window: Sequence[Any], **fields: Any) -> Value:
        size, stride, padding = map(_square, window)
        padding += x.padding or 0
        require(padding < size <= LARGEST_WINDOW and stride <= (2 if op == "max_pool" else LARGEST_WINDOW))
        shape = result.shape[2], result.shape[3], result.shape[1]
        require(
            all((shape[axis] - 1) * stride < x.shape[axis] + padding for axis in (0, 1))
        )  # no window is all padding
        return self.emit(op, x, shape=shape, window=(size, stride, padding), **fields)

    def on_conv2d(
        self,
        result: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Value:
        require(_square(dilation) == 1)
        if isinstance(padding, str):
            padding = (weight.shape[2] - 1) // 2 if padding == "same" else 0
        source, window = self.value(x, "bchw", padded=True), (weight.shape[2:], stride, padding)
        made = self.windowed("convolution", result, source, window, groups=groups, weight=self.constant(weight))
        return self.affine(made, None, bias)

    def on_linear(self, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value:
        source = self.value(x)
        require(source.axes[-1] == "c" and weight.ndim == 2)
        shape = *source.shape[:2], len(weight)
        made = self.emit("convolution", source, shape=shape, window=(1, 1, 0), groups=1, weight=self.constant(weight))
        return self.affine(made, None, bias)

    def on_pad(self, result: Tensor, x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
        """As the ports of TensorFlow's networks pad, with more below and to the right."""
        require(mode == "constant" and not value and len(pad) == 4 and pad[0] == pad[2] and min(pad) >= 0)
        return self.value(x, "bchw")._replace(padding=pad[0])

    def on_batch_norm(
        self,
        result: Tensor,
        x: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Value:
        source = self.value(x)
        require(not training and source.axes[1] == "c")
        factors = (1 if weight is None else weight) / (running_var + eps).sqrt()
        mean = torch.zeros_like(factors) if bias is None else bias
        return self.affine(source, factors, mean - factors * running_mean, mean=self.constant(mean))

    def on_layer_norm(
        self,
        result: Tensor,
        x: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Value:
        source = self.value(x)
        require(source.axes[-1] == "c" and len(normalized_shape) == 1)
        return self.affine(self.emit("norm", source, eps=eps), weight, bias)

    def on_max_pool2d(
        self,
        result: Tensor,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        **_rounding: Any,
    ) -> Value:
        require(_square(dilation) == 1)
        return self.windowed("max_pool", result, self.value(x, "bchw"), (kernel_size, stride or kernel_size, padding))

    def on_avg_pool2d(
        self,
        result: Tensor,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        """A depthwise convolution, as long as every window is divided by its whole size."""
        source, window = self.value(x, "bchw"), (kernel_size, stride or kernel_size, padding)
        (size, step, margin), channels = map(_square, window), x.shape[1]
        require(divisor_override is None and (count_include_pad or not margin))
        require(all((result.shape[axis] - 1) * step + size <= x.shape[axis] + 2 * margin for axis in (2, 3)))
        weight = self.constant(x.new_full((channels, 1, size, size), 1 / size**2))
        return self.windowed("convolution", result, source, window, groups=channels, weight=weight)

    def on_adaptive_avg_pool2d(self, result: Tensor, x: Tensor, output_size: Any) -> Value:
        require(result.shape[2:] == (1, 1))
        return self.on_mean(result, x, (2, 3), keepdim=True)

    def on_mean(self, result: Tensor, x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Value:
        source = self.value(x)
        require(sorted(source.axes[axis] for axis in dim) == ["h", "w"])
        return self.emit("mean", source, shape=(1, 1, source.shape[2]))._replace(axes=source.axes if keepdim else "bc")

    def on_permute(self, result: Tensor, x: Tensor, *dims: Any) -> Value:
        source = self.value(x)
        return source._replace(axes="".join(source.axes[axis] for axis in (dims if len(dims) > 1 else dims[0])))

    def on_dropout(
        self, result: Tensor, x: Tensor, p: float = 0.5, training: bool = True, inplace: Any = None
    ) -> Value:
        require(not training or p == 0)
        return self.value(x)

    on_dropout2d = on_dropout

    def on_add(self, result: Tensor, x: Any, other: Any) -> Value:
        x, other = (x, other) if self.is_traced(x) else (other, x)
        source = self.value(x)
        if not self.is_traced(other):
            return self.affine(source, None, self.along_channels(source, other))
        require(self.value(other, source.axes).shape == source.shape)
        return self.emit("add", source, self.value(other))

    def on_mul(self, result: Tensor, x: Any, other: Any) -> Value:
        x, other = (x, other) if self.is_traced(x) else (other, x)
        source = self.value(x)
        if not self.is_traced(other):
            return self.affine(source, self.along_channels(source, other), None)
        gate, source = sorted([self.value(other, source.axes), source], key=lambda one: math.prod(one.shape))
        require(gate.shape == (1, 1, source.shape[2]))
        return self.emit("gate", source, gate)

    on_iadd = on_radd = on_add
    on_imul = on_rmul = on_mul

    def on_leaky_relu(self, result: Tensor, x: Tensor, negative_slope: float = 0.01, inplace: Any = None) -> Value:
        require(0 <= negative_slope <= 1)
        return self.activation(x, ("clipped", negative_slope, UNBOUNDED))

    def on_hardtanh(self, result: Tensor, x: Tensor, min_val: float, max_val: float, inplace: Any = None) -> Value:
        require(min_val == 0 and max_val < math.inf)
        return self.activation(x, ("clipped", 0.0, max_val))

    def on_gelu(self, result: Tensor, x: Tensor, approximate: str = "none") -> Value:
        return self.activation(x, ("gelu_tanh" if approximate == "tanh" else "gelu", 0.0, 0.0))
