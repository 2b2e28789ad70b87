"""`train`: from options, a TOML file and the method's recipe to a run folder."""

from __future__ import annotations

import math
import os
import tomllib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from fsl_fast import backbones, distributed
from fsl_fast.common.devices import choose_device
from fsl_fast.common.errors import InputError, listing, look_up, unknown
from fsl_fast.common.files import PathLike
from fsl_fast.common.options import checked, complete, parse_spec
from fsl_fast.common.outputs import output_folder, refuse_an_input
from fsl_fast.common.parts import seeded
from fsl_fast.common.progress import logger
from fsl_fast.data import AUGMENTATIONS, ImageSet, open_source
from fsl_fast.images import Preprocessing
from fsl_fast.methods import METHODS, PROJECTORS, EpisodicRecipe, Method, Recipe, settings_of_run
from fsl_fast.model import Model, fill
from fsl_fast.store.checkpoints import BEST, LAST, model_files, read_checkpoint
from fsl_fast.store.continuing import continuing
from fsl_fast.store.folders import claim
from fsl_fast.training import runs
from fsl_fast.training.trainer import Trainer, restore_method

Settings = dict[str, Any]

DEFAULT_METHOD = "rfs"
BEYOND_RECIPE = ("method", "backbone", "init", "teacher")
OPTIONS = ("data", "out", "config", "resume", "overwrite", "classes", "bit_depth", "skip_unreadable", "device")
LENGTH = ("epochs", "steps")  # the settings that a resumed run may change
SHARED_WITH_PRETRAINING = (*LENGTH, "seed", "projector", "image_size", "test_resize", "augmentation", "normalisation")
FEWEST_VALIDATION_EPISODES = 20


def train(
    data: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    classes: PathLike | list[str] | None = None,
    bit_depth: int | None = None,
    skip_unreadable: bool = False,
    device: str | torch.device | None = None,
    **settings: Any,
) -> Path:
    """Train on the images in `data`, and return the run folder `out`.

    `settings` are `method`, `backbone`, `init`, `teacher`, and any field of the method's recipe, such as `projector`,
    `epochs` or `lr`. They override those of the TOML file `config`. With `resume`, the run's own are the defaults.
    """
    folder, where = distributed.by_leader(lambda: output_folder(out)), choose_device(device)
    bit_depth = checked("bit_depth", bit_depth, int | None)
    given = {**_read_config(config), **{name: value for name, value in settings.items() if value is not None}}
    given |= {name: str(given[name]) for name in BEYOND_RECIPE if name in given}
    if resume and overwrite:
        raise InputError("`resume=True` continues a run and `overwrite=True` replaces it: pass only one.")
    inputs = [file for role in ("init", "teacher") if role in given for file in model_files(given[role])]
    if not distributed.by_leader(lambda: _check_folder(folder, resume, overwrite, inputs)):
        recipe = make_recipe(given)[1]  # a wrong name or size is refused before the images are read
        if "image_size" in given:
            recipe.preprocessing()
    with continuing(folder if resume else None):
        source, validation = open_source(data, classes=classes, bit_depth=bit_depth, skip_unreadable=skip_unreadable)
    _train(given, source, validation, folder, where, resume, overwrite)
    return folder


def _check_folder(folder: Path, resume: bool, overwrite: bool, inputs: list[Path]) -> bool:
    """Whether there is a run to continue. If not, what a new run would replace must be ours, and ours to lose."""
    if os.path.lexists(folder / runs.REPLACEMENT):  # left by a job that was killed
        with claim(folder):
            runs.finish_replacement(folder)
    if resume and (folder / LAST).exists():
        return True
    runs.refuse_foreign_files(folder)
    for checkpoint in filter(Path.exists, (folder / BEST, folder / LAST)):
        refuse_an_input(checkpoint, inputs)
    if not overwrite:
        _refuse_to_replace(folder)
    return False


def _refuse_to_replace(folder: Path) -> None:
    if runs.holds_run(folder):
        ways_on = "`resume=True` to continue it, " if (folder / LAST).exists() else ""
        raise InputError(
            f"{folder} already holds a run: pass {ways_on}`overwrite=True` to replace it, or another `out`."
        )


