"""`fit`: a classifier from a few labelled images a class, as a scikit-learn estimator."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from fsl_fast import backbones, heads
from fsl_fast.adapt import NONE
from fsl_fast.classifier import fitting
from fsl_fast.classifier.file import Classifier, Estimate, Label, kept_features, read_classifier, save_classifier
from fsl_fast.classifier.options import ClassifierOptions, FitOptions, Fitting, Labelling
from fsl_fast.common.devices import choose_device
from fsl_fast.common.errors import InputError, listing
from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import DeviceLike, ModelLike, Reading, Selection, keeping, takes
from fsl_fast.common.outputs import output_file
from fsl_fast.common.transfers import on_host
from fsl_fast.data import ImageSet
from fsl_fast.data.image_set import Packed, gather
from fsl_fast.data.opening import open_selection
from fsl_fast.data.workers import in_processes, in_threads
from fsl_fast.evaluation import scoring
from fsl_fast.features.embedding import Extractor
from fsl_fast.images.finding import images_under
from fsl_fast.images.reading import refuse_dark_set
from fsl_fast.images.sources import Images, Source, is_path, list_sources
from fsl_fast.model import Model
from fsl_fast.ops import Episodes
from fsl_fast.runtime.predictor import BatchOutcome, Predictions, Predictor
from fsl_fast.store.checkpoints import model_files
from fsl_fast.store.models import load_model

T = TypeVar("T")
Labels = Sequence[Label] | np.ndarray | Tensor

WITHOUT_THE_HUB = (
    "copy ~/.cache/huggingface from a machine that has used the model, and set HF_HUB_OFFLINE=1",
    "set HF_ENDPOINT to a mirror of huggingface.co",
    "give `model` a run of `fsl-fast train` or a checkpoint of `fsl-fast import-weights`",
    "fit on another machine: the classifier's file needs no connection",
)


class FewShotClassifier(Predictor, ClassifierMixin, BaseEstimator):
    __doc__ = ClassifierOptions.documented(
        """A classifier from a few labelled images a class. Images are paths, PIL images, arrays or tensors.

        Example:
            classifier = FewShotClassifier().fit("my_images")
            classifier.predict(["a.jpg", "b.jpg"])
        """
    )
    __init__ = keeping(ClassifierOptions)

    def fit(self, X: Images, y: Labels | None = None) -> Self:
        """From images and their labels `y`; or, without `y`, from a folder of class folders or a path,label table."""
        options = ClassifierOptions.of(self)
        settings, device = _settings(options), choose_device(options.device)
        views = scoring.views_of(options.views)
        images, names = self._open(X, y)
        if len(images.classes) < 2:
            raise InputError(f"A classifier needs two classes or more, and {images.name} has only '{names[0]}'.")
        model = _load_model(options.model, options.image_size, device)
        head, adapter = model.choose_head(options.head), model.choose_adapter(options.adapter or NONE)
        if adapter and adapter.transductive:
            raise InputError(
                f"'{options.adapter}' needs the queries, which a fit does not have: use `adapter='finetune'`."
            )
        if not adapter and views != scoring.PLAIN:
            raise InputError("`views` are the images that an adapter learns from: add `adapter='finetune'`.")
        scoring.check(model, head, adapter, len(images.classes))
        model = replace(model, head=head, adapter=None)
        if adapter:
            return self._adopt(fitting.fit_adapted(model, adapter, views, images, names, settings))
        features, spectra = fitting.embed_support(model, images, range(len(images)), cached=True)
        support = fitting.arrange(names, images.paths, images.digests, features, spectra)
        return self._adopt(fitting.fit_head(model, support, settings))

    def add(self, X: Images, y: Labels | None = None) -> Self:
        """Further images, of old classes or new, given as to `fit`. The old ones are neither read nor embedded."""
        check_is_fitted(self)
        images, names = self._open(X, y)
        if all(isinstance(name, str) and name.removeprefix("-").isdecimal() for name in self.classes_):
            spelled = {int(name): str(name) for name in self.classes_}  # folders that are named by numbers
            names = [spelled.get(name, str(name)) if type(name) is int else name for name in names]
        return self._adopt(fitting.extend(self.classifier_, images, names))

    def score(self, X: Images, y: Labels, sample_weight: Sequence[float] | None = None) -> float:
        """The share of the images that get their label `y`. Numbers match the classes of folders named by numbers."""
        predicted, labels = self.predict(X).tolist(), _labels(y)
        if not labels or len(predicted) != len(labels):
            raise InputError(f"Each image needs one label, but there are {len(predicted)} and {len(labels)}.")
        if isinstance(predicted[0], str) != isinstance(labels[0], str):
            try:
                predicted, labels = [*map(float, predicted)], [*map(float, labels)]
            except ValueError:
                raise InputError(
                    f"The labels, such as {labels[0]!r}, are not those of the classes, such as {predicted[0]!r}."
                ) from None
        return float(np.average(np.array(predicted) == np.array(labels), weights=sample_weight))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """As one .safetensors file, which `load`, `predict` and `export` read."""
        check_is_fitted(self)
        inputs: list[PathLike] = [*model_files(ClassifierOptions.of(self).model), *self.classifier_.support.paths]
        save_classifier(output_file(path, overwrite, inputs), self.classifier_)

    @classmethod
    def load(cls, path: PathLike, *, device: DeviceLike | None = None, model: nn.Module | None = None) -> Self:
        """One that was fitted on a module of your own needs such a `model` again, to put its weights in."""
        classifier = read_classifier(Path(path).expanduser(), choose_device(device), model)
        settings = classifier.settings if model is None else {**classifier.settings, "model": model}
        return cls(**settings, device=device)._adopt(classifier)

    @property
    def estimate_(self) -> Estimate | None:
        """None where no image could be held out."""
        return self.classifier_.estimate

    def assess(self, X: Images) -> Predictions:
        check_is_fitted(self)
        return super().assess(X)

    def prepare(self, image: Image.Image) -> np.ndarray:
        return self.classifier_.model.preprocessing.pixels(image)

    def read_all(self, read: Callable[[Source], T], sources: Sequence[Source]) -> Iterator[T]:
        """Beside a GPU the cores are free to read ahead. Forked processes would share the place in an open file."""
        if self._extractor.device.type == "cpu":
            return super().read_all(read, sources)
        return (in_processes if all(source.held is None for source in sources) else in_threads)(read, sources)

    @torch.no_grad()
    def predict_batches(self, images: Iterator[np.ndarray]) -> Iterator[BatchOutcome]:
        decision = fitting.Decision(self.classifier_)
        head, examples = self.classifier_.model.head, self.classifier_.support.examples
        labelling = Labelling.of(self)
        if labelling.transductive:
            head = _transductive_form(head, labelling.balanced)
        batches = self._extractor.of_stream(images, kept_features(head))
        if not labelling.transductive:
            outcomes = map(decision, batches)
        elif queries := [torch.cat(feature) for feature in zip(*batches, strict=True)]:
            bank = [torch.cat(pair) for pair in zip(examples.features, queries, strict=True)][: len(head.needs)]
            known, unknown = torch.arange(len(bank[0]))[None].tensor_split([len(examples.labels)], 1)
            episode = Episodes(known, examples.labels[None].cpu(), unknown, len(self.classes_))
            outcomes = map(decision.weigh, head(bank, episode.to(bank[0].device)), [queries])
        else:
            return
        for probabilities, novelty in on_host(outcomes, self._extractor.device):
            yield probabilities.numpy(), novelty.numpy()

    def _adopt(self, classifier: Classifier) -> Self:
        self.classifier_, self.classes_ = classifier, np.array(classifier.support.classes)
        self._extractor = Extractor(classifier.model)
        return self

    def _open(self, X: Images, y: Labels | None) -> tuple[ImageSet, list[Label]]:
        """The distinct images, and the label of each."""
        reading = Reading.of(self)
        if y is None:
            if not is_path(X):
                raise InputError("Without labels y, X must be a folder of class folders, or a path,label table.")
            # Absolute, so that `export` finds the images from any folder.
            path = os.path.abspath(Path(str(X)).expanduser())  # noqa: PTH100 (resolving links would rename the set)
            images = open_selection(path, Selection(**reading.values()))
            return images, [entry.label for entry in images.entries]
        sources, labels = list_sources(X), _labels(y)
        if not sources or len(sources) != len(labels):
            raise InputError(f"Each image needs one label, but there are {len(sources)} and {len(labels)}.")
        members: dict[str, list[str | Packed]] = {str(label): [] for label in labels}
        peaks = []
        for source, label in zip(sources, labels, strict=True):
            if source.held is None:
                members[str(label)].append(str(Path(source.name).absolute()))
            else:
                image, peak = source.read(reading)
                members[str(label)].append(Packed(source.name, np.asarray(image)))
                peaks.append(peak)
        refuse_dark_set(peaks, reading)
        images = gather("X", members, reading)
        by_text = {str(label): label for label in labels}
        return images, [by_text[entry.label] for entry in images.entries]


def _settings(options: ClassifierOptions) -> dict[str, Any]:
    """The options that decide a fit, as JSON holds them."""
    model = type(options.model).__name__ if isinstance(options.model, nn.Module) else str(options.model)
    return {**options.values(Fitting), "model": model, "seed": options.seed % 2**63}


def _transductive_form(head: heads.Head, balanced: bool) -> heads.Head:
    if head.name in heads.TRANSDUCTIVE_FORMS:
        head = heads.create(heads.TRANSDUCTIVE_FORMS[head.name], **head.options)
    if not head.transductive:
        raise InputError(
            f"'{head.name}' scores each image alone: drop `transductive=True`, or fit with `head='mix-ridge'`."
        )
    if (head.assumes_balance or head.needs_every_class) and not balanced:
        raise InputError(
            f"'{head.name}' assumes that the images hold about as many of each class, and mislabels many if they do "
            "not. Add `balanced=True` if they do. Otherwise drop `transductive=True`, or fit with `head='mix-ridge'`."
        )
    return head


def _load_model(source: ModelLike, image_size: int | None, device: torch.device) -> Model:
    try:
        return load_model(source, image_size, device)
    except InputError as error:
        # A wrong name has no cause; a failed download has the hub's error.
        if str(source).startswith(backbones.TIMM) and error.__cause__:
            raise InputError(f"{error}\nWithout a connection, do one of these:{listing(WITHOUT_THE_HUB)}") from error
        raise


def _labels(y: Any) -> list[Label]:
    given = np.atleast_1d(np.asarray(y.cpu() if isinstance(y, Tensor) else y, dtype=object)).tolist()
    kinds = (str,) if any(isinstance(label, str) for label in given) else (int, float, np.number, np.bool_, Tensor)
    if strays := [repr(label) for label in given if not isinstance(label, kinds) or label != label]:
        raise InputError(f"Labels must be all names or all numbers, with none missing. These are not:{listing(strays)}")
    return np.array(given).tolist()


@takes(FitOptions)
def fit(options: FitOptions) -> FewShotClassifier:
    """Fit a classifier on a folder of class folders, or a path,label table, and save it.

    Example:
        fsl_fast.fit("my_images", "defects.safetensors").estimate_.accuracy
    """
    out, source = options.out, Path(options.images).expanduser()
    if Path(out).suffix.lower() == ".onnx":
        raise InputError(f"`fit` writes a .safetensors file, and `export` makes {out} of that: choose another `out`.")
    inputs = images_under(source) if source.is_dir() else [str(source)]
    output_file(out, options.overwrite, [*inputs, *model_files(options.model)])
    classifier = FewShotClassifier(**options.values(ClassifierOptions)).fit(options.images)
    classifier.save(out, overwrite=options.overwrite)
    return classifier
