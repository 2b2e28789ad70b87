"""Any timm model as a backbone."""

from __future__ import annotations

import difflib
import inspect
from typing import Any

import timm
import torch
from torch import Tensor

from fsl_fast.backbones.base import EVERY_STAGE, Backbone
from fsl_fast.backbones.layers import use_winograd
from fsl_fast.common.errors import InputError, out_of_memory
from fsl_fast.common.options import Count, Fraction
from fsl_fast.images import Preprocessing

LARGEST_DEFAULT_SIZE = 224


def published_config(name: str) -> Any:
    if timm.is_model(name):
        try:
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:  # the architecture exists, but not these weights
            pass
    nearest = difflib.get_close_matches(name, timm.list_pretrained())
    hint = f"The nearest are {', '.join(f'timm/{near}' for near in nearest)}." if nearest else ""
    raise InputError(f"timm has no model '{name}'; timm.list_pretrained() names them all. {hint}".strip())


class TimmModel(Backbone):
    """`size` builds a model with position embeddings for that many pixels; other models take any size."""

    def __init__(self, name: str, pretrained: bool, *, size: Count | None = None, dropout: Fraction = 0.0) -> None:
        super().__init__()
        config = published_config(name)
        size = size or min(config.input_size[-1], LARGEST_DEFAULT_SIZE)
        self.preprocessing = Preprocessing(size=size, resize=size, mean=tuple(config.mean), std=tuple(config.std))
        self.pretrained = pretrained
        extras: dict[str, Any] = {"img_size": size} if config.fixed_input_size else {}
        try:
            self.network: Any = timm.create_model(name, pretrained, num_classes=0, drop_rate=dropout, **extras)
        except Exception as error:  # the hub's clients share no base class of errors
            if out_of_memory(error):
                raise
            if isinstance(error, AssertionError | ZeroDivisionError) or not pretrained:  # not of the download
                raise InputError(f"timm/{name} cannot be built for {size} px: change `image_size`. ({error})") from None
            raise InputError(
                f"Could not load timm/{name} at {size} px: {error}\n"
                "Its weights come from huggingface.co on first use. Check the connection, or pass a trained run."
            ) from error
        use_winograd(self.network)
        self.normalises_stages = True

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