def _read_config(config: PathLike | None) -> Settings:
    try:
        content = {} if config is None else tomllib.loads(Path(config).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {config} as TOML in UTF-8: {error}") from error
    if config is not None and not content:
        raise InputError(f"{config} holds no settings: fill it in, or leave out `config` for the defaults.")
    settings = {name.replace("-", "_"): value for name, value in content.items()}
    for name in filter(settings.__contains__, OPTIONS):
        raise InputError(f"{name} is an option of `train`, not a setting: take it out of {config}, and pass `{name}`.")
    return settings


def _train(
    given: Settings,
    source: ImageSet,
    validation: ImageSet | None,
    folder: Path,
    device: torch.device,
    resume: bool,
    overwrite: bool,
) -> None:
    resuming = resume and runs.holds_run(folder)
    trainer = (_resumed if resuming else _fresh)(given, source, validation, folder, device)
    distributed.require_same(f"files in {folder}", resuming)
    with claim(folder):
        if not resuming:
            if not overwrite:  # another job may have made a run here while the images were being read
                distributed.by_leader(lambda: _refuse_to_replace(folder))
            if trainer.recipe.pretrain and not trainer.model.backbone.pretrained:
                given = {**given, "init": str(_pretrain(trainer, folder / runs.PRETRAINING, resume, overwrite))}
                trainer = _fresh(given, source, validation, folder, device)
        trainer.run(folder, replacing=not resuming and distributed.by_leader(lambda: runs.holds_run(folder)))
    progress = trainer.progress
    if progress.best_accuracy is not None:
        logger.info(
            f"{folder}: the best checkpoint is from step {progress.best_step}, at {progress.best_accuracy:.2f}%."
        )


def _pretrain(trainer: Trainer, folder: Path, resume: bool, overwrite: bool) -> Path:
    """A Baseline on the same backbone and images, for as many epochs or steps."""
    assert trainer.model.training
    settings = trainer.model.training["settings"]
    shared = {name: settings[name] for name in ("backbone", *SHARED_WITH_PRETRAINING) if settings[name] is not None}
    inputs = model_files(settings["teacher"]) if settings["teacher"] else []
    distributed.by_leader(lambda: _check_folder(output_folder(folder), resume, overwrite, inputs))
    _train({**shared, "method": "baseline"}, trainer.source, None, folder, trainer.device, resume, overwrite)
    return folder


def make_recipe(given: Settings, backbone: str | None = None) -> tuple[type[Method[Any]], Recipe]:
    name = given.get("method", DEFAULT_METHOD)
    kind = look_up("method", name, METHODS)
    backbone = backbone or parse_spec(given.get("backbone", kind.default_backbone))[0]
    values = {key: value for key, value in given.items() if key not in BEYOND_RECIPE}
    recipe = kind.recipe_type(**complete(name, kind.recipe_type, {**kind.recipe_changes(backbone), **values}))
    if recipe.projector not in PROJECTORS:
        raise unknown("projector", recipe.projector, PROJECTORS)
    look_up("augmentation", recipe.augmentation, AUGMENTATIONS)
    return kind, recipe


def _fit_to_processes(recipe: Recipe, given: Settings) -> Recipe:
    """Processes take equal shares of a step, which grows if it must and the user has not set it."""
    name, processes = "episodes_per_step" if isinstance(recipe, EpisodicRecipe) else "batch", distributed.size()
    whole = getattr(recipe, name)
    changes: Settings = {name: whole + -whole % processes}
    if changes[name] != whole:
        if name in given:
            raise InputError(f"{processes} processes cannot share {name} = {whole} equally: change one of the two.")
        logger.info(f"{name} is {changes[name]}, not the recipe's {whole}, so that {processes} processes can share it.")
    return replace(recipe, **changes)


def _fit_to_length(recipe: Recipe, given: Settings, images: int) -> Recipe:
    """Settings whose defaults follow from the length of the run, and the number of its processes."""
    recipe = _fit_to_processes(recipe, given)
    steps = recipe.steps_per_epoch(images)
    if (total := recipe.steps) is not None:
        if "epochs" not in given:
            recipe = replace(recipe, epochs=max(1, math.ceil(total / steps)))
        steps = math.ceil(total / recipe.epochs)
    defaults = {"val_way": recipe.way}
    if isinstance(recipe, EpisodicRecipe):  # validation should not outlast a short epoch
        trained_on = max(FEWEST_VALIDATION_EPISODES, steps * recipe.episodes_per_step)
        defaults = {"val_way": min(recipe.val_way, recipe.way), "val_episodes": min(recipe.val_episodes, trained_on)}
    changes: Settings = {name: value for name, value in defaults.items() if name not in given}
    return replace(recipe, **changes)


def _fresh(
    given: Settings, source: ImageSet, validation: ImageSet | None, folder: Path, device: torch.device
) -> Trainer:
    kind, recipe = make_recipe(given)
    start = read_checkpoint(given["init"])[0] if "init" in given else None
    spec = given.get("backbone", start.backbone.name if start else kind.default_backbone)
    name, options = parse_spec(spec)
    options = {**(start.backbone.options if start else {}), **kind.backbone_options(name), **options}
    if start and start.backbone.name != name:
        raise InputError(f"The `init` {given['init']} is a {start.backbone.name}, not a {name}: leave out `backbone`.")
    recipe = make_recipe(given, name)[1]

    with seeded(recipe.seed, torch.device("cpu")):
        if name.startswith(backbones.TIMM) and "image_size" in given:
            options["size"] = recipe.image_size
        backbone = backbones.create(name, pretrained=start is None, **options)
        inherited: Preprocessing | None = getattr(backbone, "preprocessing", None)
        if start:
            fill(backbone, start.backbone.state_dict(), f"The `init` {given['init']} does not fit {spec}")
            backbone.pretrained, inherited = True, start.preprocessing
        if "image_size" not in given:
            published = 224 if name == "resnet10" else recipe.image_size
            recipe = replace(recipe, image_size=inherited.size if inherited else published)
        preprocessing = recipe.preprocessing()
        if inherited and "normalisation" not in given:  # trained weights expect the input that they were trained on
            preprocessing = replace(preprocessing, mean=inherited.mean, std=inherited.std)
        method = kind(backbone, _fit_to_length(recipe, given, len(source)), len(source.classes))
    settings = {"method": DEFAULT_METHOD, "init": None, "teacher": None, **given, "backbone": spec}
    return _trainer(method, preprocessing, settings, source, validation, device)


def _resumed(
    given: Settings, source: ImageSet, validation: ImageSet | None, folder: Path, device: torch.device
) -> Trainer:
    model, tensors = read_checkpoint(folder / LAST)
    training = _training_of(model, folder)
    stored = settings_of_run(training)
    dropped = LENGTH if given.keys() & LENGTH else ()
    settings = {**{name: value for name, value in stored.items() if name not in dropped}, **given}
    same_method = settings["method"] == stored["method"]
    kind, recipe = make_recipe(settings if same_method else stored)
    recipe = _fit_to_length(recipe, settings, len(source))
    now = {**settings, **asdict(recipe)}
    changes = [
        f"{name}: {stored.get(name)}, now {now[name]}"
        for name in given
        if name not in LENGTH and now[name] != stored.get(name)
    ]
    if training["data"] != _describe(source, validation) | {"name": training["data"]["name"]}:
        changes.append("the images or their classes")
    changes += [
        f"the class {name} is new; `classes` can leave it out"
        for name in source.classes
        if name not in training["data"]["classes"]
    ]
    if changes:
        raise InputError(
            f"{folder} can be resumed only as it was begun, apart from its length. These differ:{listing(changes)}"
        )
    method = kind(model.backbone, recipe, len(source.classes))
    trainer = _trainer(method, model.preprocessing, settings, source, validation, device)
    trainer.resume(training, tensors)
    return trainer


def _trainer(
    method: Method[Any],
    preprocessing: Preprocessing,
    settings: Settings,
    source: ImageSet,
    validation: ImageSet | None,
    device: torch.device,
) -> Trainer:
    method.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if settings["teacher"]:
        method.learn_from(_load_teacher(settings["teacher"], preprocessing, source).to(device))
    recorded = {**{name: settings[name] for name in BEYOND_RECIPE}, **asdict(method.recipe)}
    training = {"settings": recorded, "data": _describe(source, validation)}
    model = Model(method.backbone, preprocessing, method.head, method.adapter, training)
    return Trainer(method, model, source, validation)


def _load_teacher(run: str, preprocessing: Preprocessing, source: ImageSet) -> Method[Any]:
    model, tensors = read_checkpoint(run)
    training = _training_of(model, run)
    if training["data"]["classes"] != list(source.classes) or model.preprocessing != preprocessing:
        raise InputError(f"The teacher {run} must have been trained on the same classes, image size and normalisation.")
    kind, recipe = make_recipe(settings_of_run(training))
    teacher = kind(model.backbone, recipe, len(source.classes))
    restore_method(teacher, tensors)
    return teacher


def _training_of(model: Model, run: PathLike) -> dict[str, Any]:
    if model.training is None:
        raise InputError(f"{run} holds imported weights, not a training run: start from it with `init`.")
    return model.training


def _describe(source: ImageSet, validation: ImageSet | None) -> dict[str, Any]:
    fingerprints = [images.fingerprint for images in (source, validation) if images]
    return {"name": source.name, "classes": list(source.classes), "images": len(source), "fingerprints": fingerprints}
