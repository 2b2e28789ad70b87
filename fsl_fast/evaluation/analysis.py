"""`analyze`: what a model's features look like on each target, beside how well they classify it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsl_fast.backbones import VECTOR
from fsl_fast.common.devices import choose_device
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.options import distinct
from fsl_fast.common.outputs import output_folder
from fsl_fast.common.progress import bar
from fsl_fast.data import ImageSet, check_episodes, check_protocol, draws, open_images, open_source
from fsl_fast.evaluation import measures
from fsl_fast.evaluation.evaluation import evaluate
from fsl_fast.features.embedding import filled_banks
from fsl_fast.images.preprocessing import check_side
from fsl_fast.model import Model
from fsl_fast.reports.analysis import Scatter, write_analysis
from fsl_fast.store.checkpoints import load_model
from fsl_fast.store.continuing import continuing
from fsl_fast.store.folders import claim
from fsl_fast.store.results import Row

PLOTTED_CLASSES, PLOTTED_IMAGES = 10, 60  # a class
PERPLEXITY = 30
FROM_EVALUATION = ("head", "adapter", "transductive", "way", "shot", "query", "episodes", "seed", "accuracy", "ci95")


def analyze(
    models: PathLike | Sequence[PathLike] | Mapping[str, PathLike],
    source: PathLike,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    head: str | None = None,
    adapter: str | None = None,
    way: int = 5,
    shot: int = 5,
    query: int = 15,
    episodes: int = 600,
    image_size: int | None = None,
    seed: int = 0,
    classes: PathLike | Sequence[str] | None = None,
    bit_depth: int | None = None,
    skip_unreadable: bool = False,
    device: str | torch.device | None = None,
) -> list[Row]:
    """A row for each model and target, with `kl`, `d1`, `v`, `r` and `accuracy`. The plots and tables go to `out`.

    `models` may map names to models. `classes` selects among the targets' classes, and not the source's.
    """
    where, folder = choose_device(device), output_folder(out)
    named = dict(models) if isinstance(models, Mapping) else {str(model): model for model in distinct(models)}
    if not named or not distinct(data):
        raise InputError("An analysis needs at least one model and one `data`.")
    check_protocol(way, shot, query, episodes)
    check_side(image_size)
    for model in named.values():
        load_model(model, image_size)  # a wrong name is refused before the images are read
    reading: dict[str, Any] = {"bit_depth": bit_depth, "skip_unreadable": skip_unreadable}
    with continuing(folder):
        targets = {str(path): open_images(path, classes=classes, **reading) for path in distinct(data)}
    for images in targets.values():
        check_episodes(images, way, shot, query)
    training = open_source(source, **reading)[0]

    rows, scatters = [], []
    with claim(folder):
        shape: dict[str, Any] = {"way": way, "shot": shot, "query": query, "episodes": episodes, "seed": seed}
        testing: dict[str, Any] = {"head": head, "adapter": adapter, "image_size": image_size, "classes": classes}
        scored = evaluate(
            list(named.values()), list(targets), device=where, out=folder / "results", **shape, **testing, **reading
        )
        results = {(row["rerun"]["models"], row["rerun"]["data"]): row for row in scored}
        for name, path in named.items():
            model = load_model(path, image_size, where)
            origin = measures.fit_gaussian(_features(model, training, name))
            for target, images in targets.items():
                features, result = _features(model, images, name), results[str(path), target]
                rows.append(
                    {
                        "model": name,
                        "data": result["data"],
                        "source": training.name,
                        "kl": measures.kl_divergence(origin, measures.fit_gaussian(features)),
                        **measures.spread(features, torch.from_numpy(images.labels))._asdict(),
                        **{field: result[field] for field in FROM_EVALUATION},
                    }
                )
                chosen = plotted(images, seed)
                scatters.append((name, result["data"], features[chosen], [images.entries[i].label for i in chosen]))
        with bar("t-SNE", len(scatters)) as advance:
            drawn = []
            for name, target, features, labels in scatters:
                drawn.append(Scatter(name, target, tsne(features, seed), labels))
                advance()
        write_analysis(folder, rows, drawn)
    return rows


def _features(model: Model, images: ImageSet, name: str) -> Tensor:
    """Every image's vector, from the bank that `eval` fills too."""
    needs, title = (VECTOR,), f"{name} on {images.name}"
    with filled_banks(model, images, range(len(images)), [needs], title, cached=True) as banks:
        features = banks[needs].features()[0][[banks[needs].rows[digest] for digest in images.digests]]
    if not features.isfinite().all():
        raise InputError(f"{name} gives features that are not finite on {images.name}: its weights are damaged.")
    return features


def plotted(images: ImageSet, seed: int) -> list[int]:
    """The same images for every model. A class's images are in order of their digests, so its first are a sample."""
    order = draws.permutation(draws.root(seed), len(images.classes))[0]
    members = (np.flatnonzero(images.labels == label)[:PLOTTED_IMAGES] for label in np.sort(order[:PLOTTED_CLASSES]))
    return np.concatenate(list(members)).tolist()


def tsne(features: Tensor, seed: int) -> np.ndarray:
    from sklearn.manifold import TSNE  # slow to import, and a study may have no analysis

    if (features == features[0]).all():  # it would scale its start by a deviation of zero
        return np.zeros((len(features), 2))
    perplexity = min(PERPLEXITY, (len(features) - 1) / 3)
    return TSNE(perplexity=perplexity, init="pca", random_state=seed % 2**32).fit_transform(features.numpy())
