"""What an evaluation is to measure: its systems, and the heading of each row, with the key that names its work."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

import torch

from fsl_fast import __version__
from fsl_fast.adapt import NONE, Adapter
from fsl_fast.common.options import distinct
from fsl_fast.data import ImageSet
from fsl_fast.evaluation import scoring
from fsl_fast.evaluation.options import Scoring
from fsl_fast.features.embedding import Extractor
from fsl_fast.heads import Head
from fsl_fast.model import Model
from fsl_fast.runtime.engine import INT16
from fsl_fast.store import results
from fsl_fast.store.results import Heading, Row

# A key holds what these options resolve to, or does not depend on them. Any other joins it when it is not at its
# default, so a new option is never served stale results, and changes no stored key.
RESOLVED_OPTIONS = {
    *("way", "shot", "query", "imbalance", "episodes", "seed"),
    *("head", "adapter", "views", "precision", "image_size"),
    *("classes", "bit_depth", "decode_size", "skip_unreadable"),
}


@dataclass(frozen=True)
class System:
    """A model with one adapter and one list of views. Its heads share all the work up to the features."""

    name: str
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


def systems_of(name: str, model: Model, options: Scoring) -> list[System]:
    """What a head or an adapter cannot do is refused here."""
    extractor, systems = Extractor(replace(model, precision=options.precision)), []
    model = replace(model, precision=extractor.precision)
    heads = {spec or model.head.name: model.choose_head(spec) for spec in distinct(options.head or None)}
    for adapter_spec, views_spec in product(distinct(options.adapter or None), distinct(options.views or None)):
        adapter, views_spec = model.choose_adapter(adapter_spec), views_spec or NONE
        for head in heads.values():
            scoring.check(model, head, adapter, options.way)
        adapter_label = adapter_spec or (adapter.name if adapter else NONE)
        views = scoring.views_of(views_spec)
        systems.append(System(name, model, adapter, adapter_label, views, views_spec, heads))
    return systems


def is_finished(planned: Sequence[Heading], stored: Sequence[Row]) -> bool:
    known = results.accuracies_by_key(stored)
    return all(len(known.get(heading["key"], [])) >= heading["episodes"] for heading in planned)


def as_begun(
    system: System, target: Target, options: Scoring, weights: str, stored: Sequence[Row], folder: Path | None
) -> tuple[System, list[Heading]]:
    """The system and its headings. Where `auto` meant another precision when the work in `folder` was begun, it stays.

    Before there was `auto`, the default was float32. On a GPU, it is float32 too.
    """
    planned, used = list(headings(system, target, options, weights)), system.model.precision
    of_model = [row for row in stored if row["backbone"]["digest"] == weights]
    if options.precision != "auto" or folder is None or INT16 not in (used, *(row["precision"] for row in of_model)):
        return system, planned
    other = replace(system, model=replace(system.model, precision="float32" if used == INT16 else INT16))
    its_planned = list(headings(other, target, options, weights))
    if used != INT16:  # the engine does not run here, so its rows can be kept, but not continued
        return (other, its_planned) if is_finished(its_planned, stored) else (system, planned)
    listed = {row["key"] for row in stored}
    if any(one["key"] in listed or results.journal_path(folder, one).exists() for one in planned):
        return system, planned
    by_default = any(row["precision"] == "float32" and row.get("asked_precision", "auto") == "auto" for row in of_model)
    stopped = any(one["key"] not in listed and results.journal_path(folder, one).exists() for one in its_planned)
    if not (by_default or stopped):
        return system, planned
    for one in its_planned:
        one["rerun"]["precision"] = "float32"
    return other, its_planned


def headings(system: System, target: Target, options: Scoring, weights: str) -> Iterator[Heading]:
    """One for each head and number of shots. `weights` is the backbone's digest, which is slow to take."""
    model, adapter, images = system.model, system.adapter, target.images
    preprocessing = asdict(model.preprocessing) if images.has_pixels else {"size": None}
    protocol = {"way": options.way, "query": options.query, "imbalance": options.imbalance, "seed": options.seed}
    others = {
        name: value
        for name, value in options.values(Scoring).items()
        if name not in RESOLVED_OPTIONS and value != getattr(Scoring, name)
    }
    adapter_digest = adapter and adapter.digest()
    head_digests = {label: head.digest() for label, head in system.heads.items()}
    one_cell = replace(options, image_size=preprocessing["size"], classes=options.classes and list(images.classes))
    rerun = {"models": system.name if images.has_pixels else [], "data": target.source, **one_cell.values(Scoring)}
    if options.decode_size is None:  # so that a stored row without it equals its own continuation
        del rerun["decode_size"]
    for (label, head), shot in product(system.heads.items(), distinct(options.shot)):
        parts = [weights, head_digests[label], adapter_digest]
        decisive = [parts, preprocessing, model.precision, system.views, images.fingerprint, protocol, shot]
        decisive += [others] if others else []
        asked = {"head": label, "adapter": system.adapter_label, "views": system.views_label, "shot": shot}
        heading = Heading(
            key=hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:32],
            model=system.name,
            data=target.name,
            head=label,
            adapter=system.adapter_label,
            views=system.views_label,
            precision=model.precision,
            asked_precision=options.precision,
            way=options.way,
            shot=shot,
            query=options.query,
            imbalance=options.imbalance,
            episodes=options.episodes,
            seed=options.seed,
            transductive=head.transductive or bool(adapter and adapter.transductive),
            classes=images.counts,
            duplicates=images.duplicates,
            skipped=list(images.skipped),
            data_fingerprint=images.fingerprint,
            backbone={**model.backbone.describe(), "digest": weights},
            preprocessing=preprocessing,
            head_options=head.options,
            adapter_options=adapter.options if adapter else {},
            training=model.training,
            environment={"fsl_fast": __version__, "torch": torch.__version__, "device": model.backbone.device.type},
            rerun={**rerun, **asked},
        )
        if others:
            heading["other_options"] = others
        yield json.loads(json.dumps(heading))  # so that a new row equals the same row read back
