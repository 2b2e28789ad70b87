"""A frozen backbone's passes on the engine, in place of PyTorch's layers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_fast.backbones.description import Description
from fsl_fast.common.parts import evaluating
from fsl_fast.ops import dispatch, native
from fsl_fast.runtime.engine import BFLOAT16_TILES, INT16, Engine, choose_engine
from fsl_fast.runtime.features import MAP, Feature, stages_read
from fsl_fast.runtime.networks import build_network, is_transformer

if TYPE_CHECKING:
    from fsl_fast.backbones.base import Backbone

# Of the vector and of the last map, on the trial image. Real images may do worse, so these leave room.
TRANSFORMER_TOLERANCES = {INT16: (2e-3, 5e-3), BFLOAT16_TILES: (0.1, 0.2)}
CONVNET_TOLERANCES = {**TRANSFORMER_TOLERANCES, INT16: (4e-3, 1.5e-2)}


class NativePass:
    def __init__(self, backbone: Backbone, description: Description, engine: Engine) -> None:
        self.description, self.arithmetic = description, engine.arithmetic
        arrays = {name: tensor.numpy() for name, tensor in description.tensors.items()}
        self.network = build_network(
            description.spec, arrays.__getitem__, Engine(engine.build, native.engine_threads())
        )
        layers = list(backbone.modules())[1:]  # hooks on the whole still run
        self.holders = [backbone._modules] + [
            holder for one in layers for holder in (vars(one), one._modules, one._parameters, one._buffers)
        ]
        self.held = self._held()
        self.tensors = [value for value in self.held if isinstance(value, Tensor)]
        self.versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.hooks = [hooks for one in layers for hooks in (one._forward_hooks, one._forward_pre_hooks)]
        self.as_packed = self._state()

    @classmethod
    def of(cls, backbone: Backbone, precision: str, size: int | None) -> NativePass | None:
        """None unless the engine knows the network and, on a trial image, agrees with PyTorch."""
        if any(not one.is_cpu or one.dtype != torch.float32 for one in backbone.parameters()):
            return None
        if precision == "float32" or dispatch.current_backend() == "reference":
            return None
        with evaluating(backbone), torch.autocast("cpu", enabled=False):
            if not (description := backbone.describe_for_engine(size)) or not (engine := choose_engine(precision)):
                return None
            image = _trial_image(description.spec["size"])
            with suppress(ValueError):  # how the kernels refuse a shape
                if (found := cls(backbone, description, engine)).agrees(backbone, image) and found.takes(image):
                    return found
        return None

    def agrees(self, backbone: Backbone, image: Tensor) -> bool:
        ours, theirs = (
            [vectors, MAP.read(stages)] for vectors, stages in (self.run(image, [MAP]), backbone.run(image, 1))
        )
        tolerances = TRANSFORMER_TOLERANCES if is_transformer(self.description.spec) else CONVNET_TOLERANCES
        return all(
            got.shape == wanted.shape and (got - wanted).norm() <= tolerance * wanted.norm()
            for got, wanted, tolerance in zip(ours, theirs, tolerances[self.arithmetic], strict=True)
        )

    def takes(self, images: Tensor) -> bool:
        """PyTorch runs what only it can: gradients, tracing, other sizes, and a copy that was changed or hooked."""
        size = self.description.spec["size"]
        if not dispatch.allows_direct_calls():
            return False
        if type(images) is not Tensor or not images.is_cpu or images.dtype != torch.float32:
            return False
        if images.shape[1:] != (3, size, size) or not len(images) or (images.requires_grad and torch.is_grad_enabled()):
            return False
        if any(self.hooks) or len(held := self._held()) != len(self.held):
            return False
        return all(map(is_, held, self.held)) and self._state() == self.as_packed

    def run(self, images: Tensor, features: Sequence[Feature]) -> tuple[Tensor, list[Any]]:
        """As `Backbone.run`, with None for the stages that none of the features reads."""
        places = range(self.network.depth)
        wanted = stages_read(features, len(places))
        pixels = images.detach().permute(0, 2, 3, 1).contiguous().numpy()
        vectors, stages = self.network.run(pixels, wanted, native.engine_threads())
        return torch.from_numpy(vectors), [torch.from_numpy(stages[i]) if i in stages else None for i in places]

    def _held(self) -> list[object]:
        """Each layer, weight and setting."""
        return [*chain.from_iterable(map(methodcaller("values"), self.holders))]

    def _state(self) -> list[object]:
        """It changes when a weight is written to, moved or unfrozen."""
        unfrozen, versions = map(attrgetter("requires_grad"), self.tensors), map(attrgetter("_version"), self.versioned)
        return [*map(Tensor.data_ptr, self.tensors), *unfrozen, *versions]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the backbone has none, since it may be changed, or opened on another CPU."""
        return type(None), ()


def _trial_image(size: int) -> Tensor:
    """Blotches at every scale, with about the spectrum and the spread of a photograph."""
    chance = torch.Generator().manual_seed(0)
    noises = [torch.randn(1, 3, side, side, generator=chance, device="cpu") for side in (2, 4, 8, 16, 32, 64)]
    return torch.stack([F.interpolate(noise.float(), (size, size), mode="bilinear") for noise in noises]).sum(0) / 1.6


class Autocast(nn.Module):
    """A module that is no backbone, under bfloat16."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.module(images)
