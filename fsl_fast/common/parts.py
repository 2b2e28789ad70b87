"""What backbones, heads and adapters share: a name and options from which they can be built again."""

from __future__ import annotations

import hashlib
import json
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import nn

from fsl_fast.common.module_state import settings_digest
from fsl_fast.common.options import complete
from fsl_fast.common.provenance import outside_sources, plugin_record


class Part(nn.Module):
    name: str
    options: dict[str, Any]
    # Options that are newer than stored files, each with the value that changes nothing. At that value it is not
    # recorded, so that the part keeps its digest.
    unrecorded: ClassVar[dict[str, Any]] = {}

    has_unstated_settings = False  # whether its options do not say how it was built, as when it wraps a user's module

    def describe(self) -> dict[str, Any]:
        """What builds it again. A user's part also names its module, for the message when that is missing."""
        return {"name": self.name, "options": self.options, **plugin_record(self)}

    def digest(self) -> str:
        """Of everything that decides the part's output."""
        return self._digest_with()

    def _digest_with(self, **options: Any) -> str:
        described, sources = self.describe(), outside_sources(self)
        decisive = {"name": described["name"], "options": {**described["options"], **options}}
        if self.has_unstated_settings or sources:
            decisive["code"] = [sources, settings_digest(self)]
        digest = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode())
        for key, tensor in self.state_dict().items():
            digest.update(key.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


P = TypeVar("P", bound=Part)


def build(name: str, maker: Callable[..., P], options: Mapping[str, Any], *arguments: Any) -> P:
    options = complete(name, maker, options)
    part = maker(*arguments, **options)
    part.name = name
    part.options = {key: value for key, value in options.items() if (key, value) not in part.unrecorded.items()}
    return part


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode and no gradient, for the length of the block."""
    modes = {member: member.training for member in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for member, training in modes.items():
            member.training = training


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` in the block, and leave the caller's random state as it was."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            with torch.accelerator.device_index(device.index):  # manual_seed reaches the current device only
                torch.get_device_module(device).manual_seed(seed)
        yield


def host_random_state() -> bytes:
    """It changes with any draw from torch's generator on the CPU, Python's or NumPy's."""
    return pickle.dumps([torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()])  # noqa: NPY002
