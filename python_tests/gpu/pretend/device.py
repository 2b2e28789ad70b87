"""Making torch and fsl_fast believe in the device. This cannot be undone, so it needs a process of its own."""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # it sorts torch's functions as it loads, and refuses those that `install` puts in
import torch.nn.functional as F
from torch.optim.optimizer import _foreach_supported_types as optimisers_types
from torch.utils._foreach_utils import _foreach_supported_types as clipping_types

from fsl_fast.ops import dispatch
from fsl_fast.ops.gpu import first_use
from python_tests.gpu.pretend import context, generators, graphs, kernels, streams, waits
from python_tests.gpu.pretend.dispatch import PretendMode
from python_tests.gpu.pretend.tensors import GpuTensor

# A test may patch these.
PROPERTIES = SimpleNamespace(
    name="Pretend GPU", major=9, minor=0, total_memory=8 << 30, multi_processor_count=8, uuid="pretend"
)


def _always(answer):
    return lambda *args, **kwargs: answer


def _seed(seed):
    if graphs.capturing():
        raise RuntimeError("CUDAGeneratorImpl::set_current_seed can be called during stream capture only with its seed")
    generators.default.manual_seed(seed)


def _synchronize(device=None):
    waits.wait("synchronize")


CUDA = {
    **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], _always(True)),
    **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats"], _always(None)),
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], _always(0)),
    "device": _always(nullcontext()),
    "device_count": _always(1),
    "current_device": _always(0),
    "get_device_properties": _always(PROPERTIES),
    "get_device_name": lambda device=None: PROPERTIES.name,
    "get_device_capability": lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
    "mem_get_info": lambda device=None: (PROPERTIES.total_memory, PROPERTIES.total_memory),
    "default_generators": (generators.default,),
    "manual_seed": _seed,
    "manual_seed_all": _seed,
    "get_rng_state": lambda device=None: generators.default.get_state(),
    "set_rng_state": lambda state, device=None: generators.default.set_state(state),
    "synchronize": _synchronize,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.stream,
    "set_stream": streams.set_stream,
    "current_stream": streams.current_stream,
    "default_stream": _always(streams.DEFAULT),
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "graph_pool_handle": _always((0, 0)),
    "is_current_stream_capturing": lambda: graphs.capturing() is not None,
}
ACCELERATOR = {
    "is_available": _always(True),
    "current_accelerator": _always(torch.device("cuda")),
    "current_device_index": _always(0),
    "device_index": _always(nullcontext()),
    "current_stream": streams.current_stream,
    "synchronize": _synchronize,
}


def install():
    vars(torch.cuda).update(CUDA)
    vars(torch.accelerator).update(ACCELERATOR)
    torch.Generator = generators.Generator
    # So that `Module.to` makes new parameters. An old one would take the GPU's memory, and keep its Python class.
    torch._has_compatible_shallow_copy_type = lambda one, other: one.is_cuda == other.is_cuda
    F.scaled_dot_product_attention = kernels.attention
    torch.backends.cudnn.enabled = False
    for types in optimisers_types, clipping_types:  # torch keeps a subclass from its foreach ops
        types.append(GpuTensor)
    context.claim_to_have_one()
    torch._C._ensureCUDADeviceGuardSet()
    dispatch._obstacles.clear()  # our operators run their CPU kernels, and need neither nvcc nor Triton
    del dispatch._first_use_checks["cuda"]  # see `first_uses_checked`
    _enter_in_this_thread()
    threading.Thread._bootstrap_inner = _entering_first(threading.Thread._bootstrap_inner)


@contextmanager
def first_uses_checked():
    """Otherwise kernels are trusted, since their checks are slow and wait. No kernel loses a race here."""
    with (
        mock.patch.dict(dispatch._first_use_checks, cuda=first_use.approves),
        mock.patch.object(first_use, "_race", _always(first_use.KERNEL)),
    ):
        yield


def _enter_in_this_thread():
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then copies to the GPU where the mode can see it
    torch.autograd.set_multithreading_enabled(False)
    torch._C._push_on_torch_dispatch_stack(PretendMode())


def _entering_first(bootstrap):
    def enter_and_run(thread):
        _enter_in_this_thread()
        try:
            bootstrap(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    return enter_and_run
