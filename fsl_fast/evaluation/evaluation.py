"""`eval`: every combination of models, data, heads, adapters, views and shots, on shared episodes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fsl_fast import __version__, distributed
from fsl_fast.adapt import NONE, Adapter
from fsl_fast.common.devices import choose_device
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.options import checked, distinct
from fsl_fast.common.outputs import output_folder
from fsl_fast.data import ImageSet, LazyTasks, check_protocol, open_images, parse_views
from fsl_fast.evaluation import scoring
from fsl_fast.features.embedding import Precision
from fsl_fast.heads import Head
from fsl_fast.images.preprocessing import check_side
from fsl_fast.model import Model
from fsl_fast.reports.mistakes import Cell
from fsl_fast.reports.writing import write_reports
from fsl_fast.store import results
from fsl_fast.store.checkpoints import load_model
from fsl_fast.store.continuing import continuing
from fsl_fast.store.folders import claim
from fsl_fast.store.results import Row


@dataclass(frozen=True)
class System:
    """A model with one adapter and one list of views. Its heads share all the work up to the features."""

    source: str
    model: Model
    adapter: Adapter | None
    adapter_label: str
    views: tuple[str, ...]
    views_label: str
    heads: dict[str, Head]  # by the words that asked for each


@dataclass(frozen=True)
class Target:
    name: str
    source: str
    images: ImageSet
    tasks: dict[int, LazyTasks]  # by shots


def evaluate(
    models: PathLike | Sequence[PathLike],
    data: PathLike | Sequence[PathLike],
    *,
    head: str | Sequence[str] | None = None,
    adapter: str | Sequence[str] | None = None,
    views: str | Sequence[str] | None = None,
    way: int = 5,
    shot: int | Sequence[int] = 5,
    query: int = 15,
    imbalance: float | None = None,
    episodes: int = 600,
    image_size: int | None = None,
    seed: int = 0,
    classes: PathLike | Sequence[str] | None = None,
    bit_depth: int | None = None,
    skip_unreadable: bool = False,
    precision: Precision = "float32",
    device: str | torch.device | None = None,
    out: PathLike | None = None,
) -> list[Row]:
    """A row of results for each combination. Those already in `out` are kept, and unfinished ones are continued.

    `head` and `adapter` default to each model's own, and take options, as in "mct:passes=1".
    `imbalance` draws the queries' class proportions from a Dirichlet distribution; at 0, one class has them all.
    """
    where = choose_device(device)
    folder = None if out is None else distributed.by_leader(lambda: output_folder(out))
    if not distinct(models) or not distinct(data) or not distinct(shot):
        raise InputError("An evaluation needs at least one model, one `data` and one `shot`.")
    for shots in distinct(shot):
        check_protocol(way, shots, query, episodes)
    check_side(image_size)
    view_lists = {spec: scoring.PLAIN if spec == NONE else parse_views(spec) for spec in distinct(views or NONE)}

    systems = []
    for source in distinct(models):
        model = replace(load_model(source, image_size, where), precision=checked("precision", precision, Precision))
        heads = {spec or model.head.name: model.choose_head(spec) for spec in distinct(head or None)}
        for adapter_spec, (views_spec, letters) in product(distinct(adapter or None), view_lists.items()):
            chosen = model.choose_adapter(adapter_spec)
            for one_head in heads.values():
                scoring.check(model, one_head, chosen, way)
            adapter_label = adapter_spec or (chosen.name if chosen else NONE)
            systems.append(System(str(source), model, chosen, adapter_label, letters, views_spec, heads))

    reading: dict[str, Any] = {"bit_depth": bit_depth, "skip_unreadable": skip_unreadable}
    imbalance = checked("imbalance", imbalance, float | None)
    protocol: dict[str, Any] = {"way": way, "query": query, "imbalance": imbalance, "seed": seed}
    with continuing(folder):
        sets = {str(source): open_images(source, classes=classes, **reading) for source in distinct(data)}
    names = [images.name for images in sets.values()]
    targets = [
        Target(
            images.name if names.count(images.name) == 1 else source,
            source,
            images,
            {shots: LazyTasks(images, shot=shots, count=episodes, **protocol) for shots in distinct(shot)},
        )
        for source, images in sets.items()
    ]

    rows: list[Row] = []
    with claim(folder) if folder else nullcontext():
        stored = distributed.by_leader(lambda: results.read_rows(folder)) if folder else []
        for system, target in product(systems, targets):
            planned = _plan(system, target, protocol, reading, classes is not None, where)
            distributed.require_same("images, weights or options", [row["key"] for row in planned])
            rows += _complete(system, target, planned, stored, folder)
        if folder and distributed.leads():
            write_reports(folder, [Cell(row, sets[row["rerun"]["data"]], folder) for row in rows])
    return rows


def _plan(system: System, target: Target, protocol: Row, reading: Row, subset: bool, device: torch.device) -> list[Row]:
    """Each row, but for its figures. Its `key` covers all that decides an episode's predictions."""
    model, adapter, images = system.model, system.adapter, target.images
    weights, preprocessing = model.backbone.digest(), asdict(model.preprocessing)
    rows = []
    for (label, head), (shot, tasks) in product(system.heads.items(), target.tasks.items()):
        parts = [weights, head.digest(), adapter and adapter.digest()]
        decisive = [parts, preprocessing, model.precision, system.views, images.fingerprint, protocol, shot]
        asked = {
            "head": label,
            "adapter": system.adapter_label,
            "views": system.views_label,
            "precision": model.precision,
        }
        shape = {**protocol, "shot": shot, "episodes": len(tasks)}
        rerun = {"models": system.source, "data": target.source, "image_size": model.preprocessing.size}
        rows.append(
            {
                "model": system.source,
                "data": target.name,
                **asked,
                **shape,
                "transductive": head.transductive or bool(adapter and adapter.transductive),
                "classes": images.counts,
                "duplicates": images.duplicates,
                "skipped": list(images.skipped),
                "data_fingerprint": images.fingerprint,
                "backbone": {**model.backbone.describe(), "digest": weights},
                "preprocessing": preprocessing,
                "head_options": head.options,
                "adapter_options": adapter.options if adapter else {},
                "training": model.training,
                "environment": {"fsl_fast": __version__, "torch": torch.__version__, "device": device.type},
                "rerun": {**rerun, **asked, **shape, **reading, "classes": list(images.classes) if subset else None},
                "key": hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:32],
            }
        )
    return json.loads(json.dumps(rows))  # so that a new row equals the same row read back


