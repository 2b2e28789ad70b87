"""The choice between an op's kernel and its reference, and the registry of kernels behind it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fsl_fast.common.errors import unknown
from fsl_fast.ops import native

if TYPE_CHECKING:
    from fsl_fast.ops.episodes import Episodes

BACKENDS = ("auto", "native", "reference")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Approval = Callable[[torch.device, tuple[Any, ...], bool], bool]

_library = torch.library.Library("fsl_fast", "DEF")
_kernels: set[tuple[str, str]] = set()  # (operator, device type)
_obstacles: dict[tuple[str, str], Callable[[int], str]] = {}
_first_use_checks: dict[str, Approval] = {}  # by device type


def _known(name: str) -> str:
    if name not in BACKENDS:
        raise unknown("back end", name, BACKENDS)
    return name


class _Choice(threading.local):
    def __init__(self) -> None:
        self.backend = _known(os.environ.get("FSL_FAST_BACKEND") or "auto")


_choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Within the block and on this thread, make every op take one path.

    "reference" is plain PyTorch. "native" is the kernel, unchecked, and raises where there is none. "auto", the default
    unless FSL_FAST_BACKEND says otherwise, is the kernel where there is one. On a GPU it must first agree with the
    reference on a call of the same class, and not be clearly slower.

    >>> with ops.backend("reference"):
    ...     logits = ops.prototype_logits(bank, episodes)
    """
    before, _choice.backend = _choice.backend, _known(name)
    try:
        yield
    finally:
        _choice.backend = before


def current_backend() -> str:
    return _choice.backend


def define(name: str, signature: str, allocate: Callable[..., Any]) -> torch._ops.OpOverload:
    """Declare the operator `fsl_fast::name`. `allocate` takes its arguments and returns its outputs, unfilled."""
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"fsl_fast::{name}", allocate, lib=_library)
    return getattr(torch.ops.fsl_fast, name).default


def kernel(
    name: str, device_type: str, obstacle: Callable[[int], str] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the decorated function as the operator's kernel on "cpu" or "cuda", for all of KERNEL_DTYPES.

    `obstacle` takes a device's number, and says why the kernel cannot run there, if it cannot.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        if device_type == "cpu" and not native.extension:
            return function
        _library.impl(name, function, device_type.upper())
        _kernels.add((name, device_type))
        if obstacle:
            _obstacles[name, device_type] = obstacle
        return function

    return register


def has_kernel(name: str, device_type: str) -> bool:
    return (name, device_type) in _kernels


def obstacle_to(name: str, device_type: str, index: int) -> str:
    obstacle = _obstacles.get((name, device_type))
    return obstacle(index) if obstacle else ""


# What torch.compiler.assume_constant_result does, without the second that importing the compiler takes.
obstacle_to._dynamo_marked_constant = True  # type: ignore[attr-defined]


def check_first_uses(device_type: str, approves: Approval) -> None:
    """Under "auto", have `approves(device, form, compiling)` decide each call for which such a device has a kernel."""
    _first_use_checks[device_type] = approves


def _approved(device: torch.device, form: tuple[Any, ...], compiling: bool) -> bool:
    """torch.compile runs this and does not trace it, so from within it could not tell that it is compiling."""
    return _first_use_checks[device.type](device, form, compiling)


_approved._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _form(
    name: str,
    tensors: Sequence[Tensor | None],
    differentiated: bool,
    episodes: Episodes | None,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    """The fields of a `trials.Call`, as plain tuples, which are quick to make and to look up."""
    inputs = [
        None if t is None else (tuple(t.shape), t.dtype, differentiated and t.requires_grad, _channels_last(t))
        for t in tensors
    ]
    sizes = None if episodes is None else (*episodes.support.shape, episodes.query.shape[1], episodes.ways)
    return name, tuple(inputs), sizes, tuple(options.items())


def _channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.stride(1) == 1


def _specialised(value: Any) -> Any:
    """With each symbolic size at its present value, so that torch.compile asks again for any other."""
    if isinstance(value, tuple):
        return tuple([_specialised(item) for item in value])
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if isinstance(value, (int, float)) else value


def use_kernel(
    name: str, first: Tensor, *others: Tensor | None, episodes: Episodes | None = None, **options: Any
) -> bool:
    """Whether this call goes to the operator, given its floating-point inputs.

    `episodes` and `options` are what else its trial in trials.py needs, to make a call like it.
    """
    if _choice.backend == "reference" or needs_plain_pytorch():
        return False
    device, tensors = first.device, [first, *[tensor for tensor in others if tensor is not None]]
    device_type = device.type
    if has_kernel(name, device_type) and all(tensor.dtype in KERNEL_DTYPES for tensor in tensors):
        obstacle = obstacle_to(name, device_type, device.index or 0)
        if obstacle and _choice.backend == "native":
            raise RuntimeError(f"{name} has no kernel on {device}: {obstacle}.")
        if obstacle or _choice.backend == "native" or device_type not in _first_use_checks:
            return not obstacle
        # A solver has no gradient, and that of `transduce` is its reference's.
        differentiated = torch.is_grad_enabled() and has_kernel(f"{name}_backward", device_type)
        form, compiling = (
            _form(name, (first, *others), differentiated, episodes, options),
            torch.compiler.is_compiling(),
        )
        return _approved(device, _specialised(form) if compiling else form, compiling)
    if _choice.backend == "native":
        dtypes = ", ".join(sorted({str(tensor.dtype) for tensor in tensors}))
        raise RuntimeError(f"{name} has no kernel for {dtypes} on {device_type}. `fsl-fast doctor` lists the kernels.")
    return False


def is_exporting() -> bool:
    """Run and not traced, since the tracer of torch 2.11 and older takes every torch.compile for an export."""
    return torch.compiler.is_exporting()


is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def needs_plain_pytorch() -> bool:
    """Exporters, torch.func and forward-mode differentiation cannot see through a kernel."""
    return (
        is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def allows_direct_calls() -> bool:
    """Whether native code that has no operator may run. Nothing that traces or compiles could see it."""
    return not (_choice.backend == "reference" or torch.compiler.is_compiling() or needs_plain_pytorch())


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # `to` costs microseconds even when it does nothing


def reference_gradients(reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor) -> list[Any]:
    """The gradient of `reference(*inputs)` for each input that requires one. It can itself be differentiated."""
    wanted = [i for i, tensor in enumerate(inputs) if tensor is not None and tensor.requires_grad]

    def of_wanted(*tensors: Tensor) -> Tensor:
        given = dict(zip(wanted, tensors, strict=True))
        return reference(*[given.get(i, tensor) for i, tensor in enumerate(inputs)])

    pull_back = torch.func.vjp(of_wanted, *[inputs[i] for i in wanted])[1]
    gradients = dict(zip(wanted, pull_back(grad), strict=True))
    return [gradients.get(i) for i in range(len(inputs))]
