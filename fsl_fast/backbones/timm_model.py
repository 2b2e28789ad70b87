"""Any timm model as a backbone."""

from __future__ import annotations

import difflib
import inspect
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import timm
import torch
from torch import Tensor

from fsl_fast.backbones import recognition, weights
from fsl_fast.backbones.base import LARGEST_DEFAULT_SIZE, Backbone
from fsl_fast.backbones.description import Description
from fsl_fast.backbones.layers import use_winograd
from fsl_fast.backbones.tracing import describe_convnet
from fsl_fast.common.errors import InputError, out_of_memory
from fsl_fast.common.files import PathLike
from fsl_fast.common.options import Count, Fraction, as_list
from fsl_fast.common.parts import evaluating
from fsl_fast.images import Preprocessing
from fsl_fast.runtime.features import EVERY_STAGE

# Arguments of `timm.create_model` that are no part of an architecture. Some of them name files or downloads.
NOT_ARCHITECTURE = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "device", "dtype")
WRONG_SIZE = AssertionError, RuntimeError, ZeroDivisionError  # how timm fails on one
INPUT_FIELDS = ("input_size", "fixed_input_size", "mean", "std")


def published_config(name: str) -> Any:
    if timm.is_model(name):
        try:
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:  # the architecture exists, but not these weights
            pass
    nearest = difflib.get_close_matches(name, timm.list_pretrained())
    hint = f"The nearest are {', '.join(f'timm/{near}' for near in nearest)}." if nearest else ""
    raise InputError(f"timm has no model '{name}'; timm.list_pretrained() names them all. {hint}".strip())


