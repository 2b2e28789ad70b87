"""A digest of what a module's state dict leaves out, as it stands in memory."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import pickle
import uuid
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsl_fast.common.provenance import is_installed, is_outside, source_digest

# torch's attributes and ours, which no output depends on.
BOOKKEEPING = {*vars(nn.Module()), "as_built", "has_unstated_settings", "preprocessing", "pretrained"}


def settings_digest(module: nn.Module) -> str:
    """Of each layer's class, plain attributes, hooks and unsaved buffers.

    A user's class or function counts with its code as it was loaded, and with the variables that it reads.
    """
    digest, spell = hashlib.sha256(), _Speller()
    for name, layer in module.named_modules():
        own = {key: value for key, value in vars(layer).items() if key not in BOOKKEEPING}
        unsaved = {key: layer._buffers[key] for key in sorted(layer._non_persistent_buffers_set)}
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        digest.update(spell([name, type(layer), own, unsaved, hooks]).encode())
    return digest.hexdigest()


class _Speller:
    """Text that is the same in every process for equal values. What cannot be spelled gets text of its own."""

    def __init__(self) -> None:
        self.met: dict[int, tuple[int, Any]] = {}  # holding each value keeps its id from being used again

    def __call__(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | int | float):
            return repr(value)
        if isinstance(value, tuple):
            return f"({', '.join(map(self, value))})"
        if id(value) in self.met:
            return f"#{self.met[id(value)][0]}"
        self.met[id(value)] = len(self.met), value
        return self(self.contents(value))

    def source_of(self, function: FunctionType) -> str | None:
        """None where a class of the same file has stood for it. That one's digest was taken as the file was loaded."""
        homes = (value.__module__ for _, value in self.met.values() if inspect.isclass(value))
        is_covered = not is_outside(function) or function.__module__ in homes
        return None if is_covered else source_digest(function)

    def contents(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.shape, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, dict | list):
            return tuple(value.items() if isinstance(value, dict) else value)
        if isinstance(value, set | frozenset):
            return tuple(sorted(_Speller()(member) for member in value))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, property | functools.cached_property):
            return value.fget if isinstance(value, property) else value.func
        if inspect.ismethod(value):
            return value.__func__, None if isinstance(value.__self__, nn.Module) else value.__self__
        if inspect.isclass(value):
            return _of_class(value)
        if isinstance(value, FunctionType | staticmethod | classmethod) and hasattr(value, "__wrapped__"):
            return value.__wrapped__
        if isinstance(value, FunctionType):
            return self.source_of(value), _of_function(value)
        if hasattr(value, "__dict__") and (dataclasses.is_dataclass(value) or is_outside(type(value))):
            return type(value), vars(value)
        try:
            return hashlib.sha256(pickle.dumps(value)).digest()
        except Exception:  # any object may raise anything
            return uuid.uuid4().bytes


def _of_class(kind: type) -> Any:
    if not is_outside(kind):
        return kind.__module__, kind.__qualname__
    own = {
        name: value
        for name, value in vars(kind).items()
        if inspect.isfunction(value) or not (name.startswith(("__", "_abc_")) or inspect.ismemberdescriptor(value))
    }
    return source_digest(kind), kind.__bases__, own


def _of_function(function: Any) -> Any:
    code = function.__code__
    cells = tuple(cell.cell_contents for cell in function.__closure__ or () if cell != CellType())  # but empty ones
    if not is_outside(function):
        return function.__module__, function.__qualname__
    if is_installed(code.co_filename) or code.co_filename.startswith("<string"):  # the latter is a dataclass's
        return function.__qualname__, code, cells if is_installed(code.co_filename) else ()
    names = _names_in(code)
    scopes = [function.__globals__]
    scopes += [vars(one) for one in map(function.__globals__.get, names) if _is_users_module(one)]
    read = tuple((name, scope[name]) for scope in scopes for name in names if name in scope)
    return code, cells, read, function.__defaults__, function.__kwdefaults__


def _names_in(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return [*code.co_names, *inner]


def _is_users_module(value: Any) -> bool:
    file = getattr(value, "__file__", None) if isinstance(value, ModuleType) else None
    return bool(file) and is_outside(value) and not is_installed(str(file))
