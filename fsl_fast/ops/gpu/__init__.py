"""The operators on a GPU. Each allocates its outputs and queues kernels on the current stream, and none waits for it.

Importing this registers them. Triton is slow to import, so that is left to the first call that needs it.
"""

from fsl_fast.ops.gpu import (  # noqa: F401
    bn_pool_relu,
    dn4_logits,
    grouped_conv,
    linear_bn_relu,
    logistic_logits,
    prototype_logits,
    sgd_logits,
    transduce,
)