def describe(published: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and the `config` of the model whose config.json is `published`."""
    fields = published.get("pretrained_cfg", published)  # older files have them at the top
    described = {key: fields[key] for key in INPUT_FIELDS if key in fields}
    return f"timm/{published['architecture']}", {**described, "model_args": published.get("model_args") or {}}


def timm_model(
    name: str, pretrained: bool, *, size: Count | None = None, dropout: Fraction = 0.0, config: str | None = None
) -> TimmModel:
    """`size` builds a model with position embeddings for that many pixels; other models take any size.

    `config` is what `describe` gave, as JSON, for a model that is not among timm's own.
    """
    if ":" in name:  # timm would take it for a place to fetch from
        raise InputError(f"timm has no model '{name}'.")
    described = json.loads(config or "{}")
    published = {**published_config(name).to_dict(), **described}
    extras = {
        key: value for key, value in described.get("model_args", {}).items() if not key.startswith(NOT_ARCHITECTURE)
    }
    own = published["input_size"][-1]

    def create(side: int, pretrained: bool) -> Any:
        sized = {"img_size": side} if published["fixed_input_size"] or "img_size" in extras else {}
        return timm.create_model(name, pretrained, **{**extras, **sized, "num_classes": 0, "drop_rate": dropout})

    def at_default_size(pretrained: bool) -> Any:
        """None if it cannot be built for that, or does not take it."""
        with suppress(*WRONG_SIZE):
            found = create(LARGEST_DEFAULT_SIZE, pretrained)
            return found if _takes_default_size(found, published) else None
        return None

    network, is_reduced, size = (
        None,
        size is None and own > LARGEST_DEFAULT_SIZE,
        size or min(own, LARGEST_DEFAULT_SIZE),
    )
    try:
        # A failed download raises as a wrong size does, and must not change the size.
        if is_reduced and (network := at_default_size(pretrained)) is None and at_default_size(False) is None:
            size = own
        network = create(size, pretrained) if network is None else network
    except Exception as error:  # the hub's clients share no base class of errors
        if out_of_memory(error):
            raise
        if isinstance(error, AssertionError | ZeroDivisionError) or not pretrained:  # not of the download
            raise InputError(f"timm/{name} cannot be built for {size} px: change `image_size`. ({error})") from None
        raise InputError(
            f"Could not load timm/{name} at {size} px: {error}\n"
            "Its weights come from huggingface.co on first use. Check the connection, or pass a trained run."
        ) from error
    backbone = TimmModel(network, Preprocessing(size=size, resize=size, mean=published["mean"], std=published["std"]))
    backbone.pretrained = pretrained
    return backbone


def _takes_default_size(network: Any, published: Mapping[str, Any]) -> bool:
    """Some have windows or branches that fit only their own, larger size."""
    if hasattr(network, "set_input_size") or not (published["fixed_input_size"] or published.get("min_input_size")):
        return True
    with suppress(*WRONG_SIZE), evaluating(network):
        network(torch.zeros(1, 3, LARGEST_DEFAULT_SIZE, LARGEST_DEFAULT_SIZE))
        return True
    return False


def from_instance(network: Any, size: int | None) -> TimmModel:
    """It changes `network`: the classifier goes, and position embeddings are resized."""
    published = {**timm.models.PretrainedCfg().to_dict(), **network.pretrained_cfg}
    built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
    own = as_list(built_for or published["input_size"])[-1]
    resizable = published["fixed_input_size"] and hasattr(network, "set_input_size")
    if size is None:
        keeps_own = own <= LARGEST_DEFAULT_SIZE or (published["fixed_input_size"] and not resizable)
        size = own if keeps_own or not _takes_default_size(network, published) else LARGEST_DEFAULT_SIZE
    if resizable and size != own:
        network.set_input_size(img_size=(size, size))
    network.reset_classifier(0)
    return TimmModel(network, Preprocessing(size=size, resize=size, mean=published["mean"], std=published["std"]))


class TimmModel(Backbone):
    unrecorded: ClassVar[dict[str, Any]] = {"config": None}

    def __init__(self, network: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing
        use_winograd(network)
        self.normalises_stages = True

    @property
    def may_suit_engine(self) -> bool:  # type: ignore[override]
        return type(self) is TimmModel

    def describe_for_engine(self, size: int | None) -> Description | None:
        size = size or self.preprocessing.size
        if not isinstance(self.network, recognition.NETWORKS):
            return describe_convnet(self, size)
        return recognition.describe_transformer(self, self.network, size, self._gives_class_tokens())

    def load_weights(self, state: Mapping[str, Tensor], path: PathLike) -> None:
        """timm's own loader would leave the layers that a file lacks as they are."""
        network = self.network
        classifiers = as_list(network.pretrained_cfg.get("classifier"))
        state = weights.own_part(network, state, path)
        if weights.misfits(network, state, classifiers):
            # Most families have this function. It resizes position embeddings and renames the original authors' keys.
            with suppress(AttributeError, KeyError, RuntimeError, AssertionError, ValueError):
                state = sys.modules[type(network).__module__].checkpoint_filter_fn(dict(state), network)
        weights.refuse_misfits(weights.misfits(network, state, classifiers), path, self.name)
        network.load_state_dict(state, strict=False)

    def run(self, images: Tensor, depth: int) -> tuple[Tensor, list[Tensor]]:
        if depth == 0:
            return self.network(images), []
        if not hasattr(self.network, "forward_intermediates"):
            raise InputError(f"{self.name} gives no feature maps: choose a head on vectors, such as prototype.")
        try:
            return self._stages(images, depth, self.normalises_stages)
        except AssertionError:  # how timm says that a network cannot; a wrong size fails the second time too
            found = self._stages(images, depth, norm=False)
            self.normalises_stages = False
            return found

    def _stages(self, images: Tensor, depth: int, norm: bool) -> tuple[Tensor, list[Tensor]]:
        options: dict[str, Any] = {"indices": None if depth == EVERY_STAGE else depth, "norm": norm}
        if not self._gives_class_tokens():
            final, maps = self.network.forward_intermediates(images, **options)
            return self.network.forward_head(final), maps
        final, blocks = self.network.forward_intermediates(
            images, **options, return_prefix_tokens=True, output_fmt="NLC"
        )
        # Any further prefix tokens are registers, which describe nothing.
        return self.network.forward_head(final), [torch.cat([prefix[:, :1], patches], 1) for patches, prefix in blocks]

    def _gives_class_tokens(self) -> bool:
        asks = inspect.signature(self.network.forward_intermediates).parameters
        return "return_prefix_tokens" in asks and getattr(self.network, "cls_token", None) is not None
