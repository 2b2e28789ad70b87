"""Random convolutional networks, as descriptions, each held to PyTorch in float64."""

import numpy as np
import torch
import torch.nn.functional as F

from fsl_fast.runtime.convnet import Convnet
from fsl_fast.runtime.layers import UNBOUNDED

CHANNELS = [1, 5, 16, 24, 33, 40, 64, 72, 130]
FUNCTIONS = {
    ("clipped", 0.0, UNBOUNDED): F.relu,
    ("clipped", 0.1, UNBOUNDED): lambda x: F.leaky_relu(x, 0.1),
    ("clipped", 0.0, 1.5): lambda x: x.clamp(0, 1.5),
    ("silu", 0.0, 0.0): F.silu,
    ("gelu", 0.0, 0.0): F.gelu,
    ("sigmoid", 0.0, 0.0): F.sigmoid,
    ("hard_sigmoid", 0.0, 0.0): F.hardsigmoid,
    ("hard_swish", 0.0, 0.0): F.hardswish,
}


class Builder:
    """Each method adds an operation, and gives the number of its value."""

    def __init__(self, draw, images):
        self.draw, self.ops, self.tensors = draw, [], {}
        self.values = [torch.from_numpy(images).permute(0, 3, 1, 2).double()]

    def tensor(self, *shape, scale=1.0, shift=0.0):
        self.tensors[name := str(len(self.tensors))] = self.draw.normal(*shape) * np.float32(scale) + np.float32(shift)
        return name, torch.from_numpy(self.tensors[name]).double()

    def emit(self, op, inputs, value, **fields):
        self.values.append(value)
        self.ops.append({"op": op, "inputs": inputs, "shape": [*value.shape[2:], value.shape[1]], **fields})
        return len(self.ops)

    def convolution(self, x, outputs, size=1, stride=1, groups=1, padding=None):
        value, padding = self.values[x], size // 2 if padding is None else padding
        size = min(size, min(value.shape[2:]) + 2 * padding)
        inputs = value.shape[1] // groups
        name, weight = self.tensor(outputs, inputs, size, size, scale=inputs**-0.5 / size)
        value = F.conv2d(value, weight, None, stride, padding, groups=groups)
        return self.emit("convolution", [x], value, weight=name, window=[size, stride, padding], groups=groups)

    def affine(self, x):
        (factors, a), (bias, b) = (self.tensor(self.width(x), scale=0.3, shift=shift) for shift in (1, 0))
        value = self.values[x] * a[:, None, None] + b[:, None, None]
        return self.emit("affine", [x], value, factors=factors, bias=bias, mean=bias)

    def activation(self, x):
        function = self.draw.choice([*FUNCTIONS])
        return self.emit("activation", [x], FUNCTIONS[function](self.values[x]), function=function)

    def unit(self, x, *arguments, **options):
        return self.activation(self.affine(self.convolution(x, *arguments, **options)))

    def add(self, x, other):
        return self.emit("add", self.draw.sample([x, other], 2), self.values[x] + self.values[other])

    def mean(self, x):
        return self.emit("mean", [x], self.values[x].mean((2, 3), keepdim=True))

    def excited(self, x):
        gate = self.unit(self.unit(self.mean(x), 8), self.width(x))
        return self.emit("gate", [x, gate], self.values[x] * self.values[gate])

    def width(self, x):
        return self.values[x].shape[1]

    def block(self, x, channels=CHANNELS):
        draw, width, wide = self.draw, self.width(x), self.draw.choice(channels)
        stride = draw.choice([1, 1, 2])
        match draw.choice(["residual", "inverted", "normed", "pooled", "grouped", "plain"]):
            case "residual":
                y = self.affine(self.convolution(self.unit(x, wide, 3), width, 3))
                return self.activation(self.add(self.excited(y) if draw.random() < 0.3 else y, x))
            case "inverted":
                y = self.unit(self.unit(x, wide), wide, draw.choice([3, 5, 7, 9]), stride, groups=wide)
                y = self.affine(self.convolution(self.excited(y) if draw.random() < 0.5 else y, width))
                return self.add(y, x) if stride == 1 else y
            case "normed":
                y = self.convolution(x, width, 7, groups=width)
                if width > 8:  # of fewer channels, a norm magnifies any rounding
                    value = F.layer_norm(self.values[y].movedim(1, 3), [width], eps=0.1).movedim(3, 1)
                    y = self.affine(self.emit("norm", [y], value, eps=0.1))
                return self.add(self.convolution(self.unit(y, wide), width), x)
            case "pooled":
                y = self.unit(x, wide, 3)
                value = F.max_pool2d(self.values[y], 3, stride, 1, ceil_mode=draw.random() < 0.5)
                return self.emit("max_pool", [y], value, window=[3, stride, 1])
            case "grouped":
                groups, each = draw.choice([2, 3, 8]), draw.choice([4, 12, 40])
                return self.unit(self.unit(x, groups * each), groups * each, 3, stride, groups=groups)
        return self.unit(self.activation(self.affine(x)), wide, draw.randint(1, 4), draw.randint(1, 3), padding=0)


def _network(draw, count, sides, channels):
    images = draw.normal(count, *sides, 3)
    builder = Builder(draw, images)
    stages = [builder.unit(0, draw.choice(channels), draw.choice([1, 3, 7]), draw.randint(1, 2))]
    for _ in range(draw.randint(1, 2)):
        stages.append(builder.block(stages[-1], channels))
    spec = {"size": 0, "ops": builder.ops, "vector": builder.mean(stages[-1]), "stages": stages[1:]}
    network, wanted = Convnet(spec, builder.tensors.__getitem__, draw.engine), draw.choice([[], [len(stages) - 2], [0]])
    vectors, maps = network.run(images, wanted, draw.engine.threads)
    draw.assert_close(vectors, builder.values[-1].flatten(1).numpy(), 2)
    for place, found in maps.items():
        draw.assert_close(found, builder.values[stages[1 + place]].numpy(), 2)


def small_network(draw):
    _network(draw, draw.choice([1, 2, 4, 7]), draw.choices([1, 2, 5, 9, 14, 23], k=2), CHANNELS)


def network_of_large_maps(draw):
    """Its layers pass their lines on in rings."""
    _network(draw, draw.choice([1, 1, 4]), [draw.randint(90, 130), draw.randint(60, 75)], [16, 24, 33])
