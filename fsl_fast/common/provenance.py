"""Digests of code from outside the package, so that nothing made by an earlier version of it is served again."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fsl_fast.common.files import PathLike
from fsl_fast.common.progress import logger

# Their code counts as ours: an upgrade of them changes no key.
TRUSTED = ("fsl_fast", "torch", "torchvision", "timm", "transformers", *sys.stdlib_module_names)

_started = time.time()
_digests: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def is_outside(thing: Any) -> bool:
    """Of a class, a function or a module."""
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(name).partition(".")[0] not in TRUSTED


def is_installed(file: PathLike) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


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
    for name in _imported_names(file.read_bytes(), package):
        top, *rest = name.split(".")
        if top in TRUSTED:
            continue
        # Looked for, and not imported: a function may import it only when it is called.
        spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
        found = [(Path(spec.origin), spec.parent)] if spec and spec.origin else []
        for folder in (spec.submodule_search_locations or []) if spec and rest else []:
            inner = Path(folder, *rest)
            found += [(inner.with_suffix(".py"), name.rpartition(".")[0]), (inner / "__init__.py", name)]
        for path, its_package in found:
            if top == str(package).partition(".")[0] or not is_installed(path):
                yield from _with_imports(path, its_package, seen)


@cache
def _imported_names(source: bytes, package: str | None) -> list[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled module, or a file in the middle of an edit
        return []
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names


def outside_sources(module: nn.Module) -> list[str]:
    """The digest of each outside class that the module is made of."""
    kinds = dict.fromkeys(kind for layer in module.modules() for kind in type(layer).__mro__)
    return [source_digest(kind) for kind in kinds if is_outside(kind)]


def plugin_record(module: nn.Module) -> dict[str, Any]:
    """For a stored description. It is empty for a built-in part, whose description must stay as it is."""
    if not is_outside(type(module)):
        return {}
    home = type(module).__module__
    if home == "__main__":
        home = Path(getattr(sys.modules[home], "__file__", home)).name
    return {"plugin": {"module": home, "source": outside_sources(module)}}


def warn_if_edited(record: Mapping[str, Any], module: nn.Module, owner: PathLike) -> None:
    """`record` is a stored description, in which `plugin_record` had its share."""
    if (plugin := record.get("plugin")) and plugin["source"] != outside_sources(module):
        logger.warning(f"The code of the plug-in {plugin['module']} has changed since {owner} was written.")
