"""The two kinds of network that the engine runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeGuard, cast

import numpy as np

from fsl_fast.runtime.convnet import Convnet, ConvnetSpec
from fsl_fast.runtime.engine import Engine
from fsl_fast.runtime.transformer import Transformer, TransformerSpec

NetworkSpec = TransformerSpec | ConvnetSpec


def is_transformer(spec: NetworkSpec) -> TypeGuard[TransformerSpec]:
    return "blocks" in spec


def build_network(spec: NetworkSpec, tensor: Callable[[str], np.ndarray], engine: Engine) -> Transformer | Convnet:
    return (
        Transformer(spec, tensor, engine) if is_transformer(spec) else Convnet(cast(ConvnetSpec, spec), tensor, engine)
    )