def _identity(row: Row) -> list[Any]:
    return [row.get(name) for name in ("key", "episodes", "model", "data", "head", "adapter", "views")]


def _complete(system: System, target: Target, planned: list[Row], stored: list[Row], folder: Path | None) -> list[Row]:
    """The planned rows with their figures. New ones are added to `stored`, and written."""
    new = [row for row in planned if _identity(row) not in map(_identity, stored)]
    trials = {}
    for row in new:  # two spellings of one head share a key, and so a trial
        journal = results.Journal(folder and results.journal_path(folder, row))
        trials[row["key"]] = scoring.Trial(system.heads[row["head"]], target.tasks[row["shot"]], journal)
    title = f"{system.source} on {target.name}"
    model, images = system.model, target.images
    scoring.run_trials(model, images, list(trials.values()), system.adapter, system.views, title=title, cached=True)
    for row in new:
        row["per_episode"] = trials[row["key"]].accuracies()
        row["accuracy"], row["ci95"] = results.mean_and_interval(row["per_episode"])
    stored += new
    if folder and new and distributed.leads():
        results.write_rows(folder, stored)
    found = [next(old for old in stored if _identity(old) == _identity(row)) for row in planned]
    # A stored row has the paths as they were spelt then, perhaps from another working directory.
    return [{**old, "rerun": row["rerun"]} for old, row in zip(found, planned, strict=True)]
