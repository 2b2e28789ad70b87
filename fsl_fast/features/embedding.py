"""Images -> features, each image once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch
from torch import Tensor

from fsl_fast import backbones, distributed
from fsl_fast.backbones import Backbone, Feature
from fsl_fast.common.progress import bar
from fsl_fast.data import ImageSet, load_pixels, normalise
from fsl_fast.features.bank import Bank, open_bank
from fsl_fast.images import Preprocessing
from fsl_fast.model import Model

Needs = tuple[Feature, ...]
Precision = Literal["float32", "bfloat16"]


def batch_size(size: int, device: torch.device) -> int:
    """Few enough on a CPU for the maps to stay in its cache."""
    return max(1, (16 if device.type == "cpu" else 256) * 84**2 // size**2)


@torch.no_grad()
def embed(
    frozen: Backbone, pixels: Tensor, preprocessing: Preprocessing, wanted: Sequence[Needs], precision: str = "float32"
) -> dict[Needs, list[Tensor]]:
    """The features of uint8 images for several heads, from shared passes."""
    features = list(dict.fromkeys(feature for needs in wanted for feature in needs))
    batches = []
    for some in pixels.split(batch_size(preprocessing.size, frozen.device)):
        images = normalise(some.to(frozen.device), preprocessing).contiguous(memory_format=torch.channels_last)
        with torch.autocast(frozen.device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            batches.append([feature.to(images.dtype) for feature in frozen.extract(images, features)])
    joined = dict(zip(features, map(torch.cat, zip(*batches, strict=True)), strict=True))
    return {needs: [joined[feature] for feature in needs] for needs in wanted}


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
                for some, features in _embedded(model, images, todo, lacking):
                    for needs in lacking:
                        banks[needs].add([images.digests[i] for i in some], features[needs])
                    advance(len(some))
        yield banks


def _embedded(
    model: Model, images: ImageSet, indices: list[int], wanted: Sequence[Needs]
) -> Iterator[tuple[list[int], dict[Needs, list[Tensor]]]]:
    """Some of the indices at a time, with their features.

    Processes take the very batches that one would, so that the rounding is the same. Each gets all the features, since
    machines need not share a cache.
    """
    frozen, preprocessing = backbones.freeze(model.backbone), model.preprocessing
    step = 4 * batch_size(preprocessing.size, frozen.device)
    chunks = [indices[first : first + step] for first in range(0, len(indices), step)]
    for first in range(0, len(chunks), distributed.size()):
        dealt, own = chunks[first : first + distributed.size()], {}
        if distributed.rank() < len(dealt):
            pixels = load_pixels(images, torch.tensor(dealt[distributed.rank()]), preprocessing)
            made = embed(frozen, pixels, preprocessing, wanted, model.precision)
            own = {needs: [x.cpu() for x in features] for needs, features in made.items()}
        yield from zip(dealt, distributed.gather(own), strict=False)
