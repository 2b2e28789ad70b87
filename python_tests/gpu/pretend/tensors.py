"""Tensors with CUDA's dispatch keys and the CPU's memory."""

import torch

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        """Reached only where torch has suspended the dispatch mode."""
        from python_tests.gpu.pretend.dispatch import dispatch

        return dispatch(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def record_stream(self, stream):
        """Memory is never reused early here."""

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"GpuTensor({self.dtype}, {list(self.shape)})"

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__.update(self.__dict__)  # which holds the mark of a Parameter
        return twin


def as_gpu(tensor):
    """The same memory, as a tensor on the GPU."""
    return torch.Tensor._make_subclass(GpuTensor, tensor, False, dispatch_device=True, device_for_backend_keys=GPU)


def as_cpu(tensor):
    """The same memory, as a tensor on the CPU."""
    plain = torch.empty(0, dtype=tensor.dtype)
    plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return plain.conj() if tensor.is_conj() else plain


def follow_shape(tensor, plain):
    """After an op such as `squeeze_` has changed the shape of `plain = as_cpu(tensor)`."""
    if (tensor.shape, tensor.stride()) != (plain.shape, plain.stride()):
        # The Meta kernel changes a shape without calling on CUDA.
        with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.as_strided_(plain.shape, plain.stride(), plain.storage_offset())


def pin(tensor):
    tensor.untyped_storage().pretend_pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pretend_pinned")


def tensors_in(values):
    """Among an op's arguments or results, which nest no deeper than one list."""
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def poison(tensor):
    """So that reading it before the GPU has written it shows."""
    tensor.fill_(torch.nan if tensor.is_floating_point() else True if tensor.dtype == torch.bool else 101)
