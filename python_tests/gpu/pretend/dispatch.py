"""The route of every op: CUDA's rules are applied, and then a CPU kernel runs on the same memory."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from python_tests.gpu.pretend import generators, graphs, rules, waits
from python_tests.gpu.pretend.kernels import KERNELS
from python_tests.gpu.pretend.tensors import (
    CPU,
    GPU,
    GpuTensor,
    as_cpu,
    as_gpu,
    follow_shape,
    is_pinned,
    pin,
    tensors_in,
)

aten = torch.ops.aten
DEVICE = torch.ops.prim.device.default


class PretendMode(TorchDispatchMode):
    """A mode, since an op that makes a tensor on the GPU has no argument that could catch it."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and torch's guard against that slows every op

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def dispatch(op, args, kwargs):
    if op is DEVICE and type(args[0]) is GpuTensor:
        return GPU
    if op is aten.is_pinned.default:
        return is_pinned(args[0])
    tensors = tensors_in((*args, *kwargs.values()))
    from_gpu = any(type(tensor) is GpuTensor for tensor in tensors)
    to_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else from_gpu
    generators.check(kwargs.get("generator"), to_gpu)
    if not from_gpu and not to_gpu:
        return _on_cpu(op, args, kwargs)
    if to_gpu and kwargs.get("device") and kwargs["device"].index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if op is aten._to_copy.default and from_gpu != to_gpu:
        return _move(args[0], to_gpu, **kwargs)
    if op is aten.copy_.default and args[0].is_cuda != args[1].is_cuda:
        return _copy_across(*args, **kwargs)
    name = _name(op)
    if from_gpu:
        rules.check_devices(name, args, tensors)
    if cause := rules.cause_of_wait(name, args, kwargs):
        waits.wait(cause)
    return _on_gpu(op, args, kwargs, to_gpu)


@functools.cache
def _name(op):
    return op._schema.name.partition("::")[2]


@functools.cache
def _launches_a_kernel(op):
    return not op.is_view and torch.Tag.inplace_view not in op.tags


def _on_cpu(op, args, kwargs):
    if op is aten._pin_memory.default:
        source = args[0]
        return pin(torch.empty_strided(source.shape, source.stride(), dtype=source.dtype).copy_(source))
    if kwargs.get("pin_memory"):
        return pin(op(*args, **{**kwargs, "pin_memory": False}))
    return op(*args, **kwargs)


def _move(source, to_gpu, non_blocking=False, dtype=None, memory_format=None, **_):
    layout = memory_format or torch.preserve_format
    target = torch.empty_like(source if to_gpu else as_cpu(source), dtype=dtype, memory_format=layout)
    target = as_gpu(target) if to_gpu else pin(target) if non_blocking else target
    return _copy_across(target, source, non_blocking)


def _copy_across(target, source, non_blocking=False):
    on_host, on_gpu = (source, target) if target.is_cuda else (target, source)
    if waited := rules.copy_waits(on_host, on_gpu, non_blocking):
        waits.wait("copy to the GPU" if target.is_cuda else "copy to the host")
    _on_gpu(aten.copy_.default, (target, source), {}, to_gpu=False)
    if not waited and not target.is_cuda and not graphs.capturing():
        waits.delay_download(target)
    return target


def _on_gpu(op, args, kwargs, to_gpu):
    graph = graphs.capturing()
    originals = {}  # so that an op that works in place returns the very tensor that it was given

    def unwrap(value):
        if type(value) is GpuTensor:
            plain = as_cpu(value)
            originals[id(plain)] = value
            return plain
        if isinstance(value, list | tuple):
            return [unwrap(item) for item in value]
        if graph and isinstance(value, torch.Tensor) and not is_pinned(value):
            return value.clone()  # a number from the host is part of the launch
        return CPU if isinstance(value, torch.device) else value

    def wrap(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrap, value))
        if (original := originals.get(id(value))) is not None:
            follow_shape(original, value)
            return original
        return as_gpu(value) if to_gpu and isinstance(value, torch.Tensor) else value

    args, kwargs = unwrap(args), {key: unwrap(value) for key, value in kwargs.items()}
    kernel = KERNELS.get(op, op)
    if kwargs.get("generator") is None and (seeded := generators.form_with_generator(op)):
        kernel, kwargs = seeded, {**kwargs, "generator": generators.default}
    with torch._C._DisableAutocast():
        recorded = graph and _launches_a_kernel(op)
        return wrap(graph.record(kernel, args, kwargs) if recorded else kernel(*args, **kwargs))
