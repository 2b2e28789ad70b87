"""Any nn.Module as a backbone."""

from __future__ import annotations

import copy
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast.backbones import transformers_model
from fsl_fast.backbones.base import IMAGENET, Backbone
from fsl_fast.backbones.description import Description
from fsl_fast.backbones.layers import ConvBN, use_winograd
from fsl_fast.backbones.repository import find_repository
from fsl_fast.backbones.stages import as_stage, as_vector
from fsl_fast.backbones.tracing import describe_convnet
from fsl_fast.common.errors import InputError, out_of_memory
from fsl_fast.common.module_state import settings_digest
from fsl_fast.common.parts import evaluating
from fsl_fast.images import Preprocessing

MODULE = "module"
ADAPTIVE_POOLS = nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d  # their maps are a classifier's input, of a fixed size


def wrap(module: nn.Module, size: int | None = None, preprocessing: Preprocessing | None = None) -> Backbone:
    """A float32 copy on the CPU, in eval mode, for images of `size` pixels. It has a `preprocessing` attribute."""
    preprocessing = preprocessing or getattr(module, "preprocessing", None)
    if not isinstance(preprocessing, Preprocessing | None):
        raise InputError(f"A module's `preprocessing` must be a fsl_fast.images.Preprocessing, not {preprocessing!r}.")
    module = getattr(module, "_orig_mod", module)  # of torch.compile
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return wrap(module.module, size, preprocessing)
    library = sys.modules.get("transformers.modeling_utils")  # imported already, if this is one of its models
    tower = transformers_model.vision_tower(module) if library and isinstance(module, library.PreTrainedModel) else None
    with torch.no_grad():  # or the copied weights of a TorchScript module would still lead back to the caller's
        network: Any = copy.deepcopy(module if tower is None else tower).to("cpu", torch.float32)
    backbone: Any
    if isinstance(network, Backbone):
        backbone = network
    elif tower is not None:
        if preprocessing is None:
            origin = str(module.name_or_path)
            found = transformers_model.input_of(network.config, find_repository(origin) if origin else None)
            preprocessing = Preprocessing(**found, resize=found["size"])
        backbone = transformers_model.TransformersModel(network, preprocessing)
    elif hasattr(network, "pretrained_cfg") and hasattr(network, "forward_head"):
        from fsl_fast.backbones.timm_model import from_instance  # importing timm takes seconds

        backbone = from_instance(network, size or (preprocessing.size if preprocessing else None))
    else:
        backbone = ModuleBackbone(network, size or (preprocessing or IMAGENET).size)
    backbone.preprocessing = (preprocessing or getattr(backbone, "preprocessing", IMAGENET)).at_size(size)
    if not is_as_built(module):  # or else it keeps its name, by which it can be built again
        backbone.name, backbone.options = MODULE, {}
    backbone.pretrained = backbone.has_unstated_settings = True
    return backbone.requires_grad_().eval()


def is_as_built(module: nn.Module) -> bool:
    """Whether `create` or `load` made it, and only its weights may have changed since."""
    return isinstance(module, Backbone) and module.as_built == settings_digest(module)


class ModuleBackbone(Backbone):
    """The vector is the module's output, pooled. The stages are outputs of its layers, which a trial pass chooses."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network = network
        if next(network.parameters(), None) is None:
            self.anchor = nn.Parameter(torch.zeros(1))  # a backbone's device is that of its first parameter
        use_winograd(network)
        # Frozen copies are channels last, on which the common `x.view(len(x), -1)` fails.
        self.needs_contiguous = False
        try:
            self.stages = self._find_stages(size)
        except InputError:
            self.needs_contiguous = True
            for layer in network.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.register_forward_hook(_contiguous)
            self.stages = self._find_stages(size)

    def run(self, images: Tensor, depth: int) -> tuple[Tensor, list[Tensor]]:
        if depth and not self.stages:
            raise InputError(
                "No feature maps were found in the module: choose a head on vectors, such as `head='prototype'`."
            )
        wanted = self.stages[-depth:] if depth else []
        with _recording(self.network, {name for name, _ in wanted}) as calls:
            vectors = self._vectors(images)
        outputs = defaultdict(list)
        for name, output in calls:
            outputs[name].append(output)
        return vectors, [stage for name, call in wanted if (stage := as_stage(outputs[name][call])) is not None]

    @property
    def may_suit_engine(self) -> bool:  # type: ignore[override]
        """The papers' layers stay in float32, in whatever module they are."""
        return not any(isinstance(layer, ConvBN) for layer in self.network.modules())

    def describe_for_engine(self, size: int | None) -> Description | None:
        return describe_convnet(self, size or getattr(self, "preprocessing", IMAGENET).size)

    def _vectors(self, images: Tensor) -> Tensor:
        output = self.network(images.contiguous() if self.needs_contiguous else images)
        if not (isinstance(output, Tensor) and output.ndim >= 2 and output.shape[0] == images.shape[0]):
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"The module must return one tensor, [B,D], [B,C,H,W] or [B,tokens,C], not {found}: "
                "wrap it in a module whose `forward` picks that."
            )
        return as_vector(output)

    def _find_stages(self, size: int) -> list[tuple[str, int]]:
        """Each stage's layer, and which of that layer's calls it is.

        A transformer's stages are its blocks. Otherwise each size of map has one: the outermost layer that gives it,
        and of several the last.
        """
        layers = {name: m for name, m in self.network.named_modules() if not isinstance(m, torch.jit.ScriptModule)}
        self.network.to(memory_format=torch.channels_last)
        try:
            with evaluating(self.network), _recording(self.network, layers) as calls:
                self._vectors(torch.zeros(2, 3, size, size).to(memory_format=torch.channels_last))
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            if out_of_memory(error) or isinstance(error, InputError):
                raise
            raise InputError(
                f"The module fails on a batch of RGB images of {size} px: set `image_size`, or give it a "
                f"`preprocessing` attribute. ({error})"
            ) from error
        counts: dict[str, int] = defaultdict(int)
        blocks: dict[str, list[tuple[str, int]]] = defaultdict(list)  # by the list that holds them
        maps: dict[int, tuple[str, int]] = {}  # by their side
        for name, output in calls:
            call, counts[name] = (name, counts[name]), counts[name] + 1
            if (stage := as_stage(output)) is None or len(stage) != 2:  # a window or a time axis may come first
                continue
            parent = name.rpartition(".")[0]
            if output.ndim == 3:
                if isinstance(layers[parent], nn.Sequential | nn.ModuleList) and list(layers[name].children()):
                    blocks[parent].append(call)
            elif not isinstance(layers[name], ADAPTIVE_POOLS):
                side = stage.shape[2]
                if side > 1 and (side not in maps or _nesting(name) <= _nesting(maps[side][0])):
                    maps[side] = call
        longest = max(blocks.values(), key=len, default=[])
        return longest if len(longest) > 1 else list(maps.values())


def _nesting(name: str) -> int:
    return name.count(".") if name else -1


def _contiguous(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.contiguous()


@contextmanager
def _recording(network: nn.Module, names: Iterable[str]) -> Iterator[list[tuple[str, Any]]]:
    """The outputs of the named layers, in the order of their calls. Those of other threads' passes are left out."""
    calls: list[tuple[str, Any]] = []
    thread = threading.get_ident()

    def record(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            calls.append((name, output))

    hooks = [network.get_submodule(name).register_forward_hook(partial(record, name)) for name in names]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()
