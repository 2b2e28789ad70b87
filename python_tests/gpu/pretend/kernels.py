"""What runs in place of a CUDA kernel, where the CPU has none, or one that behaves differently."""

import torch
from torch.utils._pytree import tree_map_only

from fsl_fast.ops.grouped_conv import reference as grouped_conv
from python_tests.gpu.pretend import generators

aten = torch.ops.aten


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = keep * cell + admit * candidate
    return emit * cell.tanh(), cell, torch.cat([admit, keep, candidate, emit], 1)


def lstm_cell_backward(grad_hidden, grad_cell, old_cell, cell, gates, has_bias):
    admit, keep, candidate, emit = gates.chunk(4, 1)
    grad_hidden, squashed = torch.zeros_like(cell) if grad_hidden is None else grad_hidden, cell.tanh()
    grad_cell = grad_hidden * emit * (1 - squashed**2) + (0 if grad_cell is None else grad_cell)
    by_gate = (
        grad_cell * candidate * admit * (1 - admit),
        grad_cell * old_cell * keep * (1 - keep),
        grad_cell * admit * (1 - candidate**2),
        grad_hidden * squashed * emit * (1 - emit),
    )
    grad_gates = torch.cat(by_gate, 1)
    return grad_gates, grad_cell * keep, grad_gates.sum(0)


def dropout(x, rate, train):
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate, generator=generators.default)
    return x * kept / (1 - rate), kept


def with_float32_sums(op):
    """As on tensor cores. It is also far faster than most CPUs' half precision."""

    def run(*args, **kwargs):
        dtypes = {argument.dtype for argument in args if isinstance(argument, torch.Tensor)}
        if len(dtypes) > 1 or not dtypes <= {torch.bfloat16, torch.float16}:
            return op(*args, **kwargs)
        result = op(*[x.float() if isinstance(x, torch.Tensor) else x for x in args], **kwargs)
        return tree_map_only(torch.Tensor, lambda x: x.to(*dtypes), result)

    return run


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """torch would ask the driver which fused kernel suits."""
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def grouped_conv_backward(grad, x, weight, groups, *wanted):
    geometry = [1, 1], [weight.shape[2] // 2] * 2, [1, 1], False, [0, 0], groups
    dx, dweight, _ = aten.convolution_backward(grad, x, weight.to(x.dtype), None, *geometry, [True, True, False])
    return dx, dweight.to(weight.dtype)


PRODUCTS = aten.convolution, aten.convolution_backward, aten.mm, aten.bmm, aten.addmm, aten.baddbmm
# Any other op, ours included, runs its CPU kernel. A test may plant a faulty one here.
KERNELS = {
    aten._thnn_fused_lstm_cell.default: lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: lstm_cell_backward,
    torch.ops.fsl_fast.grouped_conv.default: grouped_conv,
    torch.ops.fsl_fast.grouped_conv_backward.default: grouped_conv_backward,
    aten.native_dropout.default: dropout,
    **{product.default: with_float32_sums(product.default) for product in PRODUCTS},
}
