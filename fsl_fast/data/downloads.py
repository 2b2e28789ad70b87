"""Fetch the public datasets that torchvision knows. It checks each archive against its published checksum."""

from __future__ import annotations

import tempfile
from http.client import HTTPException
from pathlib import Path
from typing import Any

from fsl_fast.common.errors import InputError, look_up
from fsl_fast.common.files import PathLike
from fsl_fast.data.folders import unwrap
from fsl_fast.data.layouts import LAYOUTS

# Its torchvision class, the folder that the class makes, and the options for each part.
FETCHED: dict[str, tuple[str, str, list[dict[str, Any]]]] = {
    "dtd": ("DTD", "dtd", [{}]),
    "eurosat": ("EuroSAT", "eurosat", [{}]),
    "flower102": ("Flowers102", "flowers-102", [{}]),
    "omniglot": ("Omniglot", "omniglot-py", [{"background": True}, {"background": False}]),
    "svhn": ("SVHN", "", [{"split": "train"}, {"split": "test"}]),
}
BY_HAND = {
    "chestx": "the NIH Clinical Center's ChestX-ray14 page, with Data_Entry_2017_v2020.csv",
    "cropdisease": "Kaggle's 'plant-disease' release, or github.com/spMohanty/PlantVillage-Dataset",
    "deepweeds": "github.com/AlexOlsen/DeepWeeds",
    "isic": "the ISIC 2018 challenge (task 3, training input and ground truth)",
    "kaokore": "github.com/rois-codh/kaokore, with its download.py",
    "miniimagenet": "github.com/yaoyao-liu/mini-imagenet-tools, under ImageNet's terms",
    "resisc45": "its authors' NWPU-RESISC45 page",
    "sketch": "github.com/HaohanWang/ImageNet-Sketch",
}


def download(name: str, out: PathLike) -> Path:
    """Fetch a dataset into the folder `name` under `out`, unless it is there, and return that folder.

    Args:
        name: One of the public datasets. For those that cannot be fetched, the error says where to get them.
        out: The data root.

    Example:
        fsl_fast.download("eurosat", "data")
    """
    layout = look_up("dataset", name, LAYOUTS)
    if name not in FETCHED:
        raise InputError(
            f"{name} cannot be downloaded automatically, as {', '.join(FETCHED)} can. "
            f"Get it from {BY_HAND[name]}. Then unpack it and pass the folder to `data`."
        )
    target = Path(out).expanduser() / name
    if target.exists():
        if not any(map(layout.find, unwrap(target))):
            raise InputError(f"{target} exists, and does not hold {name}. Move it away, or choose another `out`.")
        return target

    from torchvision import datasets  # slow to import

    fetcher, folder, parts = FETCHED[name]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # torchvision takes a half-unpacked folder for a whole one, so the folder gets its name only when it is whole.
        with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=target.parent) as staging:
            root = Path(staging) / name
            for options in parts:
                getattr(datasets, fetcher)(root, download=True, **options)
            (root / folder).rename(target)
    except (OSError, HTTPException, RuntimeError) as error:
        raise InputError(
            f"Could not download {name} into {out}: {error}\nCheck the network, any proxy and the free space."
        ) from error
    return target
