"""What CUDA refuses, and which of its ops make the host wait."""

import torch

from python_tests.gpu.pretend.tensors import GpuTensor, is_pinned

READING_INDEX = {"index", "_unsafe_index"}
WRITING_INDEX = {"index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
FUSED_OPTIMISERS = {"_fused_sgd_", "_fused_adam_", "_fused_adamw_"}
# The host needs a value, the size of the result, or a solver's status.
WAITING = {
    *("_local_scalar_dense", "equal", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_check_errors", "_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_lstsq", "linalg_pinv"),
}


def check_devices(name, args, tensors):
    """Of an op other than a copy, when some of its tensors are on the GPU."""
    if name in READING_INDEX or name in WRITING_INDEX:
        if not isinstance(args[0], GpuTensor):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        tensors = args[2:3]
    for tensor in tensors:
        written = name.endswith("_") and tensor is args[0]
        if not isinstance(tensor, GpuTensor) and (tensor.ndim or written):  # a single number travels with the launch
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu, in {name}")
    if name in FUSED_OPTIMISERS:
        _check_layouts(name, args)


def _check_layouts(name, args):
    """A fused kernel walks a parameter, its gradient and its state as flat memory."""
    lists = [tensors for tensors in args[: 3 if name == "_fused_sgd_" else 5] if tensors]
    for tensors in zip(*lists, strict=True):
        if len({(tensor.dtype, _layout(tensor)) for tensor in tensors}) > 1:
            raise RuntimeError(f"{name}: params, grads and state must have same dtype, device, and layout")


def _layout(tensor):
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def cause_of_wait(name, args, kwargs):
    """Why an op other than a copy would make the host wait, or None."""
    if name in WAITING:
        return name
    if name == "repeat_interleave" and kwargs.get("output_size") is None:
        return name
    if name in ("masked_fill", "masked_fill_", "index_fill", "index_fill_") and isinstance(args[-1], GpuTensor):
        return f"{name} reads its value"
    if name in READING_INDEX or name in WRITING_INDEX:
        return _cause_in_indexing(name, args)
    return None


def _cause_in_indexing(name, args):
    indices = [index for index in args[1] if index is not None]
    if any(not isinstance(index, GpuTensor) for index in indices):
        return "index from the host"
    value_on_host = name in WRITING_INDEX and not isinstance(args[2], GpuTensor)
    if any(index.dtype == torch.bool for index in indices):
        becomes_masked_fill = value_on_host and len(indices) == 1
        return None if becomes_masked_fill else "index by a mask"
    return "value from the host" if value_on_host else None


def copy_waits(on_host, on_gpu, non_blocking):
    """Only pinned memory that is laid out as the GPU's is copied directly. All else goes through a pageable buffer."""
    direct = is_pinned(on_host) and (_layout(on_host) == _layout(on_gpu) or on_host.is_contiguous())
    return bool(on_gpu.numel()) and not (non_blocking and direct)
