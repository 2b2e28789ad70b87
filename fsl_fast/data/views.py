"""The augmented views of TMHFS+DA, written in the paper's letters and applied left to right."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.common.transfers import to_device
from fsl_fast.data import draws, transforms
from fsl_fast.data.image_set import ImageSet
from fsl_fast.data.pixels import Indices, as_list
from fsl_fast.data.workers import in_threads
from fsl_fast.images import Preprocessing
from fsl_fast.images.preprocessing import INTERPOLATIONS

PUBLISHED = {
    "standard": ("S", "SRJH", "SR", "SJ", "SH", "SRJH", "SR", "SRJ", "SJH", "SH"),
    "chestx": ("S", "SJH", "C", "CJ", "CH", "CJH", "C", "CJ", "CJH", "CH"),
}
MAX_VIEWS, MAX_LETTERS = 100, 20
SIZING = "SC"
BATCHED = {"R": transforms.rotate, "J": transforms.jitter, "H": transforms.flip}


def parse_views(text: str) -> tuple[str, ...]:
    """A published list by its name, or a list such as "S,SRJH,CJ"."""
    if text.strip().lower() in PUBLISHED:
        return PUBLISHED[text.strip().lower()]
    views = tuple(view.strip().upper() for view in text.split(","))
    if len(views) > MAX_VIEWS or max(map(len, views)) > MAX_LETTERS:
        raise InputError(f"`views` is over the limit of {MAX_VIEWS} views, of {MAX_LETTERS} letters each: shorten it.")
    for view in views:
        if not view or not set(view) <= {*SIZING, *BATCHED}:
            raise InputError(
                f"'{view}' in the views {text} is not a view. Give {' or '.join(PUBLISHED)}, or a list such as "
                "S,SRJH,CJ in the letters S (scale), C (random crop), R (rotate), J (jitter) and H (mirror)."
            )
    return views


def make_views(
    images: ImageSet,
    indices: Indices,
    views: Sequence[str],
    preprocessing: Preprocessing,
    seed: int,
    device: torch.device | str = "cpu",
) -> Tensor:
    """uint8 [V, n, 3, size, size]. An image's view depends only on the seed, the view's number and the image's index.

    A view with neither S nor C begins with S. What follows its last S or C is done on `device`.
    """
    rows = as_list(indices)
    views = [view if set(view) & set(SIZING) else f"S{view}" for view in parse_views(",".join(views))]
    # Images differ in size until a view's last S or C, so up to there each is handled alone.
    alone = [view.rstrip("".join(BATCHED)) for view in views]
    chances = [_chances(seed, number, rows, len(view)) for number, view in enumerate(views)]
    batch = np.empty((len(views), len(rows), 3, preprocessing.size, preprocessing.size), dtype=np.uint8)

    def bring_to_size(place: int) -> list[np.ndarray]:
        image = images.read(rows[place])
        scaled = preprocessing.pixels(image)
        return [
            scaled if letters == "S" else _apply_alone(image, letters, chance[:, place : place + 1], preprocessing)
            for letters, chance in zip(alone, chances, strict=True)
        ]

    for place, sized in enumerate(in_threads(bring_to_size, range(len(rows)))):
        batch[:, place] = np.stack(sized).transpose(0, 3, 1, 2)
    result = to_device(torch.from_numpy(batch), device)
    for number, view in enumerate(views):
        for step in range(len(alone[number]), len(view)):
            result[number] = BATCHED[view[step]](result[number], chances[number][step])
    return result


def _chances(seed: int, view: int, rows: Sequence[int], steps: int) -> Tensor:
    """Uniform draws [steps, n, k], with k enough for any letter."""
    keys = draws.branch(draws.branch(draws.root(seed), view), np.array(rows))
    return torch.from_numpy(draws.uniform(draws.branch(keys, np.arange(steps)[:, None]), transforms.BOX_DRAWS))


def _apply_alone(image: Image.Image, letters: str, chances: Tensor, preprocessing: Preprocessing) -> np.ndarray:
    for letter, chance in zip(letters, chances, strict=False):
        if letter == "S":
            image = Image.fromarray(preprocessing.pixels(image))
        elif letter == "C":
            left, top, right, bottom = transforms.crop_boxes(torch.tensor([image.size]), chance)[0].tolist()
            square = (preprocessing.size, preprocessing.size)
            image = image.crop((left, top, right, bottom)).resize(square, INTERPOLATIONS[preprocessing.interpolation])
        else:
            pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous()
            image = Image.fromarray(BATCHED[letter](pixels, chance)[0].permute(1, 2, 0).numpy())
    return np.asarray(image)
