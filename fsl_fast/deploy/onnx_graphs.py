"""The three kinds of exported graph. Each is a front, a network, and a back that turns features into its outputs."""

from __future__ import annotations

import json
import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.compose
import onnxruntime
import onnxscript
import torch
from PIL import Image
from torch import Tensor, nn

from fsl_fast import __version__
from fsl_fast.backbones import VECTOR, Feature
from fsl_fast.classifier.decision import Decision
from fsl_fast.classifier.file import Classifier, kept_features
from fsl_fast.common.errors import InputError
from fsl_fast.data import normalise
from fsl_fast.deploy import onnx_inputs
from fsl_fast.heads import HEADS
from fsl_fast.images.preprocessing import resized
from fsl_fast.model import Model
from fsl_fast.ops import Episodes
from fsl_fast.runtime.onnx_model import FORMAT

Feeds = dict[str, np.ndarray]
op: Any = onnxscript.opset18  # it takes Python's numbers, which its annotations do not say


class _Traced(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def _gelu(x: Any, approximate: str = "none") -> Any:
    """Halved last. In the exporter's own order of the factors, OpenCV crashes as it loads the file."""
    if approximate == "tanh":
        step = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        step = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(step, 1.0)), 0.5)


def _hardsigmoid(x: Any) -> Any:
    """Spelt out. OpenCV takes any product with a HardSigmoid for a hard swish, even a squeeze-and-excitation gate."""
    return op.Clip(op.Add(op.Div(x, 6.0), 0.5), 0.0, 1.0)


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.gelu.default: _gelu, torch.ops.aten.hardsigmoid.default: _hardsigmoid}


def _simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants and BN layers folded. onnxruntime's basic level keeps to the standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1  # nothing is run
    options.log_severity_level = 3  # errors only
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        simplified = onnx.load(options.optimized_model_filepath)
    del simplified.opset_import[:]
    simplified.opset_import.add(domain="", version=onnx_inputs.OPSET)
    return simplified


