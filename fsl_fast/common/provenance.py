"""Digests of code from outside the package, so that nothing made by an earlier version of it is served again."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import inspect
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

# Their code counts as ours: an upgrade of them changes no key.
TRUSTED = ("fsl_fast", "torch", "timm", "transformers", *sys.stdlib_module_names)
INSTALLED = {"site-packages", "dist-packages"}

_started = time.time()
_digests: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def is_outside(thing: Any) -> bool:
    """Of a class or a function."""
    return str(thing.__module__).partition(".")[0] not in TRUSTED


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(thing: Any, just_run: bool = False) -> str:
    """Of the file that defines a class or a function, and of the user's own files that it imports.

    It is taken once. Code without a file, as in a notebook, gets a digest that no other process shares. So does code
    whose file has changed in this process's life, unless it has `just_run`, since what was loaded may be older.
    """
    if thing not in _digests:
        module = sys.modules.get(thing.__module__)
        file = getattr(module, "__file__", None)
        digest, seen = hashlib.sha256(thing.__qualname__.encode()), set[Path]()
        for path in _with_imports(Path(file), getattr(module, "__package__", None), seen) if file else []:
            digest.update(path.read_bytes())
        if just_run and file:
            seen.discard(Path(file))
        if not (file and Path(file).is_file()) or any(path.stat().st_mtime > _started for path in seen):
            digest.update(uuid.uuid4().bytes)
        _digests[thing] = digest.hexdigest()
    return _digests[thing]


def _with_imports(file: Path, package: str | None, seen: set[Path]) -> Iterator[Path]:
    """The file, and those that it imports, unless they belong to another installed package."""
    if file in seen or not file.is_file():
        return
    seen.add(file)
    yield file
    for name in _imported_names(file, package):
        top = name.partition(".")[0]
        module = sys.modules.get(name)
        if top in TRUSTED or (module is None and top != name):
            continue
        spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(name)
        if (
            spec
            and spec.origin
            and (top == str(package).partition(".")[0] or not INSTALLED & {*Path(spec.origin).parts})
        ):
            yield from _with_imports(Path(spec.origin), spec.parent, seen)


def _imported_names(file: Path, package: str | None) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or a file in the middle of an edit
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def outside_sources(module: nn.Module) -> list[str]:
    """The digest of each outside class that the module is made of."""
    kinds = dict.fromkeys(kind for layer in module.modules() for kind in type(layer).__mro__)
    return [source_digest(kind) for kind in kinds if is_outside(kind)]


def plugin_record(module: nn.Module) -> dict[str, Any]:
    """For a stored description. It is empty for a built-in part, whose description must stay as it is."""
    if not is_outside(type(module)):
        return {}
    return {"plugin": {"module": type(module).__module__, "source": outside_sources(module)}}


def settings_digest(module: nn.Module) -> str:
    """Of what a state dict leaves out: each layer's class, its plain attributes, its hooks, and unsaved buffers."""
    digest, bookkeeping = hashlib.sha256(), vars(nn.Module()).keys()
    for name, layer in module.named_modules():
        own = {key: value for key, value in vars(layer).items() if key not in bookkeeping}
        unsaved = {key: layer._buffers[key] for key in sorted(layer._non_persistent_buffers_set)}
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        digest.update(_spelled([name, type(layer), own, unsaved, hooks]).encode())
    return digest.hexdigest()


def _spelled(value: Any) -> str:
    """The same in every process where that is safe. Any other object's `repr` holds its address, and so differs."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, dict):
        return _spelled(list(value.items()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if inspect.isclass(value) or inspect.isfunction(value):
        if not is_outside(value):
            return f"{value.__module__}.{value.__qualname__}"
        cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        line = value.__code__.co_firstlineno if inspect.isfunction(value) else 0  # lambdas share a name
        return f"{source_digest(value)} {line} {cells!r} {getattr(value, '__defaults__', None)!r}"
    return repr(value)
