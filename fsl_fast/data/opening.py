"""From a path that the user gave to an ImageSet."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import Reading, Selection
from fsl_fast.common.progress import logger
from fsl_fast.data.folders import SPLITS, read_class_folders, splits_in, unwrap
from fsl_fast.data.image_set import ImageSet, Members, gather
from fsl_fast.data.layouts import LAYOUTS
from fsl_fast.data.subsets import choose_classes
from fsl_fast.data.tables import read_label_table
from fsl_fast.images.finding import TABLE_SUFFIXES


def open_images(
    path: PathLike,
    *,
    classes: PathLike | Sequence[str] | None = None,
    bit_depth: int | None = None,
    skip_unreadable: bool = False,
) -> ImageSet:
    """Open a folder of class folders, a public dataset as it is downloaded, or a `path,label` table.

    Every image is checked.

    Args:
        path: The folder or the table.
        classes, bit_depth, skip_unreadable: As `evaluate` takes them.

    Example:
        images = open_images("eurosat", classes=["Forest", "River"])
    """
    return open_selection(path, Selection(classes=classes, bit_depth=bit_depth, skip_unreadable=skip_unreadable))


def open_selection(path: PathLike, selection: Selection, *, training: bool = False) -> ImageSet:
    path = _existing(path)
    name, (dataset, members) = _name_of(path), _list(path, training)
    if selection.classes is not None:
        chosen = choose_classes(selection.classes, members, name, dataset)
    else:
        chosen = LAYOUTS[dataset].usual_classes(members) if dataset else list(members)
    if not any(members[label] for label in chosen):
        raise InputError(f"{path} has no images of the classes in use. Choose others with `classes`.")
    return gather(name, {label: members[label] for label in chosen}, selection, public=bool(dataset))


def list_members(path: PathLike) -> Members:
    """Each class's images, unchecked."""
    return _list(_existing(path), training=False)[1]


def open_source(path: PathLike, selection: Selection) -> tuple[ImageSet, ImageSet | None]:
    """The training images and, where `path` has a validation split, those. Classes are selected among the former."""
    path = _existing(path)
    splits = next((found for folder in unwrap(path) if "train" in (found := splits_in(folder))), {})
    training = open_selection(splits.get("train", path), selection, training=True)
    if "val" not in splits:
        return training, None
    validation = open_selection(splits["val"], Selection(**selection.values(Reading)))
    if shared := len(set(training.digests) & set(validation.digests)):
        logger.warning(
            f"{validation.name}: {shared} images are also in {training.name}, which flatters validation accuracy."
        )
    return training, validation


def _existing(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if not os.access(path, os.F_OK):
        raise InputError(f"{path} does not exist. Pass a folder laid out as <class>/<image>, or a path,label table.")
    return path


def _name_of(path: Path) -> str:
    """The last part of the path, after the one before it if it says little alone."""
    path = Path(os.path.normpath(path.absolute()))
    name = path.name if path.is_dir() else path.stem
    return f"{path.parent.name}-{name}" if name.lower() in (*SPLITS, "labels", "images") else name


def _recognise(path: Path, training: bool) -> tuple[str | None, Path]:
    """The public dataset at `path`, if it is one, and the file or folder to read."""
    for inner in unwrap(path):
        for dataset, layout in LAYOUTS.items():
            if part := layout.find(inner):
                if training and layout.training_part and part != path:
                    other = part.with_name(layout.training_part)
                    part = other if other.exists() else part
                return dataset, part
    return None, inner


def _list(path: Path, training: bool) -> tuple[str | None, Members]:
    """The public dataset that it is, if any, and each class's images."""
    dataset, part = _recognise(path, training)
    if dataset:
        if part != path:
            logger.info(f"{_name_of(path)}: reading {part}, in the layout of {dataset}.")
        return dataset, LAYOUTS[dataset].read(part)
    if part.is_dir():
        return None, read_class_folders(part)
    if part.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
        return None, read_label_table(part)
    raise InputError(f"{path} is neither a folder nor a CSV table. Unpack an archive; save a spreadsheet as CSV.")
