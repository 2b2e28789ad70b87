"""A model: a backbone with its preprocessing, and its default head and adapter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fsl_fast import adapt, backbones, heads
from fsl_fast.common.errors import InputError, out_of_memory
from fsl_fast.common.options import parse_spec
from fsl_fast.common.parts import Part, seeded
from fsl_fast.images import Preprocessing

P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Model:
    """All that testing needs. The projector and the source's classifier are no part of it."""

    backbone: backbones.Backbone
    preprocessing: Preprocessing
    head: heads.Head
    adapter: adapt.Adapter | None = None
    training: dict[str, Any] | None = None  # how it was made
    precision: str = "float32"  # that is asked of its embedding
    arithmetic: str | None = None  # what that is to mean, where it is settled: see `Extractor.arithmetic`

    def parts(self) -> dict[str, Part]:
        return {"backbone": self.backbone, "head": self.head, **({"adapter": self.adapter} if self.adapter else {})}

    def at_size(self, size: int | None) -> Model:
        return replace(self, preprocessing=self.preprocessing.at_size(size))

    def choose_head(self, spec: str | None) -> heads.Head:
        return self.head if spec is None else self._choose(heads.create, spec, self.head)

    def choose_adapter(self, spec: str | None) -> adapt.Adapter | None:
        if spec == adapt.NONE:
            return None
        return self.adapter if spec is None else self._choose(adapt.create, spec, self.adapter)

    def _choose(self, create: Callable[..., P], spec: str, own: P | None) -> P:
        """Naming the model's own part keeps what that has learned, under the options given."""
        name, options = parse_spec(spec)
        if own is None or name != own.name:
            with seeded(0, torch.device("cpu")):  # so that a user's part with random weights is the same each time
                return create(name, **options).to(self.backbone.device)
        part = create(name, **{**own.options, **options})
        fill(part, own.state_dict(), f"'{spec}' does not fit what the model learned")
        return part.to(self.backbone.device)


def fill(module: nn.Module, tensors: Mapping[str, Tensor], complaint: str) -> None:
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        if out_of_memory(error):
            raise
        raise InputError(f"{complaint}: {error}") from error