def trace(
    scope: str,
    owner: nn.Module,
    function: Callable[..., Sequence[Tensor]],
    examples: dict[str, Tensor],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """`function`, whose weights `owner` holds, with the first axis of every input left open."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
        try:
            program = torch.onnx.export(
                _Traced(owner, function).eval(),
                ([*examples.values()],),
                input_names=[*examples],
                output_names=outputs,
                dynamic_shapes=([{0: torch.export.Dim.DYNAMIC} for _ in examples],),
                opset_version=onnx_inputs.OPSET,
                dynamo=True,
                custom_translation_table=TRANSLATIONS,
                optimize=False,  # its optimiser takes an epsilon of 1e-8 or less for zero, and drops it
                verbose=False,
            )
        except torch.onnx.errors.OnnxExporterError as error:
            reason = str(error.__cause__).splitlines()[0]
            raise InputError(f"PyTorch cannot export this {scope} ({reason}). Choose another.") from error
    assert program is not None
    # Twice, since the first pass expands CastLike only after it has folded, and a convolution's zero bias has one.
    simplified = _simplified(_simplified(program.model_proto))
    model = onnx.compose.add_prefix(simplified, f"{scope}/", rename_inputs=False, rename_outputs=False)
    model.ir_version = onnx_inputs.IR_VERSION
    # The exporter's notes hold stack traces, with the paths of the machine that it ran on.
    for noted in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        noted.ClearField("metadata_props")
    # Each trace numbers its symbols from the start, and a runtime takes equal names for equal sizes.
    model.graph.ClearField("value_info")
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.ClearField("dim_param")
    return model


def join(first: onnx.ModelProto, second: onnx.ModelProto) -> onnx.ModelProto:
    """Outputs feed the inputs of the same name."""
    made = {value.name for value in first.graph.output}
    links = [(value.name, value.name) for value in second.graph.input if value.name in made]
    return onnx.compose.merge_models(first, second, links, name="fsl_fast", doc_string="", producer_name="fsl_fast")


class Embedder:
    """images -> features"""

    kind = "embedder"
    inputs = onnx_inputs.IMAGES

    def __init__(self, model: Model, needs: Sequence[Feature] = (VECTOR,), *, fixed_size: bool = False) -> None:
        self.model, self.needs, self.fixed_size = model, needs, fixed_size
        self.shapes = model.backbone.shapes(needs, model.preprocessing.size)
        self.front = onnx_inputs.front(self.inputs, model.preprocessing, fixed_size)

    @property
    def names(self) -> list[str]:
        """Of the network's outputs."""
        return ["features", *(f"features{place}" for place in range(1, len(self.needs)))]

    def extract(self, pixels: Tensor) -> list[Tensor]:
        return self.model.backbone.extract(normalise(pixels, self.model.preprocessing), self.needs)

    def network(self) -> onnx.ModelProto:
        """pixels -> features: the part that may be quantised."""
        size = self.model.preprocessing.size
        blank = {"pixels": torch.zeros(2, 3, size, size, dtype=torch.uint8)}
        return trace("model", self.model.backbone, self.extract, blank, self.names)

    def blank_features(self, count: int) -> dict[str, Tensor]:
        return {name: torch.zeros(count, *shape) for name, shape in zip(self.names, self.shapes, strict=True)}

    def backs(self) -> list[onnx.ModelProto]:
        return []

    def metadata(self) -> dict[str, object]:
        """Each value is stored as JSON."""
        preprocessing = asdict(self.model.preprocessing)
        return {"format": FORMAT, "preprocessing": preprocessing, "fixed_size": self.fixed_size}

    def assemble(self, network: onnx.ModelProto, backs: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
        whole = join(self.front, network)
        for back in backs:
            whole = join(whole, back)
        rows = whole.graph.input[-1].type.tensor_type.shape.dim[0].dim_param
        for value in whole.graph.output:
            first, *others = value.type.tensor_type.shape.dim
            first.dim_param = rows
            for axis in others:
                if not axis.dim_value:
                    axis.dim_param = "ways"
        described = {key: json.dumps(value) for key, value in self.metadata().items()}
        onnx.helper.set_model_props(whole, {"fsl_fast": __version__, "kind": self.kind, **described})
        return whole

    def trials(self, images: Iterable[Image.Image]) -> Iterator[Feeds]:
        """Inputs that hold each of the images once, as nearly as it came as the graph allows."""
        for image in images:
            yield {"images": np.asarray(self.at_size(image) if self.fixed_size else image)[None]}

    def at_size(self, image: Image.Image) -> np.ndarray:
        side = self.model.preprocessing.resize
        return resized(image, side, side)

    def batch_trial(self, at_size: np.ndarray) -> Feeds:
        """An input of other counts than the trials', from three images."""
        return {"images": at_size}

    def pixels(self, images: Iterable[np.ndarray]) -> Tensor:
        sized = [self.model.preprocessing.pixels(Image.fromarray(image)) for image in images]
        return torch.from_numpy(np.stack(sized)).permute(0, 3, 1, 2)

    def expected(self, feeds: Feeds) -> Sequence[Tensor]:
        """The outputs according to Pillow and PyTorch."""
        return self.extract(self.pixels(feeds["images"]))


class ClassifierGraph(Embedder):
    """images -> probabilities, novelty"""

    kind = "classifier"

    def __init__(self, classifier: Classifier, *, fixed_size: bool = False) -> None:
        super().__init__(classifier.model, kept_features(classifier.model.head), fixed_size=fixed_size)
        self.classifier, self.decision = classifier, Decision(classifier)

    def backs(self) -> list[onnx.ModelProto]:
        outputs = ["probabilities", "novelty"]
        return [trace("head", self.decision, lambda *x: self.decision(x), self.blank_features(2), outputs)]

    def metadata(self) -> dict[str, object]:
        fit = {"classes": self.classifier.support.classes, **self.classifier.decoding.values()}
        return {**super().metadata(), **fit}

    def expected(self, feeds: Feeds) -> Sequence[Tensor]:
        return self.decision(super().expected(feeds))


class EpisodeGraph(Embedder):
    """support, labels, queries -> probabilities"""

    kind = "episode"
    inputs = onnx_inputs.EPISODE
    TRIAL_LABELS = (2, 0, 1, 0)
    TRIAL_QUERIES = 8

    def __init__(self, model: Model, *, fixed_size: bool = False) -> None:
        if not model.head.exports_episodes:
            able = ", ".join(name for name, head in HEADS.items() if head.exports_episodes)
            raise InputError(
                f"An episode graph takes a `head` of {able}, and not '{model.head.name}'. "
                "To deploy any head on fixed classes, export what `fsl-fast fit` writes."
            )
        super().__init__(model, model.head.needs, fixed_size=fixed_size)
        model.head.check(self.shapes, max(self.TRIAL_LABELS) + 1)

    def backs(self) -> list[onnx.ModelProto]:
        head = self.model.head

        def decide(labels: Tensor, classes: Tensor, support: Tensor, queries: Tensor, *bank: Tensor) -> list[Tensor]:
            episode = Episodes(support[None], labels[None], queries[None], classes.shape[0])
            return [head(bank, episode)[0].softmax(1)]

        # All the counts differ, so that the exporter takes no two of them for one.
        counts = {"support_labels": torch.arange(7) % 3, "classes": torch.arange(3)}
        rows = {"support_rows": torch.arange(7), "query_rows": torch.arange(7, 12)}
        return [trace("head", head, decide, {**counts, **rows, **self.blank_features(12)}, ["probabilities"])]

    def metadata(self) -> dict[str, object]:
        return {**super().metadata(), "head": self.model.head.describe(), "transductive": self.model.head.transductive}

    def trials(self, images: Iterable[Image.Image]) -> Iterator[Feeds]:
        size, labels = self.model.preprocessing.size, np.array(self.TRIAL_LABELS)
        sized = (self.at_size(image) if self.fixed_size else image.resize((size + 9, size + 4)) for image in images)
        alike = np.stack([np.asarray(image) for image in sized])
        support = alike[np.arange(len(labels)) % len(alike)]
        for start in range(0, len(alike), self.TRIAL_QUERIES):
            yield {"support": support, "labels": labels, "queries": alike[start : start + self.TRIAL_QUERIES]}

    def batch_trial(self, at_size: np.ndarray) -> Feeds:
        return {"support": at_size[:2], "labels": np.arange(2), "queries": at_size[2:]}

    def expected(self, feeds: Feeds) -> Sequence[Tensor]:
        bank, labels = self.extract(self.pixels([*feeds["support"], *feeds["queries"]])), torch.tensor(feeds["labels"])
        support, queries = torch.arange(len(bank[0]))[None].tensor_split([len(labels)], 1)
        return (
            self.model.head(bank, Episodes(support, labels[None], queries, int(labels.max()) + 1)).softmax(2).unbind()
        )
