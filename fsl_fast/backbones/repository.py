"""A model as timm and transformers publish it: a config.json and weights, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsl_fast.backbones.weights import SUFFIXES
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike

TIMM, HUB, FOLDER = "timm/", "hf-hub:", "local-dir:"
NOT_OWNERS = ("timm", "transformers", "runs")  # they begin recorded names, and the usual paths of runs
CONFIG = "config.json"
USUAL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def exists(path: PathLike) -> bool:
    """Unlike `Path.exists`, it does not raise for a name that is too long, or in a folder that may not be read."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


@dataclass(frozen=True)
class Repository:
    name: str  # as the user wrote it
    location: Path | str  # a folder, or a hub id with an optional @revision
    chosen_weights: Path | None = None

    def file(self, name: str) -> Path | None:
        if isinstance(self.location, Path):
            return self.location / name if exists(self.location / name) else None
        from huggingface_hub import errors, hf_hub_download

        hub_id, _, revision = self.location.partition("@")
        try:
            return Path(hf_hub_download(hub_id, name, revision=revision or None))
        except Exception as error:  # the hub's clients share no base class of errors
            if isinstance(error, errors.EntryNotFoundError) and name != CONFIG:
                return None
            raise InputError(
                f"{self.name} does not exist here, and could not be fetched from huggingface.co: check the name and "
                f"the connection. ({str(error).strip()})"
            ) from error

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.file(name)) is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read {path} as JSON: {error}") from error

    def weights(self) -> Path:
        if found := self.chosen_weights or next(filter(None, map(self.file, USUAL_WEIGHTS)), None):
            return found
        if not isinstance(self.location, Path):
            raise InputError(f"Could not fetch {' or '.join(USUAL_WEIGHTS)} of {self.name} from huggingface.co.")
        files = [path for path in self.location.iterdir() if path.suffix in SUFFIXES]
        if len(files) != 1:
            raise InputError(f"{self.location} holds {len(files)} files of weights: name the one to use.")
        return files[0]


def find_repository(name: str) -> Repository | None:
    """The repository that `name` stands for, if any. This makes no network call."""
    bare = name.removeprefix(TIMM)
    if exists(name):
        path = Path(name).expanduser()
        found = Repository(name, path) if path.is_dir() else Repository(name, path.parent, path)
        return found if found.file(CONFIG) else None
    if bare.startswith(FOLDER):
        found = Repository(name, Path(bare.removeprefix(FOLDER)).expanduser())
        if not found.file(CONFIG):
            raise InputError(f"{found.location} is not a folder with a {CONFIG}, which {FOLDER} needs.")
        return found
    if bare.startswith(HUB):
        return Repository(name, bare.removeprefix(HUB))
    return Repository(name, name) if _may_be_hub_id(name) else None


def _may_be_hub_id(name: str) -> bool:
    """A mistyped path should fail at once, and its name should not be sent to the hub."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name, re.ASCII) or name.endswith((*SUFFIXES, ".onnx")):
        return False
    owner = name.partition("/")[0]
    return owner not in NOT_OWNERS and not exists(owner)
