"""Images -> features, each image once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fsl_fast import backbones, distributed
from fsl_fast.backbones import Backbone, Feature
from fsl_fast.common.memory import in_halves
from fsl_fast.common.progress import bar
from fsl_fast.common.transfers import on_host, stack_on
from fsl_fast.data import ImageSet, normalise
from fsl_fast.data.pixels import read_pixels
from fsl_fast.features.bank import Bank, open_bank
from fsl_fast.images import Preprocessing
from fsl_fast.model import Model

Needs = tuple[Feature, ...]
Precision = Literal["float32", "bfloat16"]

CPU_BATCH_PIXELS = 16 * 84**2  # few enough for the maps to stay in the cache
GPU_BATCH_PIXELS = 128 * 224**2  # enough to hide the launches behind the work, on the fastest GPUs
GPU_BYTES_A_PIXEL = 4096  # ResNet12's maps take a quarter of this


def batch_size(size: int, device: torch.device) -> int:
    """It follows a GPU's whole memory and not what is free, so that other jobs do not change the rounding."""
    if device.type == "cuda":
        pixels = min(GPU_BATCH_PIXELS, torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_A_PIXEL)
    else:
        pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS // 4
    return max(1, pixels // size**2)


@torch.no_grad()
def embed(
    frozen: Backbone, pixels: Tensor, preprocessing: Preprocessing, wanted: Sequence[Needs], precision: str = "float32"
) -> dict[Needs, list[Tensor]]:
    """The features of uint8 images for several heads, from shared passes."""
    features, device = list(dict.fromkeys(feature for needs in wanted for feature in needs)), frozen.device

    def extract(start: int, stop: int) -> list[Tensor]:
        images = normalise(pixels[start:stop].to(device), preprocessing)
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            return [feature.to(images.dtype) for feature in frozen.extract(images, features)]

    batches, count = [], batch_size(preprocessing.size, device)
    for start in range(0, len(pixels), count):
        batches += in_halves(extract, start, min(start + count, len(pixels)))
    joined = dict(zip(features, map(torch.cat, zip(*batches, strict=True)), strict=True))
    return {needs: [joined[feature] for feature in needs] for needs in wanted}


def in_batches(images: Iterator[np.ndarray], count: int, device: torch.device) -> Iterator[Tensor]:
    """uint8 [count, 3, size, size] on the device, from images [size, size, 3]."""
    while some := list(islice(images, count)):
        yield stack_on(device, some).permute(0, 3, 1, 2)


@contextmanager
def filled_banks(
    model: Model, images: ImageSet, indices: Sequence[int], wanted: Sequence[Needs], title: str | None, cached: bool
) -> Iterator[dict[Needs, Bank]]:
    """A bank for each of `wanted` that holds the images at `indices`. Only what the cache lacks is embedded."""
    backbone, preprocessing = model.backbone, model.preprocessing
    identity = f"{backbone.digest()} {preprocessing} {backbone.device.type} {model.precision}" if cached else None
    with ExitStack() as stack:
        banks = {
            needs: stack.enter_context(
                open_bank(identity and f"{identity} {needs}", backbone.shapes(needs, preprocessing.size))
            )
            for needs in dict.fromkeys(wanted)
        }
        missing = {
            needs: set().union(*distributed.gather(bank.missing([images.digests[i] for i in indices])))
            for needs, bank in banks.items()
        }
        lacking = [needs for needs in banks if missing[needs]]
        if todo := [i for i in indices if any(images.digests[i] in missing[needs] for needs in lacking)]:
            with bar(title and f"{title}: embedding", len(todo)) as advance:
                for some, features in _embedded(model, images, todo, tuple(dict.fromkeys(chain(*lacking)))):
                    for needs in lacking:
                        banks[needs].add([images.digests[i] for i in some], [features[one] for one in needs])
                    advance(len(some))
        yield banks


def _embedded(
    model: Model, images: ImageSet, indices: list[int], needs: Needs
) -> Iterator[tuple[list[int], dict[Feature, Tensor]]]:
    """Some of the indices at a time, with their features on the CPU.

    Processes take the very batches that one would, so that the rounding is the same. Each gets all the features, since
    machines need not share a cache.
    """
    frozen, preprocessing, device = backbones.freeze(model.backbone), model.preprocessing, model.backbone.device
    step = batch_size(preprocessing.size, device) * (4 if device.type == "cpu" else 1)
    chunks = [indices[first : first + step] for first in range(0, len(indices), step)]
    own_chunks = chunks[distributed.rank() :: distributed.size()]
    if device.type == "cpu":  # decoding ahead would take cores from the network, whose threads wait for each other
        decoded = chain.from_iterable(read_pixels(images, chunk, preprocessing) for chunk in own_chunks)
    else:
        decoded = chain(read_pixels(images, list(chain(*own_chunks)), preprocessing))
    batches = in_batches(decoded, step, device)
    own = on_host((embed(frozen, pixels, preprocessing, [needs], model.precision)[needs] for pixels in batches), device)
    for first in range(0, len(chunks), distributed.size()):
        shares = distributed.gather(next(own, []))
        for chunk, features in zip(chunks[first : first + distributed.size()], shares, strict=False):
            yield chunk, dict(zip(needs, features, strict=True))
