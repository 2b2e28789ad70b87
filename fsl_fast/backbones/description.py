"""What the engine is told of a network."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from fsl_fast.runtime.networks import NetworkSpec


class Description(NamedTuple):
    spec: NetworkSpec
    tensors: dict[str, Tensor]  # all that `spec` names

    @property
    def derived(self) -> dict[str, Tensor]:
        """Those that are not in the backbone's state dict."""
        return {name: tensor for name, tensor in self.tensors.items() if name.isdecimal()}


class Tensors:
    """A tensor goes by its name in the owner's state dict or, if it had to be derived, by a number."""

    def __init__(self, owner: nn.Module) -> None:
        self.names = {id(parameter): name for name, parameter in owner.named_parameters()}
        self.kept: dict[str, Tensor] = {}

    def keep(self, tensor: Tensor) -> str:
        name = self.names.get(id(tensor), str(len(self.kept)))
        self.kept[name] = tensor.detach()
        return name


class Unrecognised(Exception):
    """The network has a part that the engine lacks."""


def require(condition: object) -> None:
    if not condition:
        raise Unrecognised
