"""From a path that the user gave to an ImageSet."""

from __future__ import annotations

import os
from pathlib import Path

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.progress import logger
from fsl_fast.data.folders import SPLITS, read_class_folders, splits_in, unwrap
from fsl_fast.data.image_set import ImageSet, gather
from fsl_fast.data.layouts import LAYOUTS
from fsl_fast.data.subsets import ClassChoice, choose_classes
from fsl_fast.data.tables import read_label_table
from fsl_fast.images.finding import TABLE_SUFFIXES


def open_images(
    path: PathLike, *, classes: ClassChoice | None = None, bit_depth: int | None = None, skip_unreadable: bool = False
) -> ImageSet:
    """Open a folder of class folders, a public dataset as it is downloaded, or a `path,label` table.

    `classes` is "table-a1", a sequence of names, or a text file with one name a line. Every image is checked.
    """
    return _open(_existing(path), classes, bit_depth, skip_unreadable, training=False)


def open_source(
    path: PathLike, *, classes: ClassChoice | None = None, bit_depth: int | None = None, skip_unreadable: bool = False
) -> tuple[ImageSet, ImageSet | None]:
    """The training images and, where `path` has a validation split, those. `classes` selects among the former."""
    path = _existing(path)
    splits = next((found for folder in unwrap(path) if "train" in (found := splits_in(folder))), {})
    training = _open(splits.get("train", path), classes, bit_depth, skip_unreadable, training=True)
    if "val" not in splits:
        return training, None
    validation = _open(splits["val"], None, bit_depth, skip_unreadable, training=False)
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


def _open(
    path: Path, classes: ClassChoice | None, bit_depth: int | None, skip_unreadable: bool, *, training: bool
) -> ImageSet:
    name = _name_of(path)
    dataset, part = _recognise(path, training)
    if dataset:
        members = LAYOUTS[dataset].read(part)
        if part != path:
            logger.info(f"{name}: reading {part}, in the layout of {dataset}.")
    elif part.is_dir():
        members = read_class_folders(part)
    elif part.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
        members = read_label_table(part)
    else:
        raise InputError(f"{path} is neither a folder nor a CSV table. Unpack an archive; save a spreadsheet as CSV.")

    if classes is not None:
        chosen = choose_classes(classes, members, name, dataset)
    else:
        chosen = LAYOUTS[dataset].usual_classes(members) if dataset else list(members)
    if not any(members[label] for label in chosen):
        raise InputError(f"{path} has no images of the classes in use. Choose others with `classes`.")
    return gather(name, {label: members[label] for label in chosen}, bit_depth, skip_unreadable, public=bool(dataset))
