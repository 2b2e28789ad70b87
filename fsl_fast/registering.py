"""`register`: a user's head, method, backbone or adapter under a name."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from fsl_fast.adapt import ADAPTERS, NONE, Adapter
from fsl_fast.backbones import BACKBONES, Backbone
from fsl_fast.common.errors import InputError
from fsl_fast.common.plugins import Registry
from fsl_fast.common.provenance import source_digest
from fsl_fast.heads import HEADS, Head
from fsl_fast.methods import METHODS, Method

Kind = TypeVar("Kind", bound=type[Head | Method[Any] | Backbone | Adapter])

REGISTRIES: dict[type, Registry[Any]] = {Head: HEADS, Method: METHODS, Backbone: BACKBONES, Adapter: ADAPTERS}


def register(name: str) -> Callable[[Kind], Kind]:
    """Give a subclass of `Head`, `Method`, `Backbone` or `Adapter` a name, by which every job can then choose it.

    Args:
        name: Letters, digits and `-_+.`. It may not be a built-in part's, or that of another module's part.

    Example:
        @fsl_fast.register("median")
        class Median(fsl_fast.Head): ...

        fsl_fast.evaluate("runs/rfs", "eurosat", head="median")
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w+.-]+", name)):
        raise InputError(f'A part needs a name of letters, digits and -_+., as in @fsl_fast.register("mine"): {name!r}')

    def add(kind: Kind) -> Kind:
        found = [registry for base, registry in REGISTRIES.items() if isinstance(kind, type) and issubclass(kind, base)]
        if not found:
            raise InputError(f"'{name}' must be a subclass of fsl_fast's Head, Method, Backbone or Adapter.")
        registry = found[0]
        # Its own module may register a name again, as a notebook's cell does when it runs again.
        if name == NONE or registry.get(name, kind).__module__ != kind.__module__:
            holder = "fsl_fast" if name == NONE else registry[name].__module__
            raise InputError(f"{holder} already has the {registry.kind} '{name}': choose another name.")
        source_digest(kind, just_run=True)  # now, while the file holds what has been loaded
        registry[name] = kind
        return kind

    return add
