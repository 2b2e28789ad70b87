"""Users' own parts: the registries that they join, and the importing of the files and packages that hold them."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike

T = TypeVar("T")

ENTRY_POINT = "fsl_fast.plugins"


class Registry(dict[str, T]):
    """Parts of one kind, by name. Installed plug-ins are imported once a name is missing, or all names are listed."""

    def __init__(self, kind: str, built_in: Mapping[str, T]) -> None:
        super().__init__(built_in)
        self.kind = kind

    def __contains__(self, name: object) -> bool:
        if not super().__contains__(name):
            _load_installed()
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        _load_installed()
        return super().__iter__()

    def require(self, name: str, plugin: Mapping[str, Any] | None, owner: PathLike) -> None:
        """Refuse a stored part whose plug-in is missing. What a file names is never imported: that would run code."""
        if plugin and name not in self:
            raise InputError(
                f"{owner} needs the {self.kind} '{name}', which the plug-in {plugin['module']} registers. "
                "Pass its file or module as `plugin`, or install its package."
            )


def load_plugins(plugins: Iterable[PathLike]) -> None:
    """Each is a Python file, or the name of a module."""
    for plugin in plugins:
        path = Path(plugin).expanduser()
        if path.suffix == ".py" or path.is_file():
            _import_file(path)
        else:
            _import_module(str(plugin))


def _import_file(path: Path) -> None:
    """As Python runs a script: under the file's name, with its folder searched for what it imports."""
    if not (path.is_file() and path.suffix == ".py"):
        raise InputError(f"The plug-in {path} is not a Python file. Pass one, or the name of a module.")
    path, name = path.resolve(), path.stem
    if (folder := str(path.parent)) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    found = None if "." in name else importlib.util.find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == path):
        raise InputError(f"Python cannot import {path} as '{name}', which is taken or has a dot: rename the file.")
    importlib.import_module(name)


def _import_module(name: str) -> None:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"The plug-in {name} is neither a Python file nor the name of a module.")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the plug-in is there, and lacks something itself
            raise
        raise InputError(f"There is no module '{name}'. Install it, or pass the plug-in's file, with .py.") from None


@cache
def _installed() -> list[Any]:
    from importlib.metadata import entry_points  # slow, and most jobs name only built-in parts

    return list(entry_points(group=ENTRY_POINT))


def _load_installed() -> None:
    from fsl_fast.common.progress import logger

    waiting = _installed()
    while waiting:
        entry = waiting.pop(0)  # first, since a plug-in looks names up while it is imported
        try:
            entry.load()
        except Exception as error:  # one broken package must not stop the jobs that do not need it
            logger.warning(f"The installed plug-in {entry.value} failed, and is left out: {error!r}")
