"""A digest of what a module's state dict leaves out, as it stands in memory."""

from __future__ import annotations

import copyreg
import dis
import functools
import hashlib
import inspect
import io
import os
import sys
import uuid
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsl_fast.common.progress import logger
from fsl_fast.common.provenance import is_installed, is_outside, source_digest

# Attributes that no output depends on: torch's, and those that we set on a `Part`.
OF_TORCH = set(vars(nn.Module()))
OF_PARTS = {*OF_TORCH, "as_built", "has_unstated_settings", "preprocessing", "pretrained"}


def settings_digest(module: nn.Module) -> str:
    """Of each layer's class, plain attributes, hooks and unsaved buffers.

    A user's class or function counts with its code as it was loaded, and with the variables that it reads.
    """
    digest, spell = hashlib.sha256(), _Speller()
    for name, layer in module.named_modules():
        ignored = OF_PARTS if hasattr(layer, "has_unstated_settings") else OF_TORCH
        own = {key: value for key, value in vars(layer).items() if key not in ignored}
        unsaved = {key: layer._buffers[key] for key in sorted(layer._non_persistent_buffers_set)}
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        digest.update(spell([name, type(layer), own, unsaved, hooks]).encode())
    return digest.hexdigest()


class _Speller:
    """Text that is the same in every process for equal values. What cannot be spelled gets text of its own."""

    def __init__(self) -> None:
        self.met: dict[int, tuple[int, Any]] = {}  # holding each value keeps its id from being used again
        self.digested: set[str] = set()  # the modules whose source a class has already stood for

    def __call__(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | int | float):
            return repr(value)
        if isinstance(value, tuple):
            return f"({', '.join(map(self, value))})"
        if id(value) in self.met:
            return f"#{self.met[id(value)][0]}"
        self.met[id(value)] = len(self.met), value
        try:
            return self(self.of_code(value) or _of_data(value))
        except Exception:  # any object may raise anything
            _report_unspelled(type(value).__name__)
            return uuid.uuid4().hex

    def of_code(self, value: Any) -> Any:
        """None for a value that is no code."""
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if inspect.isclass(value):
            return self.of_class(value)
        if isinstance(value, FunctionType):
            return self.of_function(value), getattr(value, "__wrapped__", None)
        if isinstance(value, property | functools.cached_property):
            return value.fget if isinstance(value, property) else value.func
        if inspect.ismethod(value):
            return value.__func__, None if isinstance(value.__self__, nn.Module) else value.__self__
        return getattr(value, "__wrapped__", None)  # of a static method, or a cached function

    def of_class(self, kind: type) -> Any:
        if not is_outside(kind) or not (issubclass(kind, nn.Module) or _is_users(sys.modules.get(kind.__module__))):
            return kind.__module__, kind.__qualname__
        self.digested.add(kind.__module__)
        own = {
            name: value
            for name, value in vars(kind).items()
            if inspect.isfunction(value) or not (name.startswith(("__", "_abc_")) or inspect.ismemberdescriptor(value))
        }
        return source_digest(kind), kind.__bases__, own

    def of_function(self, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        home = sys.modules.get(scope.get("__name__", ""))  # a decorator's wrapper has the `__module__` of what it wraps
        if (home and not is_outside(home)) or code.co_filename == "<string>":  # the latter is a dataclass's
            return function.__module__, function.__qualname__
        cells = tuple(cell.cell_contents for cell in function.__closure__ or () if cell != CellType())  # not empty
        if is_installed(code.co_filename):
            return code, cells
        instructions = list(_instructions(code))
        read = [scope.get(one.argval) for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        attributes = [one.argval for one in instructions if one.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        read += [vars(module).get(name) for module in read if _is_users(module) for name in attributes]
        source = None if function.__module__ in self.digested else source_digest(function)
        return source, code, cells, read, function.__defaults__, function.__kwdefaults__


def _of_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        flat = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        return value.shape, flat.view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, dict | list):
        return tuple(value.items() if isinstance(value, dict) else value)
    if isinstance(value, set | frozenset):
        return tuple(sorted(_Speller()(member) for member in value))
    if isinstance(value, torch.device):
        return value.type  # each process has an index of its own
    if value is os.environ or isinstance(value, io.IOBase):
        return type(value).__name__
    # What pickle would store. Its bytes will not do: they hold tensors' addresses, and functions by name alone.
    reduce = copyreg.dispatch_table.get(type(value))
    return reduce(value) if reduce else value.__reduce_ex__(4)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_users(module: Any) -> bool:
    """Whether it is a module of the user's own, which no package manager installed."""
    return (
        isinstance(module, ModuleType) and is_outside(module) and not is_installed(vars(module).get("__file__") or "")
    )


@functools.cache
def _report_unspelled(kind: str) -> None:
    logger.warning(f"Your code holds a {kind}, in which a change cannot be noticed: its work is not reused.")
