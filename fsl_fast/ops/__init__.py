"""Operators that score all episodes of a feature bank in one call, and the layers that the backbones are made of.

Each has a short PyTorch reference, which defines it, and kernels that `backend` chooses among. Shapes use the same
letters throughout: M rows of the bank, D features, E episodes, S support items, Q queries, P positions, C channels.
The ops' examples use the `episodes` from that of `Episodes`.
"""

from fsl_fast.ops import cpu, gpu, native  # noqa: F401 (the first two register their kernels)
from fsl_fast.ops.bn_pool_relu import bn_pool_relu
from fsl_fast.ops.conv3x3 import conv3x3
from fsl_fast.ops.dispatch import backend
from fsl_fast.ops.dn4_logits import dn4_logits
from fsl_fast.ops.episodes import Episodes
from fsl_fast.ops.gpu import first_use  # noqa: F401 (it registers the check of the GPU's kernels)
from fsl_fast.ops.grouped_conv import grouped_conv
from fsl_fast.ops.linear_bn_relu import linear_bn_relu
from fsl_fast.ops.logistic_logits import logistic_logits
from fsl_fast.ops.prototype_logits import prototype_logits
from fsl_fast.ops.ridge_logits import ridge_logits
from fsl_fast.ops.sgd_logits import sgd_logits
from fsl_fast.ops.transduce import transduce

__all__ = [
    "Episodes",
    "backend",
    "bn_pool_relu",
    "conv3x3",
    "dn4_logits",
    "grouped_conv",
    "linear_bn_relu",
    "logistic_logits",
    "prototype_logits",
    "ridge_logits",
    "sgd_logits",
    "transduce",
]
