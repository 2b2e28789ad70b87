"""The operators on the CPU, registered by importing this. Each allocates its outputs and calls a C++ kernel."""

from fsl_fast.ops.cpu import (  # noqa: F401
    bn_pool_relu,
    conv3x3,
    dn4_logits,
    linear_bn_relu,
    logistic_logits,
    prototype_logits,
    ridge_logits,
    sgd_logits,
    transduce,
)
