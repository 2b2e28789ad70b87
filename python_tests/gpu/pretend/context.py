"""Before each backward pass, autograd asks the driver whether the GPU has a context, and without a driver that raises.

Python has no hook for the question. So torch's `CUDAHooks` object is given a copy of its table of virtual functions,
in which that one says yes. This is the only part of the pretend GPU that depends on the layout of torch's C++.
"""

import ctypes

import torch

GET_CUDA_HOOKS = "_ZN2at6detail12getCUDAHooksEv"
HEADER, FUNCTIONS = 2, 80  # words of the table: before the first function, and more than there are functions
# In ATen/detail/AcceleratorHooksInterface.h it follows the destructor's two entries, `isBuilt` and `isAvailable`.
HAS_PRIMARY_CONTEXT = 4
WORD = ctypes.sizeof(ctypes.c_void_p)

_table = (ctypes.c_void_p * (HEADER + FUNCTIONS))()


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)
def _yes(hooks, device):
    return True


def claim_to_have_one():
    get_hooks = ctypes.CDLL(torch._C.__file__)[GET_CUDA_HOOKS]
    get_hooks.restype = ctypes.c_void_p
    table_of_hooks = ctypes.c_void_p.from_address(get_hooks())
    ctypes.memmove(_table, table_of_hooks.value - HEADER * WORD, ctypes.sizeof(_table))
    _table[HEADER + HAS_PRIMARY_CONTEXT] = ctypes.cast(_yes, ctypes.c_void_p)
    table_of_hooks.value = ctypes.addressof(_table) + HEADER * WORD
