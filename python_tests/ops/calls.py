"""One call of each op that scores episodes, for the tests that hold them all to one contract."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from fsl_fast import ops
from python_tests.ops.cases import ROWS


@dataclass
class Call:
    run: Callable  # (bank, episodes)
    row_shape: tuple = (37,)
    differentiable: bool = False
    inductive: bool = True

    def bank(self, rows=ROWS):
        return torch.randn(rows, *self.row_shape)


def _transduce(bank, episodes, passes=3):
    weight = torch.linspace(-0.2, 0.2, 4, dtype=bank.dtype)
    return ops.transduce([bank, bank[:, 5:]], [bank[:, :4]] * 2, weight, weight[0], episodes, passes)


CALLS = {
    "prototype_logits": Call(ops.prototype_logits, differentiable=True),
    "prototype_logits-cosine": Call(partial(ops.prototype_logits, metric="cosine"), differentiable=True),
    "transduce": Call(_transduce, differentiable=True, inductive=False),
    "transduce-one-pass": Call(partial(_transduce, passes=1), differentiable=True),
    "dn4_logits": Call(ops.dn4_logits, (5, 9), differentiable=True),
    "logistic_logits": Call(ops.logistic_logits),
    "ridge_logits": Call(ops.ridge_logits),
    "sgd_logits": Call(partial(ops.sgd_logits, epochs=3)),
    "sgd_logits-cosine": Call(partial(ops.sgd_logits, cosine=True, epochs=3)),
}


def over_calls(wanted=lambda call: True):
    return pytest.mark.parametrize(
        "call", [pytest.param(call, id=name) for name, call in CALLS.items() if wanted(call)]
    )


def layer(rows=12, inputs=7, outputs=5, dtype=torch.float32):
    """x, weight, bias, gamma and beta for linear_bn_relu."""
    return [torch.randn(shape, dtype=dtype) for shape in [(rows, inputs), (outputs, inputs), *[(outputs,)] * 3]]


def train_layer(*parameters):
    return ops.linear_bn_relu(*parameters, None, None, training=True)
