"""Trees with one folder a class."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from fsl_fast.common.errors import InputError, listing
from fsl_fast.common.progress import logger
from fsl_fast.data.names import tidy
from fsl_fast.images.finding import LOCK, TABLE_SUFFIXES, USUAL_IMAGE_SUFFIXES, contents, holds_images, images_under

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def subfolders(folder: Path) -> list[Path]:
    """Those that hold images. Others, such as a job's output, say nothing of how a set is laid out."""
    return [Path(path) for path in contents(folder)[0] if holds_images(path)] if folder.is_dir() else []


def tables_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in TABLE_SUFFIXES and path.is_file())


def unwrap(path: Path) -> Iterator[Path]:
    """The path, then each lone folder inside it that is not a split or a class, as archives unpack."""
    yield path
    # Where no folder holds an image, the images may be packed in a file, as SVHN's are.
    while len(inner := subfolders(path) or _users_folders(path)) == 1 and not _is_split(inner[0]):
        links_back = path.resolve().is_relative_to(inner[0].resolve())
        if links_back or (contents(inner[0])[1] and not subfolders(inner[0])):
            return
        path = inner[0]
        yield path


def _users_folders(folder: Path) -> list[Path]:
    """All subfolders, even empty ones, but for those that hold only a job's output."""
    inner = map(Path, contents(folder)[0] if folder.is_dir() else [])
    return [path for path in inner if holds_images(path) or not ((path / LOCK).exists() or (folder / LOCK).exists())]


def _is_split(path: Path) -> bool:
    return path.name.lower() in SPLITS


def splits_in(folder: Path) -> dict[str, Path]:
    """The folders, or else the tables, that stand for "train", "val" and "test"."""
    inner = subfolders(folder)
    found = {SPLITS[path.name.lower()]: path for path in inner if _is_split(path)}
    if list(found) == ["train"] and len(inner) > 1 and contents(found["train"])[1]:
        return {}  # the vehicle, among other classes
    tables = {SPLITS[path.stem.lower()]: path for path in tables_in(folder) if path.stem.lower() in SPLITS}
    if "train" in tables and not any(map(subfolders, found.values())):
        return tables
    return {} if _are_classes(list(found.values()), inner) else found


def _are_classes(named_as_splits: list[Path], folders: list[Path]) -> bool:
    """As `valid` is beside `invalid`: all hold their images directly, and most or one of two have other names."""
    others = len(folders) - len(named_as_splits)
    outnumbered = others > len(named_as_splits) or others == len(named_as_splits) == 1
    return bool(named_as_splits) and outnumbered and all(contents(folder)[1] for folder in folders)


def read_class_folders(folder: Path) -> dict[str, list[str]]:
    if splits := splits_in(folder):
        raise InputError(
            f"{folder} is divided into splits, which are not classes. Pass the one that you mean "
            f"(the test split, to evaluate):{listing([str(path) for path in splits.values()])}"
        )
    loose = contents(folder)[1]
    members: dict[str, list[str]] = {}
    for path in _users_folders(folder):
        members.setdefault(tidy(path.name), []).extend(images_under(path, frozenset({os.path.realpath(folder)})))
    filled = sum(map(bool, members.values()))
    if filled < 2 and (tables := tables_in(folder)):
        raise InputError(
            f"{folder} has no folder for each class. If a table holds the labels, pass it instead:"
            f"{listing([str(path) for path in tables])}"
        )
    if not filled:
        held = f"{len(loose)} images but no class folders" if loose else "no images"
        raise InputError(f"{folder} holds {held}. Pass a folder laid out as <class>/<image>, or a path,label table.")
    if loose:
        logger.warning(f"{folder}: left out {len(loose)} files that lie in no class folder:{listing(loose)}")
    if hidden := [str(path) for path in sorted(folder.glob(".*")) if _looks_like_a_class(path)]:
        logger.warning(f"{folder}: left out {len(hidden)} hidden folders. Rename any that is a class:{listing(hidden)}")
    return members


def _looks_like_a_class(hidden: Path) -> bool:
    images = (path for path in hidden.glob("[!.]*") if path.suffix.lower() in USUAL_IMAGE_SUFFIXES)
    return hidden.name != ".ipynb_checkpoints" and any(images)
