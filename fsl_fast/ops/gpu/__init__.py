"""The operators on a GPU. Each allocates its outputs and queues kernels on the current stream, and none waits for it.

Importing this registers them. Triton is slow to import, so that is left to the first call that needs it.
"""

from fsl_fast.ops.gpu import dn4, grouped_convolution, normalisation, projection, prototype, solvers, transduction

__all__ = ["dn4", "grouped_convolution", "normalisation", "projection", "prototype", "solvers", "transduction"]
