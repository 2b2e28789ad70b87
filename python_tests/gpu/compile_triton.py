"""Calls the launch code on CPU tensors, and compiles each Triton kernel in place of running it.

    python -m python_tests.gpu.compile_triton CAPABILITY CASE...

prints a line of JSON for each kernel. Triton specialises on the arguments, as it would before a launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fsl_fast.ops import gpu


def indices(episodes, items, queries):
    return [torch.zeros(episodes, count, dtype=torch.int64) for count in (items, items, queries)]


def transduce(rows, width, dtype=torch.float32):
    from fsl_fast.kernels.transduce import add_residual_gram

    outputs = torch.empty(2, rows), torch.empty(2, rows, rows, dtype=torch.float64)
    add_residual_gram(torch.empty(rows, width, dtype=dtype), indices(2, rows, 1)[0], *outputs)


def dn4_logits(positions, channels, k=3, dtype=torch.float32, gradient=False, rows=100, sizes=(2, 25, 75), ways=5):
    bank, (support, labels, query) = torch.zeros(rows, positions, channels, dtype=dtype), indices(*sizes)
    logits, neighbours = gpu.dn4_logits.dn4_logits(bank, support, labels, query, ways, k, gradient)
    if gradient:
        gpu.dn4_logits.dn4_logits_backward(logits, bank, support, query, neighbours)


def linear_bn_relu(rows, inputs, outputs, dtype=torch.float32, training=True, wanted=(True, True)):
    vector = torch.ones(outputs)
    leaves = torch.zeros(rows, inputs, dtype=dtype), torch.zeros(outputs, inputs, dtype=dtype), vector, vector, vector
    y, *kept, _ = gpu.linear_bn_relu.linear_bn_relu(*leaves, *[None if training else vector] * 2, 1e-5)
    gpu.linear_bn_relu.linear_bn_relu_backward(y, *leaves, *kept, training, 1e-5, *wanted)


def bn_pool_relu(shape, pool, skip, dtype=torch.float32):
    z, vector = torch.zeros(shape, dtype=dtype), torch.ones(shape[1])
    inputs = z, vector, vector, z if skip else None, 0.1, pool, 1e-5
    y, mean, var = gpu.bn_pool_relu.bn_pool_relu(*inputs)
    gpu.bn_pool_relu.bn_pool_relu_backward(y, *inputs, mean, var)


def grouped_conv(side, inputs, outputs, dtype=torch.float32, size=3):
    x, weight = torch.zeros(1, 2 * inputs, side, side, dtype=dtype), torch.zeros(2 * outputs, inputs, size, size)
    y = gpu.grouped_conv.grouped_conv(x, weight, 2)
    gpu.grouped_conv.grouped_conv_backward(y, x, weight, 2, inputs > 3, True)


HALVES = torch.float16, torch.bfloat16
CASES = {
    "usual": [
        partial(transduce, 100, 18432),
        partial(dn4_logits, 441, 64, gradient=True),
        partial(linear_bn_relu, 4096, 64, 64),
        partial(bn_pool_relu, (8, 64, 21, 21), "floor", True),
        partial(grouped_conv, 21, 128, 128),
    ],
    "wide": [
        partial(transduce, 325, 30976),
        partial(transduce, 20, 640),
        partial(dn4_logits, 25, 640),
        partial(linear_bn_relu, 128, 640, 640),
    ],
    "stacks": [
        partial(grouped_conv, *shape, dtype)
        for shape in [(84, 3, 64), (42, 64, 160), (11, 256, 512)]
        for dtype in (torch.float32, torch.bfloat16)
    ],
    "inference": [
        partial(dn4_logits, 441, 64),
        partial(linear_bn_relu, 4096, 64, 64, training=False, wanted=(True, False)),
    ],
    "half": [
        case
        for dtype in HALVES
        for case in (
            partial(transduce, 100, 18432, dtype),
            partial(dn4_logits, 441, 64, dtype=dtype, gradient=True),
            partial(linear_bn_relu, 4096, 64, 64, dtype),
            partial(linear_bn_relu, 128, 640, 640, dtype),
            partial(bn_pool_relu, (8, 64, 21, 21), "floor", True, dtype),
            partial(bn_pool_relu, (2, 160, 5, 5), "none", False, dtype),
        )
    ],
    "odd": [
        partial(transduce, 45, 1101),
        partial(transduce, 101, 1101),
        partial(transduce, 201, 77),
        partial(dn4_logits, 9, 37, gradient=True),
        partial(dn4_logits, 9, 130, k=9, gradient=True),
        partial(dn4_logits, 49, 20, k=40),
        partial(linear_bn_relu, 101, 37, 21, wanted=(False, True)),
        partial(linear_bn_relu, 101, 63, 63),
        partial(linear_bn_relu, 101, 130, 129),
        partial(bn_pool_relu, (3, 19, 7, 9), "ceil", True),
    ],
    # Triton makes a constant of any argument that equals 1, which the interpreter does not.
    "ones": [
        partial(transduce, 2, 1),
        partial(dn4_logits, 1, 1, k=1, gradient=True, rows=1, sizes=(1, 1, 1), ways=1),
        partial(linear_bn_relu, 1, 1, 1, training=False),
        partial(linear_bn_relu, 2, 1, 1),
        partial(bn_pool_relu, (2, 1, 1, 1), "ceil", True),
        partial(grouped_conv, 1, 1, 1, size=1),
    ],
}


def measure(kernel):
    """A Triton kernel has a stack only for the registers that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"kernel": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "spilled": stack}


def main(capability, *cases):
    target, run = GPUTarget("cuda", int(capability), 32), JITFunction.run
    driver = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        print(json.dumps({**measure(kernel), "case": f"{case.args} {case.keywords}"}), flush=True)

    JITFunction.run = compile_only
    for name in cases:
        for case in CASES[name]:
            case()


if __name__ == "__main__":
    main(*sys.argv[1:])
