"""A published timm model that is not built until it has an image to embed.

Importing timm and loading the weights take twice as long as importing torch, and an evaluation whose features are all
cached needs only a few facts about the network. They are kept beside those features.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from fsl_fast import __version__, backbones
from fsl_fast.backbones import Backbone, Feature
from fsl_fast.backbones.repository import exists
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import atomic, cache_folder
from fsl_fast.common.job_options import ModelLike
from fsl_fast.images import Preprocessing
from fsl_fast.model import Model
from fsl_fast.store.models import load_model, with_default_head

# They decide where the hub's files are kept, or what timm computes.
VARIABLES = ("HF_", "HUGGINGFACE_", "TIMM_", "XDG_CACHE_HOME", "HOME")


def load_lazily(source: ModelLike, image_size: int | None, device: torch.device) -> Model:
    """As `load_model`, for a job that reaches the backbone only through an `Extractor`."""
    named = isinstance(source, str) and source.startswith(backbones.TIMM) and ":" not in source and not exists(source)
    # Where timm is imported there is little to save, and the caller may have changed what its names mean.
    if not named or "timm" in sys.modules:
        return load_model(source, image_size, device)
    return with_default_head(Remembered(str(source), image_size, device))


class Remembered(Backbone):
    may_suit_engine = True
    _is_checked = False  # whether the facts are known to be of the network that has been built

    def __init__(self, source: str, image_size: int | None, device: torch.device) -> None:
        super().__init__()
        self._arguments = source, image_size, device
        settings = sorted(
            item for item in os.environ.items() if item[0].startswith(VARIABLES) and "TOKEN" not in item[0]
        )
        libraries = [_stamp(getattr(find_spec(name), "origin", "")) for name in ("timm", "torch", "_fsl_fast")]
        key = repr([source, image_size, settings, libraries, __version__])
        self._path = cache_folder() / "models" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        self._facts = _read(self._path) or self._first_facts()
        self.name, self.options = self._facts["name"], self._facts["options"]
        fields = self._facts["preprocessing"]
        self.preprocessing = Preprocessing(**{**fields, "mean": tuple(fields["mean"]), "std": tuple(fields["std"])})

    @cached_property
    def _model(self) -> Model:
        return load_model(*self._arguments)

    def _first_facts(self) -> dict[str, Any]:
        backbone, preprocessing = self._model.backbone, asdict(self._model.preprocessing)
        self._is_checked = True
        files = {str(path): _stamp(path) for path in _hub_files(backbone)}
        return {**backbone.describe(), "preprocessing": preprocessing, "digest": backbone.digest(), "files": files}

    def built(self) -> Backbone:
        backbone = self._model.backbone
        if not self._is_checked and backbone.digest() != self.digest():
            self._path.unlink(missing_ok=True)
            raise InputError(f"The published weights of {self.name} have just changed. Run the command again.")
        self._is_checked = True
        return backbone

    def recall(self, question: str, answer: Callable[[], Any]) -> Any:
        if question not in self._facts:
            self._facts[question] = answer()
            if self._facts["files"]:  # or else a change to its weights could not be noticed
                with suppress(InputError), atomic(self._path, sync=False) as partial:
                    partial.write_text(json.dumps(self._facts))
        return self._facts[question]

    def digest(self) -> str:
        return self._facts["digest"]

    def features_digest(self, size: int) -> str:
        return self.recall(f"features at {size}", lambda: self.built().features_digest(size))

    def shapes(self, features: Sequence[Feature], size: int) -> list[tuple[int, ...]]:
        if not all(feature.is_built_in for feature in features):
            return self.built().shapes(features, size)
        return [*map(tuple, self.recall(f"{features} at {size}", lambda: self.built().shapes(features, size)))]

    @property
    def device(self) -> torch.device:
        return self._arguments[2]


def _read(path: Path) -> dict[str, Any] | None:
    """None if they are missing, damaged, or of other weights than the hub's cache now has."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        facts = json.loads(path.read_text())
        return facts if all(_stamp(file) == stamp for file, stamp in facts["files"].items()) else None
    return None


def _stamp(path: str | Path) -> list[int] | None:
    with suppress(OSError):
        status = Path(path).stat()
        return [status.st_size, status.st_mtime_ns, status.st_ino]
    return None


def _hub_files(backbone: Any) -> list[Path]:
    """Its weights in the hub's cache, and the file that names their revision."""
    from huggingface_hub import try_to_load_from_cache

    repository = backbone.network.pretrained_cfg.get("hf_hub_id") or ""
    weights = (
        try_to_load_from_cache(repository, "model.safetensors") if "/" in repository and "@" not in repository else None
    )
    return [Path(weights), Path(weights).parents[2] / "refs" / "main"] if isinstance(weights, str) else []
